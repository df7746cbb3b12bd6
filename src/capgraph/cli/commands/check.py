"""`capgraph check`."""

import sys
from collections.abc import Sequence
from typing import Any

import click
import msgspec
from msgspec import Struct

from capgraph.agents.actor import Actor
from capgraph.cli.inputs import read_lines, tool_input
from capgraph.cli.options import Options, json_option, servers_of, with_agent_options
from capgraph.cli.output import STATUS_OF, coloured, one_line, print_json, sanitize
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import Decision, Reason
from capgraph.core.tools import DISPATCH_TOOL
from capgraph.executor import prepare


class ProposedCall(Struct, frozen=True):
    tool: str
    input: Any = None


@click.command()
@click.argument("tool", required=False)
@click.argument("input", default="")
@click.option("--batch", metavar="FILE", help='Judge lines of {"tool", "input"}; - is stdin. One JSON line each.')
@json_option
@with_agent_options
def command(options: Options, tool: str | None, input: str, batch: str | None, as_json: bool) -> None:
    """Say whether a call may happen, part by part. INPUT is a JSON object, or plain text for the tool's main field.

    Nothing runs. Exits 0 for allow, 1 for deny and 3 for ask.
    """
    if batch is not None and tool is None:
        for decision in _judge(
            options, read_lines(batch, ProposedCall, '{"tool": "Bash", "input": "ls"}'), lenient=True
        ):
            print_json(decision.as_json(), indent=False)
        return
    if tool is None or batch is not None:
        raise click.UsageError("Give either TOOL and INPUT, or --batch FILE.")
    [decision] = _judge(options, [ProposedCall(tool, tool_input(input))])
    if as_json:
        print_json(decision.as_json())
    else:
        _print(decision)
    sys.exit(STATUS_OF[decision.verdict])


def _judge(options: Options, questions: Sequence[ProposedCall], *, lenient: bool = False) -> list[Decision]:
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
