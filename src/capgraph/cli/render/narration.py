"""Events in a line each, for the terminal and for the log of a headless run."""

from capgraph.cli.output import one_line
from capgraph.core.events import Compacted, Event, ModeChanged, PrefixBroken, Retrying, Warned
from capgraph.core.messages import ToolCall, Usage

_MAIN_FIELDS = ("command", "file_path", "notebook_path", "pattern", "url", "query", "description")


def call_summary(call: ToolCall, width: int = 120) -> str:
    line = f"{one_line(call.name[:width])} {call_detail(call, width)}".rstrip()
    return line if len(line) <= width else f"{line[: width - 1]}…"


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
