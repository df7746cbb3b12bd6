"""Every fault in a configuration, each with its remedy."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from capgraph.agents.setup import Setup
from capgraph.config.load import Config
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.redaction import Redactor
from capgraph.review.lint.agents import hidden_writers, uncallable, unguarded_exits
from capgraph.review.lint.names import misnamed
from capgraph.review.lint.rules import misleading, overruled, redundant
from capgraph.review.reach import Reach, covering_for, every_server, with_inline


def lint(reach: Reach, as_trusted: Config) -> list[Diagnostic]:
    """All findings, by file and line.

    `reach` has the tools of the servers that could be started. `as_trusted` is the configuration that is judged.
    """
    setup, covering = reach.setup, covering_for(as_trusted)
    judged = reach if as_trusted is reach.config else Reach(setup.under(as_trusted))  # the report reuses its graphs
    undecided = {each.name for each in every_server(as_trusted) if each.trust_hints and setup.config.trust.pending}
    found = (
        *setup.diagnostics,
        *as_trusted.diagnostics,
        *_unchecked(setup),
        *misleading(as_trusted),
        *overruled(as_trusted.policy, covering),
        *redundant(as_trusted.policy, covering),
        *misnamed(judged.setup),
        *hidden_writers(judged),
        *unguarded_exits(judged),
        *uncallable(judged, undecided),
    )
    mask = Redactor(os.environ).text  # remembered commands hold tokens, and CI logs are widely read
    return sorted((replace(each, message=mask(each.message)) for each in dict.fromkeys(found)), key=_place)


def _unchecked(setup: Setup) -> Iterator[Diagnostic]:
    for server in with_inline(setup, *setup.inline).servers:
        if server.state not in ("connected", "blocked"):
            message = f"the tools of server {server.name} are not checked: {server.detail or server.state}"
            yield Diagnostic("note", message, server.source, server.remedy or "see `capgraph doctor`")


def _place(found: Diagnostic) -> tuple[str, int]:
    return (found.source.file, found.source.line or 0) if found.source else ("", 0)
