"""Every fault in a configuration, each with its remedy."""

from collections.abc import Iterator

from msgspec.structs import replace

from capgraph.agents.runtime import Runtime
from capgraph.config.load import Config
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.tools import Catalogue
from capgraph.executor.secrets import Masker
from capgraph.review.lint_agents import hidden_writers
from capgraph.review.lint_names import misnamed
from capgraph.review.lint_overlap import overruled, redundant
from capgraph.review.lint_rules import misleading
from capgraph.review.reach import Reach
from capgraph.review.specimens import Specimens
from capgraph.session import wire


async def lint(runtime: Runtime, written: Config | None = None, reach: Reach | None = None) -> list[Diagnostic]:
    """All findings for a runtime whose servers have connected, by file and line.

    `written` is the configuration as it would be if trusted. It is judged, and nothing in it is started.
    `reach` spares asking the agents' own servers again.
    """
    reach = reach or await Reach.of(runtime)
    config = written or runtime.config
    judged = wire(replace(config, servers=()))
    judged.environment = replace(runtime.environment, flags=config.flags, search=config.search, roles=config.roles)
    specimens = Specimens(config)
    found = (
        *runtime.diagnostics,
        *config.diagnostics,
        *_unchecked(reach.catalogue, *reach.inline.values()),
        *misleading(config, specimens),
        *overruled(config.policy, specimens),
        *redundant(config.policy, specimens),
        *misnamed(judged, reach),
        *hidden_writers(judged, reach, specimens),
    )
    mask = Masker().text  # remembered commands hold tokens, and CI logs are widely read
    return sorted((replace(each, message=mask(each.message)) for each in dict.fromkeys(found)), key=_place)


def _unchecked(*catalogues: Catalogue) -> Iterator[Diagnostic]:
    for server in (server for catalogue in catalogues for server in catalogue.servers):
        if server.state not in ("connected", "blocked"):
            message = f"the tools of server {server.name} are not checked: {server.detail or server.state}"
            yield Diagnostic("note", message, server.source, server.remedy or "see `capgraph doctor`")


def _place(found: Diagnostic) -> tuple[str, int]:
    return (found.source.file, found.source.line or 0) if found.source else ("", 0)
