"""`lint`, `test` and `report`: checking a whole policy, for every agent."""

import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Sequence

import click
import msgspec

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.cli.event_loop import run_async
from capgraph.cli.inspection import listed, showing_progress
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, coloured, diagnostic_json, eprint, one_line, print_bytes, print_json
from capgraph.cli.parameters import json_option, with_agent_options
from capgraph.config.load import Config
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic
from capgraph.core.text import counted
from capgraph.core.tools import Json
from capgraph.hosts.install import Installer
from capgraph.review.expectations import (
    DEFAULT_FILE,
    Expectation,
    Result,
    Scenario,
    read_expectations,
    run_expectations,
)
from capgraph.review.lint.findings import lint as findings_in
from capgraph.review.reach import Reach
from capgraph.review.report.content import content
from capgraph.review.report.page import page
from capgraph.system.files import write_atomic

_CLAIMS = {"sees": "to see {}", "does_not_see": "not to see {}", "loaded": "{} loaded", "deferred": "{} deferred"}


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


@click.command()
@click.argument("file", required=False)
@json_option
@with_agent_options
def test(options: Options, file: str | None, as_json: bool) -> None:
    """Check the expectations in FILE (default: capgraph.test.toml): who sees what, and which call gets what verdict.

    No model is asked and no call runs. Exits 1 if one does not hold, and 2 if the file cannot be read.
    """
    setup = options.setup()
    expectations = read_expectations(_test_file(options.project.root, file), setup.config.workspace)
    results = run_async(_results(options, setup, expectations))
    failures = [result for result in results if not result.passed]
    passed = len(results) - len(failures)
    if as_json:
        print_json({"passed": passed, "failed": len(failures), "results": [_result_json(result) for result in results]})
    else:
        print(*map(_failure_text, failures), f"{passed} passed, {len(failures)} failed", sep="\n")
    sys.exit(FAILED if failures else 0)


def _test_file(root: str, given: str | None) -> str:
    """Resolve the file from the project, or else from the working directory, as other options do."""
    inside = os.path.join(root, given or DEFAULT_FILE)
    return given if given and not os.path.lexists(inside) else inside


async def _results(options: Options, setup: Setup, expectations: Sequence[Expectation]) -> list[Result]:
    setup.definition(options.agent)  # a misspelt name fails before any server starts
    default = Scenario(
        options.agent,
        options.role,
        options.mode,
        principal=options.principal,
        groups=options.groups,
        labels=options.labels,
    )
    async with Servers(setup, offline=options.offline) as servers:
        with showing_progress(servers):
            setup = await servers.listed()
        eprint(*setup.diagnostics)
        return await run_expectations(servers, expectations, default)


def _failure_text(result: Result) -> str:
    wanted, at = result.expectation, result.expectation.scenario
    who = ", ".join(filter(None, (at.agent, at.role and f"as {at.role}", at.mode and f"{at.mode} mode", at.platform)))
    heading = ": ".join(filter(None, (str(wanted.source), wanted.title))) + (f" [{who}]" if who else "")
    if wanted.input is None:
        claim = _CLAIMS[wanted.wanted].format(wanted.tool)
    else:
        by = f" by {wanted.rule}" if wanted.rule else ""
        claim = f"{wanted.wanted}{by} for {wanted.tool} {msgspec.json.encode(wanted.input).decode()}"
    lines = (
        heading,
        f"expected {claim}",
        f"{f'got {result.actual}' if result.actual else 'cannot tell'}: {result.why}",
    )
    return "\n    ".join(map(one_line, lines)) + "\n"


def _result_json(result: Result) -> Json:
    wanted = result.expectation
    return {
        "passed": result.passed,
        "source": str(wanted.source),
        "name": wanted.title,
        "agent": wanted.scenario.agent,
        "tool": wanted.tool,
        "input": wanted.input,
        "expected": wanted.wanted,
        "actual": result.actual,
        "why": result.why,
    }


@click.command()
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, allow_dash=True), help="The file, or - for stdout."
)
@with_agent_options
def report(options: Options, output: str) -> None:
    """Write every agent's tools, their trails and cost, delegation and lint findings as one HTML page.

    The page needs no other file and makes no network request. --agent picks the agent that it opens on.
    """
    setup = listed(options, options.setup(), everyone=True)
    eprint(*setup.diagnostics)
    reach = Reach(setup)
    findings = findings_in(reach, options.as_written(setup.config))
    agents = reach.agents(options.agent, options.role, options.mode)
    data = content(agents, reach, findings, made=_provenance(options), chosen=options.agent)
    if output == "-":
        print_bytes(page(data))
    else:
        _write_page(output, page(data))
        sizes = (counted(len(data[f"{noun}s"]), noun) for noun in ("agent", "tool", "finding"))
        eprint(f"Wrote {output}: {', '.join(sizes)}.")


def _provenance(options: Options) -> str:
    """When the report was made, and with which options. SOURCE_DATE_EPOCH fixes the time, for a reproducible file."""
    words, context = ["capgraph", *["--trust"] * options.project.trust, "report"], click.get_current_context()
    for option in context.command.params:
        given = context.params.get(option.name or "") if option.name != "output" else None
        for value in given if isinstance(given, tuple) else [given] if given else ():
            private = isinstance(option.type, click.Path) and os.path.isabs(value)
            words += [option.opts[0], *([] if value is True else [os.path.basename(value) if private else str(value)])]
    epoch = os.environ.get("SOURCE_DATE_EPOCH", "")
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(int(epoch) if epoch.isdecimal() else None))
    return f"Made {when} by `{shlex.join(words)}`"


def _write_page(path: str, html: bytes) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
            with open(path, "wb") as stream:
                stream.write(html)
        else:
            write_atomic(path, html)
    except OSError as error:
        raise CapgraphError(f"Cannot write {path}: {error.strerror}. Choose another file with -o.") from None
