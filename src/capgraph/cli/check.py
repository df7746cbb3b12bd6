"""The work of `check`, which does without click."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from msgspec import Struct

from capgraph.cli.inputs import tool_input
from capgraph.cli.options import Options, Project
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
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import Decision, Reason
from capgraph.core.tools import DISPATCH_TOOL, EDIT_TOOLS, SHELL_TOOLS
from capgraph.executor import prepare

_NEED_NO_AGENT_FILES = frozenset({*SHELL_TOOLS, *EDIT_TOOLS, "Read", "Glob", "Grep", "WebFetch"})
"""Tools that start no agent. Checking one on the main thread skips the agent files, which saves 12 ms."""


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


def judge(options: Options, calls: Sequence[ProposedCall], *, lenient: bool = False) -> list[Decision]:
    """Load only the files and servers that the calls need, and check each. `lenient` denies a malformed call."""
    tools = [_innermost(call.tool, call.input) for call in calls]
    needs_agents = options.agent is not None or not _NEED_NO_AGENT_FILES.issuperset(tools)
    setup = options.setup(options.config(agent_files=needs_agents))

    def check(view: prepare.AgentView, call: ProposedCall) -> Decision:
        given = {} if call.input is None else call.input
        try:
            return prepare.check(view, view.graph.wire_name(call.tool), given)
        except CapgraphError as error:
            if not lenient:
                raise
            return Decision("deny", (Reason(call.tool, "deny", str(error)),))

    if not any(name.startswith("mcp__") for name in tools):  # no server bears on a built-in's verdict
        setup = setup.without_servers()
        if not (options.principal or setup.config.policy.quotas):
            options.print_relevant(setup.diagnostics, servers=())
            view = setup.view(options.context(setup))
            return [check(view, call) for call in calls]

    from capgraph.cli.inspection import inspected  # asyncio, MCP and the store would add half to a plain check

    with inspected(options, setup, tools=tools) as (_, view):
        return [check(view, call) for call in calls]


def _innermost(tool: str, given: object) -> str:
    """The tool inside any CallTool, to know which server to start. `prepare.unwrap` needs a graph, not yet built."""
    if tool == DISPATCH_TOOL and isinstance(given, dict) and isinstance(given.get("name"), str):
        return _innermost(given["name"], given.get("arguments"))
    return tool


def _print(decision: Decision) -> None:
    print(coloured(decision.verdict))
    for reason in decision.reasons:
        print(f"  {coloured(reason.verdict.ljust(5))}  {one_line(reason.action)}")
        print(f"         {sanitize(reason.cited)}")
