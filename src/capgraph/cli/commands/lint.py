"""`capgraph lint`."""

import sys
from collections import Counter
from collections.abc import Sequence

import click
from msgspec.structs import replace

from capgraph.cli.output import FAILED, coloured, diagnostic_json, one_line, print_json
from capgraph.cli.running import run_async
from capgraph.cli.viewpoint import Viewpoint, json_option, with_viewpoint
from capgraph.config.load import Config
from capgraph.core.diagnostics import ConfigError, Diagnostic
from capgraph.core.text import counted
from capgraph.review.lint.findings import lint
from capgraph.review.reach import Reach


@click.command()
@json_option
@with_viewpoint
def command(view: Viewpoint, as_json: bool) -> None:
    """Find faults in the rules, agents and settings, those that wait for trust included.

    Exits 1 for an error or a warning. Notes alone do not fail it.
    """
    findings = run_async(_findings(view))
    if as_json:
        print_json({"diagnostics": [diagnostic_json(found) for found in findings]})
    else:
        _print(findings)
    sys.exit(FAILED if any(found.level != "note" for found in findings) else 0)


async def _findings(view: Viewpoint) -> list[Diagnostic]:
    config = view.config(sound=False)
    written = view.as_written(config)
    runtime = view.runtime(config if _may_start_servers(config) else _without_servers(config))
    try:
        async with view.connected(runtime):
            return lint(await Reach.of(runtime), written)
    except ConfigError as error:  # offline, with a snapshot that cannot be read
        return [*error.diagnostics, *lint(await Reach.of(view.runtime(_without_servers(config))), written)]


def _may_start_servers(config: Config) -> bool:
    """A broken file of the user's or an administrator's may be the one that forbids a server."""
    return all(
        found.source and found.source.scope == "project" for found in config.diagnostics if found.level == "error"
    )


def _without_servers(config: Config) -> Config:
    agents = {name: replace(agent, inline_servers=()) for name, agent in config.agents.items()}
    return replace(config, servers=(), agents=agents)


def _print(findings: Sequence[Diagnostic]) -> None:
    for found in findings:
        place = f"{one_line(found.source)}: " if found.source else ""
        print(f"{place}{coloured(found.level)}: {one_line(found.message)}")
        if found.remedy:
            print(f"    {one_line(found.remedy)}")
    counts = Counter(found.level for found in findings)
    summary = [counted(counts[level], level) for level in ("error", "warning", "note") if counts[level]]
    print("\n" + ", ".join(summary) if findings else "No faults found.")
