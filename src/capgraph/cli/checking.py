"""The work of `check`. Parsing options would be a tenth of its time, so a call that has none does without click."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from capgraph.agents.actor import Actor
from capgraph.cli.inputs import tool_input
from capgraph.cli.options import Options, servers_of
from capgraph.cli.output import (
    FAILED,
    STATUS_OF,
    coloured,
    errors_reported,
    one_line,
    prepare_streams,
    print_json,
    sanitize,
)
from capgraph.cli.project import Project
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import Decision, Reason
from capgraph.core.tools import DISPATCH_TOOL
from capgraph.executor import prepare


class ProposedCall(Struct, frozen=True):
    tool: str
    input: Any = None


def main(folder: str | None, tool: str, text: str) -> None:
    prepare_streams()
    try:
        with errors_reported():
            answer(Options(Project.chosen(folder)), tool, text)
    except BrokenPipeError:  # end quietly, as click does
        os._exit(FAILED)


def answer(options: Options, tool: str, text: str, *, as_json: bool = False) -> NoReturn:
    """Print the verdict on one call, and exit with its status."""
    [decision] = judge(options, [ProposedCall(tool, tool_input(text))])
    if as_json:
        print_json(decision.as_json())
    else:
        _print(decision)
    sys.exit(STATUS_OF[decision.verdict])


def judge(options: Options, questions: Sequence[ProposedCall], *, lenient: bool = False) -> list[Decision]:
    runtime = options.runtime()

    def verdict(actor: Actor, question: ProposedCall) -> Decision:
        given = {} if question.input is None else question.input
        try:
            return prepare.check(actor.view, actor.graph.wire_name(question.tool), given)
        except CapgraphError as error:
            if not lenient:
                raise
            return Decision("deny", (Reason(question.tool, "deny", str(error)),))

    async def with_servers(names: set[str]) -> list[Decision]:
        async with options.opened(runtime, only=names) as actor:
            return [verdict(actor, question) for question in questions]

    named = [_innermost(question.tool, question.input) for question in questions]
    if any(name.startswith("mcp__") for name in named):
        from capgraph.cli.running import run_async

        return run_async(with_servers(servers_of(runtime, named)))
    runtime.reconfigure(msgspec.structs.replace(runtime.config, servers=()))  # no server bears on a built-in's verdict
    options.print_relevant(runtime.diagnostics, servers=())
    actor = options.actor(runtime)
    return [verdict(actor, question) for question in questions]


def _innermost(tool: str, given: object) -> str:
    """The tool that a CallTool wraps, whose server has to be asked for its tools."""
    if tool == DISPATCH_TOOL and isinstance(given, dict) and isinstance(given.get("name"), str):
        return _innermost(given["name"], given.get("arguments"))
    return tool


def _print(decision: Decision) -> None:
    print(coloured(decision.verdict))
    for reason in decision.reasons:
        source = f" ({reason.rule.source})" if reason.rule and reason.rule.source else ""
        print(f"  {coloured(reason.verdict.ljust(5))}  {one_line(reason.action)}")
        print(f"         {sanitize(reason.why + source)}")
