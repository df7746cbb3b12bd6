"""What a run that nobody attends prints."""

import sys
from collections.abc import Callable
from contextlib import aclosing

import msgspec

from capgraph.agents.agent import Agent
from capgraph.cli.check import decision_json
from capgraph.cli.narration import call_summary, usage_summary, warning_of
from capgraph.cli.output import FAILED, inert, one_line, print_json, tell
from capgraph.core.events import AgentFinished, CallFinished, CallStarted, Event
from capgraph.core.tools import Json


async def work(agent: Agent, prompt: str | None, max_turns: int | None, output_format: str) -> int:
    """Gives the exit status."""
    on_event, on_end = OUTPUT_FORMATS[output_format]
    if output_format == "stream-json":
        print_json({"type": "init", "session_id": agent.conversation_id, "agent": agent.id}, indent=False)
    async with aclosing(agent.run(prompt, max_turns=max_turns)) as events:
        async for event in events:
            on_event(agent, event)
            if isinstance(event, AgentFinished) and event.agent == agent.id:
                finished = event
    if finished.outcome != "done":
        tell(f"error: {finished.text.splitlines()[-1] if finished.outcome == 'limit' else finished.text}")
    on_end(agent, finished)
    return 0 if finished.outcome == "done" else FAILED


def _narrate(agent: Agent, event: Event) -> None:
    who = "" if event.agent == agent.id else f"  {event.agent}: "
    match event:
        case CallStarted(call=call):
            tell(f"{who}→ {call_summary(call)}")
        case CallFinished(call=call, result=result) if result.is_error:
            tell(f"{who}✗ {one_line(call.name)}: {one_line(result.text[:300])}")
        case _ if warning := warning_of(event):
            tell(f"{who}{warning}")


def _print_text(agent: Agent, finished: AgentFinished) -> None:
    if finished.outcome != "error":
        print(inert(finished.text) if sys.stdout.isatty() else finished.text, flush=True)
    tell(f"{usage_summary(finished.usage)}; to go on: --resume {agent.conversation_id}")


def _print_event(agent: Agent, event: Event) -> None:
    line: Json = msgspec.to_builtins(event)
    if isinstance(event, CallFinished):
        line["decision"] = decision_json(event.decision) if event.decision else None
        line["result"] |= {"is_error": event.result.is_error}
    print_json(line | {"session_id": agent.conversation_id}, indent=False)


def _print_result(agent: Agent, finished: AgentFinished) -> None:
    result = {
        "type": "result",
        "session_id": agent.conversation_id,
        "outcome": finished.outcome,
        "is_error": finished.outcome != "done",
        "result": finished.text,
        "num_turns": finished.turns,
        "usage": finished.usage,
        "refused": finished.refused,
    }
    print_json(result, indent=False)


def _warn(agent: Agent, event: Event) -> None:
    if warning := warning_of(event):
        tell(warning)


OUTPUT_FORMATS: dict[str, tuple[Callable[[Agent, Event], None], Callable[[Agent, AgentFinished], None]]] = {
    "text": (_narrate, _print_text),
    "json": (_warn, _print_result),
    "stream-json": (_print_event, _print_result),
}
"""What each does with every event, and at the end."""
