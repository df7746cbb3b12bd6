"""`capgraph call`."""

import asyncio
import sys
from contextlib import aclosing
from typing import Any

import click
from msgspec.structs import replace

from capgraph.agents.calls import call_directly
from capgraph.agents.sandboxes import Sandboxes
from capgraph.cli.event_loop import run_async
from capgraph.cli.inputs import tool_input
from capgraph.cli.inspection import servers_of
from capgraph.cli.live import connect, new_actor, new_runtime
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, WOULD_ASK, can_draw, eprint, print_json, sanitize
from capgraph.cli.parameters import json_option, with_agent_options
from capgraph.core.calls import Outcome, Refused
from capgraph.core.events import CallProgress, Event
from capgraph.core.messages import Content, Text
from capgraph.core.ports import ApprovalRequest
from capgraph.core.tools import Json
from capgraph.executor.responders import Responders


@click.command()
@click.argument("tool")
@click.argument("input", default="")
@json_option
@with_agent_options
def call(options: Options, tool: str, input: str, as_json: bool) -> None:
    """Authorise one call and run it. INPUT is a JSON object, or plain text for the tool's main field.

    Exits 1 if it is refused or fails, and 3 if it needs an approval that nobody is there to give.
    """
    outcome = run_async(_call(options, tool, tool_input(input)))
    result = outcome.result
    if as_json:
        print_json(_as_json(outcome))
    else:
        text = "\n".join(map(_as_text, result.content))
        print(sanitize(text) if sys.stdout.isatty() else text)
    if isinstance(outcome, Refused) and outcome.unanswered:
        eprint("To be asked, run this in a terminal. `--allow RULE` adds a rule for one run.")
        sys.exit(WOULD_ASK)
    sys.exit(FAILED if result.is_error else 0)


async def _call(options: Options, tool: str, given: Json | str) -> Outcome:
    # Use the same sandbox session as `exec`, so that /tmp persists between commands.
    setup, prompter = options.setup(), _Prompter(tool)
    runtime = new_runtime(options, replace(setup, sandboxes=Sandboxes(setup.config.workspace.root, "")))
    if can_draw(stderr=True) and not options.headless:
        runtime.set_responders(Responders(approver=prompter.ask, elicitor=prompter.ask))
    only = None if tool in ("ToolSearch", "CallTool", "Agent") else servers_of(setup, [tool])
    async with aclosing(runtime):
        setup.definition(options.agent)  # a misspelt name fails before any server starts
        await connect(runtime, only)
        actor = new_actor(options, runtime)
        await actor.open(require=False)
        options.print_relevant(actor.setup.diagnostics, only)
        await actor.require_servers()
        tool = actor.graph.wire_name(tool)
        node = actor.graph.explain(tool)
        # Tell the user why the tool is hidden. The call's result is worded for a model, and does not say.
        if node.state == "removed" and (node.tool or actor.graph.server_of(tool)):
            remedy = node.trail[-1].remedy
            eprint(f"{tool} is {node}" + (f"; {remedy}" if remedy else ""))
        actor.listeners.append(prompter.show_progress)
        outcome = await call_directly(actor, tool, given)
        if await actor.inbox.wait(actor.tasks.busy):
            actor.inbox.deliver(eprint)
        if actor.tasks.running:
            eprint("A background command cannot outlive `call`, so it is stopped. Leave out run_in_background.")
        return outcome


class _Prompter:
    """Asks the user at the terminal, one question at a time, and shows the call's progress in between."""

    def __init__(self, tool: str) -> None:
        self._tool = tool
        self._asking = asyncio.Lock()

    async def ask(self, question: ApprovalRequest | Json) -> Any:
        """The approver and the elicitor."""
        from capgraph.cli.terminal.dialogs import ask_once  # takes 150 ms to import, and most calls ask nothing

        async with self._asking:
            return await ask_once(question, self._tool)

    def show_progress(self, event: Event) -> None:
        if isinstance(event, CallProgress) and event.message and sys.stderr.isatty() and not self._asking.locked():
            eprint(event.message)


def _as_json(outcome: Outcome) -> Json:
    result = outcome.result
    shown: Json = {"is_error": result.is_error, "content": result.content}
    if result.structured is not None:
        shown["structured"] = result.structured
    if outcome.decision:
        shown["decision"] = outcome.decision.as_json()
    return shown


def _as_text(part: Content) -> str:
    return part.text if isinstance(part, Text) else f"[{part.media_type} image; --json prints it]"
