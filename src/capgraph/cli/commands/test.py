"""`capgraph test`."""

import os
import sys
from collections.abc import Sequence

import click
import msgspec

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.cli.event_loop import run_async
from capgraph.cli.inspection import showing_progress
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, eprint, one_line, print_json
from capgraph.cli.parameters import json_option, with_agent_options
from capgraph.core.tools import Json
from capgraph.review.expectations import (
    DEFAULT_FILE,
    Expectation,
    Result,
    Scenario,
    read_expectations,
    run_expectations,
)

_CLAIMS = {"sees": "to see {}", "does_not_see": "not to see {}", "loaded": "{} loaded", "deferred": "{} deferred"}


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
