"""`capgraph call`."""

import sys

import click

from capgraph.agents import calls
from capgraph.cli.check import decision_json, servers_of
from capgraph.cli.inputs import tool_input
from capgraph.cli.output import FAILED, WOULD_ASK, inert, print_json, tell
from capgraph.cli.running import run_async
from capgraph.cli.viewpoint import Viewpoint, json_option, with_viewpoint
from capgraph.core.events import CallProgress, Event
from capgraph.core.messages import Content, Text
from capgraph.core.ports import Approval, ApprovalRequest
from capgraph.core.tools import Json
from capgraph.executor.executor import Outcome


@click.command()
@click.argument("tool")
@click.argument("input", default="")
@json_option
@with_viewpoint
def command(view: Viewpoint, tool: str, input: str, as_json: bool) -> None:
    """Authorise one call and run it. INPUT is a JSON object, or plain text for the tool's main field.

    Exits 1 if it is refused or fails, and 3 if it needs an approval that nobody is there to give.
    """
    outcome = run_async(_call(view, tool, tool_input(input)))
    result = outcome.result
    if as_json:
        shown: Json = {"is_error": result.is_error, "content": result.content}
        shown |= {} if result.structured is None else {"structured": result.structured}
        print_json(shown | ({"decision": decision_json(outcome.decision)} if outcome.decision else {}))
    else:
        text = "\n".join(map(_as_text, result.content))
        print(inert(text) if sys.stdout.isatty() else text)
    sys.exit(WOULD_ASK if outcome.unanswered else FAILED if result.is_error else 0)


async def _call(view: Viewpoint, tool: str, given: Json | str) -> Outcome:
    runtime = view.runtime()
    if sys.stdin.isatty() and sys.stderr.isatty() and not view.headless:
        runtime.approver = _confirm
    sees_all = tool in ("ToolSearch", "CallTool", "Agent")
    async with view.opened(runtime, only=None if sees_all else servers_of(runtime, [tool])) as actor:
        await actor.require_servers()
        if (node := actor.graph.explain(tool)).state == "removed":
            tell(f"{tool} is {node}")
        actor.listeners.append(_show_progress)
        outcome = await calls.call(actor, tool, given)
        if await actor.inbox.wait(actor.tasks.busy):
            actor.inbox.deliver(tell)
        return outcome


async def _confirm(request: ApprovalRequest) -> Approval:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    tell(*filter(None, (request.preview, str(request.decision))))
    try:
        answer = await PromptSession[str](output=create_output(sys.stderr)).prompt_async("Run it? [y/N] ")
    except (EOFError, KeyboardInterrupt):
        answer = ""
    return Approval(answer.strip().lower() in ("y", "yes"))


def _show_progress(event: Event) -> None:
    if isinstance(event, CallProgress) and event.message and sys.stderr.isatty():
        tell(event.message)


def _as_text(part: Content) -> str:
    return part.text if isinstance(part, Text) else f"[{part.media_type} image; --json prints it]"
