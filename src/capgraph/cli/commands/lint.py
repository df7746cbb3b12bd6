"""`capgraph lint`."""

import sys
from collections import Counter
from collections.abc import Sequence

import click
from msgspec.structs import replace

from capgraph.cli.decorators import json_option, with_agent_options
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, coloured, diagnostic_json, one_line, print_json
from capgraph.cli.running import run_async
from capgraph.config.files import Place
from capgraph.config.load import Config
from capgraph.core.diagnostics import ConfigError, Diagnostic
from capgraph.core.text import counted
from capgraph.hosts.install import Installer
from capgraph.review.lint.findings import lint
from capgraph.review.reach import Reach


@click.command()
@json_option
@with_agent_options
def command(options: Options, as_json: bool) -> None:
    """Find faults in the rules, agents and settings, those that wait for trust included.

    Exits 1 for an error or a warning. Notes alone do not fail it.
    """
    config = options.config(sound=False)
    findings = run_async(_findings(options, config))
    findings += Installer(Place(config.workspace.root, config.workspace.home)).bypasses()
    if as_json:
        print_json({"diagnostics": [diagnostic_json(found) for found in findings]})
    else:
        _print(findings)
    sys.exit(FAILED if any(found.level != "note" for found in findings) else 0)


async def _findings(options: Options, config: Config) -> list[Diagnostic]:
    written = options.as_written(config)
    runtime = options.runtime(config if _may_start_servers(config) else _without_servers(config))
    try:
        async with options.connected(runtime):
            return lint(await Reach.of(runtime), written)
    except ConfigError as error:  # offline, with a snapshot that cannot be read
        return [*error.diagnostics, *lint(await Reach.of(options.runtime(_without_servers(config))), written)]


def _may_start_servers(config: Config) -> bool:
    """Start no server while a user or managed file is broken, since that file might forbid the server."""
    return all(
        found.source and found.source.scope == "project" for found in config.diagnostics if found.level == "error"
    )


def _without_servers(config: Config) -> Config:
    agents = {name: replace(agent, inline_servers=()) for name, agent in config.agents.items()}
    return replace(config, servers=(), agents=agents)


def _print(findings: Sequence[Diagnostic]) -> None:
    for found in findings:
        where = f"{one_line(found.source)}: " if found.source else ""
        print(f"{where}{coloured(found.level)}: {one_line(found.message)}")
        if found.remedy:
            print(f"    {one_line(found.remedy)}")
    counts = Counter(found.level for found in findings)
    summary = [counted(counts[level], level) for level in ("error", "warning", "note") if counts[level]]
    print("\n" + ", ".join(summary) if findings else "No faults found.")
