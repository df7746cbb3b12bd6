"""A run's events as lines of text or JSON: the output of a headless run, and summaries that the terminal shows too."""

import shlex
import sys
from collections.abc import Callable

from capgraph.agents.agent import Agent
from capgraph.cli.output import eprint, one_line, print_json, sanitize
from capgraph.core.events import (
    AgentFinished,
    CallFinished,
    CallStarted,
    Compacted,
    Event,
    ModeChanged,
    PrefixBroken,
    Retrying,
    Warned,
)
from capgraph.core.messages import ToolCall, Usage
from capgraph.core.text import truncated

_MAIN_FIELDS = ("command", "file_path", "notebook_path", "pattern", "url", "query", "description")


def call_summary(call: ToolCall, width: int = 120) -> str:
    return truncated(f"{one_line(call.name[:width])} {call_detail(call, width)}".rstrip(), width)


def call_detail(call: ToolCall, width: int = 250, *, root: str | None = None) -> str:
    """The most informative field of the input. Paths under `root` are shown relative to it."""
    arguments = call.arguments
    main = next((arguments[field] for field in _MAIN_FIELDS if field in arguments), None)
    detail = main or ", ".join(f"{key}={str(value)[:width]}" for key, value in arguments.items())
    return one_line(str(detail).removeprefix(f"{root}/" if root and "command" not in arguments else "")[: width * 4])


def usage_summary(usage: Usage) -> str:
    tokens = f"{usage.input:,} tokens in ({usage.cached:,} cached), {usage.output:,} out"
    return tokens if usage.estimated_cost_usd is None else f"{tokens}, {cost_text(usage.estimated_cost_usd)}"


def cost_text(dollars: float) -> str:
    return f"${dollars:,.{2 if dollars >= 1 else 4}f} (estimated)"


def warning_of(event: Event) -> str | None:
    """A line for events that the user should notice besides the calls: retries, compaction, warnings."""
    match event:
        case Retrying(cause=cause, delay=delay):
            return f"retrying in {delay:.1f} s: {one_line(cause)}"
        case PrefixBroken(cause=cause):
            return f"the prompt cache starts over: {one_line(cause)}"
        case Compacted(tokens_before=before):
            return f"compacted the conversation from ~{before:,} tokens"
        case ModeChanged(mode=mode):
            return f"now in {mode} mode"
        case Warned(message=message):
            return one_line(message)
    return None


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
