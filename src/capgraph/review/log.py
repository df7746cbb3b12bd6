"""Reading the audit log back: choosing lines, counting calls, and finding the rules that would spare prompts."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from msgspec import Struct

from capgraph.core.actions import Connects, Writes
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import ToolCall
from capgraph.core.tools import Json
from capgraph.executor.prepare import AgentView, prepare
from capgraph.policy.decide import suggest_rules
from capgraph.policy.judges.steps import CallCheck
from capgraph.policy.rules.names import tool_named
from capgraph.policy.rules.resources import FETCHES

_ENDINGS = ("succeeded", "failed")
_CONNECTION = r"connect to (\S+?)(?::(\d+))?"


class Selection(Struct, frozen=True):
    """Which lines to read. Each string is a glob, and None matches anything."""

    since: float | None = None
    host: str | None = None
    principal: str | None = None
    agent: str | None = None
    tool: str | None = None
    outcome: str | None = None
    conversation: str | None = None

    def matches(self, line: Json) -> bool:
        globs = ((name, getattr(self, name)) for name in self.__struct_fields__[1:])
        is_recent = self.since is None or line["time"] >= self.since
        return is_recent and all(glob is None or fnmatchcase(line.get(name) or "", glob) for name, glob in globs)


class Summary(Struct, frozen=True):
    """Counts of decisions, commonest first. The line that reports a call's end counts only in `outcomes`."""

    outcomes: dict[str, int]
    prompts: int
    hosts: dict[str, int]
    principals: dict[str, int]
    tools: dict[str, int]
    denying_rules: dict[str, int]


class Suggestion(Struct, frozen=True):
    rules: tuple[str, ...]
    prompts: int
    approved: int
    example: str


def decisions(lines: Iterable[Json]) -> list[Json]:
    """The lines without those that only report a call's end. An allowed call that failed has `failed` set."""
    kept: list[Json] = []
    running: dict[object, Json] = {}
    for line in lines:
        if line["outcome"] not in _ENDINGS or _call_of(line) not in running:
            kept.append(dict(line))
            if line["outcome"] == "allowed":
                running.setdefault(_call_of(line), kept[-1])
        else:
            running.pop(_call_of(line))["failed"] = line["outcome"] == "failed"
    return kept


def deciding(line: Json) -> list[Json]:
    return [reason for reason in line.get("reasons", ()) if reason["verdict"] == line.get("verdict")]


def summarise(lines: Sequence[Json]) -> Summary:
    def tally(values: Iterable[str | None]) -> dict[str, int]:
        return dict(Counter(value for value in values if value).most_common())

    decided = [line for line in lines if line["outcome"] not in _ENDINGS]
    refused = (line for line in decided if line["outcome"] == "refused" and "denied_by" not in line)
    return Summary(
        outcomes=tally(line["outcome"] for line in lines),
        prompts=len(list(_prompts(lines))),
        hosts=tally(line.get("host") for line in decided),
        principals=tally(line.get("principal") for line in decided),
        tools=tally(line["tool"] for line in decided),
        denying_rules=tally(rule for line in refused for rule in {reason["rule"] for reason in deciding(line)}),
    )


def suggest(lines: Sequence[Json], view_of: Callable[[str], AgentView]) -> list[Suggestion]:
    """The narrowest rules for the prompts that today's policy would still raise, commonest first.

    Rules for a call that a person has refused are left out. `view_of` gives the agent of that name.
    """
    grouped: dict[tuple[str, ...], list[Json]] = {}
    known: dict[str, tuple[str, ...]] = {}
    for line in _prompts(lines):
        key = repr((line["agent"], line["tool"], line.get("input"), _late_action(line)))
        if key not in known:
            known[key] = _rules_for(line, view_of(line["agent"]))
        grouped.setdefault(known[key], []).append(line)
    refused = {rule for rules, asked in grouped.items() for rule in rules if any("denied_by" in each for each in asked)}
    found = [
        Suggestion(rules, len(asked), sum(each["outcome"] == "allowed" for each in asked), subject(asked[-1]))
        for rules, asked in grouped.items()
        if rules and refused.isdisjoint(rules)
    ]
    return sorted(found, key=lambda each: -each.prompts)


def subject(line: Json) -> str:
    """What the call was about: its command, file or address, or else all its input."""
    given = line.get("input")
    if late := _late_action(line):
        return f"connect to {late.host}"
    if not isinstance(given, dict):
        return ""
    main = (given[name] for name in ("command", "file_path", "url", "pattern", "subagent_type") if name in given)
    text = next(main, None) if "__" not in line["tool"] else None
    return text if isinstance(text, str) else " ".join(f"{name}={value}" for name, value in given.items())


def _prompts(lines: Iterable[Json]) -> Iterator[Json]:
    """One line for each time that a person was needed: the answer, or else the question."""
    waiting: dict[str, Json] = {}
    for line in lines:
        key = repr((line.get("conversation"), line["tool"], line.get("input")))
        if line["outcome"] == "pending":
            if (earlier := waiting.get(key)) and (line.get("approval") or 0) != earlier.get("approval"):
                yield earlier
            waiting[key] = line
        elif line["outcome"] == "unanswered" or _was_answered(line):
            waiting.pop(key, None)
            yield line
    yield from waiting.values()


def _was_answered(line: Json) -> bool:
    """Whether a person answered the call. Older lines have no `approved_by`, and only end a reason in "approved"."""
    whys = (reason["why"] for reason in line.get("reasons", ()))
    return "approved_by" in line or "denied_by" in line or any(why.endswith("; approved") for why in whys)


def _rules_for(line: Json, view: AgentView) -> tuple[str, ...]:
    name, given = line["tool"], line.get("input") or {}
    with suppress(CapgraphError):  # the tool is denied by now, or the log has only part of its input
        tool = view.resolve(name)
        if tool and name in ("Edit", "Write") and "file_path" not in given and isinstance(given.get("files"), list):
            call = PreparedCall(tool.info, given, [Writes(str(path)) for path in given["files"]])  # a host's patch
        elif tool or name in FETCHES:
            call = prepare(ToolCall("", name, given), view, hypothetical=True)[1]
        else:
            call = PreparedCall(tool_named(name), given)
        rules = tuple(rule.text for rule in suggest_rules(CallCheck(call, view.context), _late_action(line)))
        return () if any("***" in rule or "…" in rule for rule in rules) else rules  # masked, or cut short
    return ()


def _late_action(line: Json) -> Connects | None:
    """The connection that a line is about, if a running call made one. Such a line has that single reason."""
    match line.get("reasons"):
        case [{"action": str(action)}] if found := re.fullmatch(_CONNECTION, action):
            return Connects(found[1], int(found[2] or 443))
    return None


def _call_of(line: Json) -> object:
    return line["session"], line.get("agent_id"), line["call"]
