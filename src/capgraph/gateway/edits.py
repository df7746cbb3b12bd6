"""What to warn of when an edited configuration takes effect."""

from collections.abc import Iterator

from capgraph.config.load import Config
from capgraph.config.settings import SETTINGS
from capgraph.core.diagnostics import Diagnostic


def dropped_rules(before: Config, after: Config) -> Iterator[Diagnostic]:
    """A file that was deleted or emptied by accident is a sound policy, and a looser one."""
    kept = {rule.text for rule in after.policy.deny}
    if dropped := [rule.text for rule in before.policy.deny if rule.text not in kept]:
        yield Diagnostic("warning", f"no longer denied: {', '.join(dropped)}")
    kept.update(rule.text for rule in after.policy.ask)
    if dropped := [rule.text for rule in before.policy.ask if rule.text not in kept]:
        yield Diagnostic("warning", f"no longer an ask rule: {', '.join(dropped)}")


def not_applied(before: Config, after: Config) -> Iterator[Diagnostic]:
    for field, _, _ in SETTINGS.changes(before, after):
        if field.declared.restart:
            yield Diagnostic("warning", f"the change to `{field.key}` applies only after a restart")
