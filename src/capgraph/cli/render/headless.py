"""What a run that nobody attends prints."""

import shlex
import sys
from asyncio import CancelledError
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress

from capgraph.agents.actor import Actor
from capgraph.agents.agent import Agent, OnAsk
from capgraph.cli.output import FAILED, WOULD_ASK, eprint, one_line, print_json, sanitize
from capgraph.cli.render.narration import call_summary, usage_summary, warning_of
from capgraph.core.events import AgentFinished, CallFinished, CallStarted, Event


async def run_headless(
    actor: Actor, prompt: str | None, max_turns: int | None, on_ask: OnAsk | None, output: str
) -> int:
    """Returns the exit status. A run that a signal cancels still prints its last events and its result."""
    agent, (on_event, on_end) = Agent(actor, on_ask), OUTPUT_FORMATS[output]
    unshown: deque[Event] = deque()
    actor.listeners.append(unshown.append)
    status = FAILED

    def catch_up() -> None:
        nonlocal status
        while unshown:
            on_event(agent, event := unshown.popleft())
            if isinstance(event, AgentFinished) and event.agent == agent.id:
                status = {"done": 0, "paused": WOULD_ASK}.get(event.outcome, FAILED)
                _print_failure(event)
                on_end(agent, event)

    if output == "stream-json":
        print_json({"type": "init", "session_id": agent.conversation_id, "agent": agent.id}, indent=False)
    try:
        async with aclosing(agent.run(prompt, max_turns=max_turns)) as steps:
            async for _ in steps:
                catch_up()
    except CancelledError:
        with suppress(OSError):  # after SIGHUP there may be nowhere to print
            catch_up()
        raise
    return status


def _print_failure(finished: AgentFinished) -> None:
    if finished.outcome == "error":
        eprint(f"error: {finished.text}")
    elif finished.outcome == "limit":  # the text begins with the agent's last words
        eprint(f"error: {finished.text.splitlines()[-1]}")


def _narrate(agent: Agent, event: Event) -> None:
    who = "" if event.agent == agent.id else f"  {event.agent}: "
    match event:
        case CallStarted(call=call):
            eprint(f"{who}→ {call_summary(call)}")
        case CallFinished(call=call, result=result) if result.is_error:
            eprint(f"{who}✗ {one_line(call.name)}: {one_line(result.text[:300])}")
        case AgentFinished(outcome="error" | "limit", text=text) if who:  # else a background failure is never shown
            eprint(f"{who}✗ {one_line(text[-300:])}")
        case _ if warning := warning_of(event):
            eprint(f"{who}{warning}")


def _print_text(agent: Agent, finished: AgentFinished) -> None:
    if finished.outcome in ("done", "limit"):
        print(sanitize(finished.text) if sys.stdout.isatty() else finished.text, flush=True)
    for approval in finished.approvals:
        eprint(f"paused: {one_line('; '.join(approval.reasons))}")
        eprint(f"  to answer: capgraph approvals allow {approval.id}, or deny")
    whose = f" --principal {shlex.quote(agent.principal.name)}" if agent.principal and agent.principal.name else ""
    eprint(f"{usage_summary(finished.usage)}; to go on: --resume {agent.conversation_id}{whose}")


def _print_event(agent: Agent, event: Event) -> None:
    print_json(event.as_json() | {"session_id": agent.conversation_id}, indent=False)


def _print_result(agent: Agent, finished: AgentFinished) -> None:
    result = {
        "type": "result",
        "session_id": agent.conversation_id,
        "outcome": finished.outcome,
        "is_error": finished.outcome not in ("done", "paused"),
        "result": finished.text,
        "num_turns": finished.turns,
        "usage": finished.usage,
        "refused": finished.refused,
    }
    if finished.approvals:
        result["approvals"] = finished.approvals
    print_json(result, indent=False)


def _warn(agent: Agent, event: Event) -> None:
    if warning := warning_of(event):
        eprint(warning)


OUTPUT_FORMATS: dict[str, tuple[Callable[[Agent, Event], None], Callable[[Agent, AgentFinished], None]]] = {
    "text": (_narrate, _print_text),
    "json": (_warn, _print_result),
    "stream-json": (_print_event, _print_result),
}
"""For each format, what it prints for every event, and what it prints at the end."""
