"""What to warn of when an edited configuration takes effect."""

from collections.abc import Iterator

from capgraph.config.load import Config
from capgraph.core.diagnostics import Diagnostic
from capgraph.gateway.settings import Settings

_NEED_RESTART = ("dispatch", "max_name", "unprefixed", "otel", "redis", "redis_env", "redis_prefix")


def dropped_rules(before: Config, after: Config) -> Iterator[Diagnostic]:
    """A file that was deleted or emptied by accident is a sound policy, and a looser one."""
    kept = {rule.text for rule in after.policy.deny}
    if dropped := [rule.text for rule in before.policy.deny if rule.text not in kept]:
        yield Diagnostic("warning", f"no longer denied: {', '.join(dropped)}")
    kept.update(rule.text for rule in after.policy.ask)
    if dropped := [rule.text for rule in before.policy.ask if rule.text not in kept]:
        yield Diagnostic("warning", f"no longer an ask rule: {', '.join(dropped)}")


def not_applied(before: Config, old: Settings, after: Config, new: Settings) -> Iterator[Diagnostic]:
    was = _fixed(before, old)
    for key, value in _fixed(after, new).items():
        if value != was[key]:
            yield Diagnostic("warning", f"the change to `{key}` applies only after a restart")


def _fixed(config: Config, settings: Settings) -> dict[str, object]:
    """What is read only at the start."""
    return {
        "audit": config.audit,
        "programs": config.programs,
        **{f"tool_search.{key}": getattr(config.search, key) for key in ("dispatch", "semantic", "embedding_model")},
        **{f"gateway.{key}": getattr(settings, key) for key in _NEED_RESTART},
    }
