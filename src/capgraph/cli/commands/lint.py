"""`capgraph lint`."""

import sys
from collections import Counter
from collections.abc import Sequence

import click

from capgraph.cli.inspection import listed
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, coloured, diagnostic_json, one_line, print_json
from capgraph.cli.parameters import json_option, with_agent_options
from capgraph.config.load import Config
from capgraph.core.diagnostics import ConfigError, Diagnostic
from capgraph.core.text import counted
from capgraph.hosts.install import Installer
from capgraph.review.lint.findings import lint as findings_in
from capgraph.review.reach import Reach


@click.command()
@json_option
@with_agent_options
def lint(options: Options, as_json: bool) -> None:
    """Find faults in the rules, agents and settings, those that wait for trust included.

    Exits 1 for an error or a warning. Notes alone do not fail it.
    """
    config = options.config(sound=False)
    findings = _find(options, config)
    findings += Installer(config.workspace.root).bypasses()
    if as_json:
        print_json({"diagnostics": [diagnostic_json(found) for found in findings]})
    else:
        _print_findings(findings)
    sys.exit(FAILED if any(found.level != "note" for found in findings) else 0)


def _find(options: Options, config: Config) -> list[Diagnostic]:
    written, setup = options.as_written(config), options.setup(config)
    try:
        startable = setup if _may_start_servers(config) else setup.without_servers()
        return findings_in(Reach(listed(options, startable, everyone=True)), written)
    except ConfigError as error:  # offline, with a snapshot that cannot be read
        return [*error.diagnostics, *findings_in(Reach(setup.without_servers()), written)]


def _may_start_servers(config: Config) -> bool:
    """Start no server while a user or managed file is broken, since that file might forbid the server."""
    return all(
        found.source and found.source.scope == "project" for found in config.diagnostics if found.level == "error"
    )


def _print_findings(findings: Sequence[Diagnostic]) -> None:
    for found in findings:
        where = f"{one_line(found.source)}: " if found.source else ""
        print(f"{where}{coloured(found.level)}: {one_line(found.message)}")
        if found.remedy:
            print(f"    {one_line(found.remedy)}")
    counts = Counter(found.level for found in findings)
    summary = [counted(counts[level], level) for level in ("error", "warning", "note") if counts[level]]
    print("\n" + ", ".join(summary) if findings else "No faults found.")
