"""Every fault in a configuration, each with its remedy."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.redaction import Redactor
from capgraph.core.tools import Catalogue
from capgraph.review.lint.agents import hidden_writers, uncallable, unguarded_exits
from capgraph.review.lint.names import misnamed
from capgraph.review.lint.rules import misleading, overruled, redundant
from capgraph.review.reach import Reach, covering_for, every_server


def lint(reach: Reach, config: Config) -> list[Diagnostic]:
    """All findings, by file and line. `config` is what would hold if trusted: it is judged, and nothing is started."""
    judged = reach.under(config)
    covering = covering_for(config)
    undecided = {each.name for each in every_server(config) if each.trust_hints and reach.config.trust.pending}
    found = (
        *reach.diagnostics,
        *config.diagnostics,
        *_unchecked(reach.catalogue, *reach.inline.values()),
        *misleading(config),
        *overruled(config.policy, covering),
        *redundant(config.policy, covering),
        *misnamed(judged),
        *hidden_writers(judged),
        *unguarded_exits(judged),
        *uncallable(judged, undecided),
    )
    mask = Redactor(os.environ).text  # remembered commands hold tokens, and CI logs are widely read
    return sorted((replace(each, message=mask(each.message)) for each in dict.fromkeys(found)), key=_place)


def _unchecked(*catalogues: Catalogue) -> Iterator[Diagnostic]:
    for server in (server for catalogue in catalogues for server in catalogue.servers):
        if server.state not in ("connected", "blocked"):
            message = f"the tools of server {server.name} are not checked: {server.detail or server.state}"
            yield Diagnostic("note", message, server.source, server.remedy or "see `capgraph doctor`")


def _place(found: Diagnostic) -> tuple[str, int]:
    return (found.source.file, found.source.line or 0) if found.source else ("", 0)
