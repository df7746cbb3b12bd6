"""A diff as plain text and as Markdown. Both print the same rows, and in both untrusted text stays plain text."""

import re
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from capgraph.core.text import printable, some
from capgraph.review.diff.changes import Change, CostChange, Diff, Effect, ToolChange

_COSTS_TITLE = "Estimated tokens of tool definitions"
_MOST_NAMES = 24
_LONGEST = 4_000
_MOST_MARKDOWN = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_PROSE = re.compile(r"[a-z ,'-]+")
"""A note that cites no rule, and holds nothing that could be markup."""
_EFFECTS: dict[Effect, str] = {"widens": "widens", "narrows": "narrows", "neutral": "changes"}

Quote = Callable[[str], str]
"""Makes any text safe to print."""


class DiffRow(Struct, frozen=True):
    effect: Effect
    text: str


def as_text(diff: Diff, paint: Callable[[Effect, str], str] = lambda effect, word: word) -> str:
    lines = [_headline(diff, _plain)]
    for title, rows in _sections(diff, _plain):
        lines += ["", title, *(f"  {paint(row.effect, _EFFECTS[row.effect].ljust(7))}  {row.text}" for row in rows)]
    if diff.costs:
        lines += ["", _COSTS_TITLE, *(f"  {row}" for row in _costs(diff.costs, _plain))]
    return "\n".join(lines)


def as_markdown(diff: Diff) -> str:
    lines = ["## Capability changes", "", _headline(diff, _code)]
    for title, rows in _sections(diff, _code):
        lines += ["", f"### {title}", "", *(f"- {_marked(row.effect)}: {row.text}" for row in rows)]
    if diff.costs:
        lines += ["", f"### {_COSTS_TITLE}", "", *(f"- {row}" for row in _costs(diff.costs, _code))]
    if diff.diagnostics:
        lines += ["", "### Notes", "", *(f"- {found.level}: {_code(str(found))}" for found in diff.diagnostics)]
    text = "\n".join(lines)
    if len(text) <= _MOST_MARKDOWN:
        return text
    kept = text[:_MOST_MARKDOWN].rpartition("\n")[0]
    return f"{kept}\n\n**This is cut short.** Run `capgraph diff` for the rest."


def _marked(effect: Effect) -> str:
    return "**widens**" if effect == "widens" else _EFFECTS[effect]


def _plain(text: str) -> str:
    return printable(text, _LONGEST) or '""'


def _code(text: str) -> str:
    """Within a code span nothing is markup, a link or a mention."""
    text = _plain(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def _headline(diff: Diff, quote: Quote) -> str:
    since = f"since {quote(diff.ref)}" + ("" if diff.commit.startswith(diff.ref) else f" ({diff.commit[:7]})")
    if not (diff.tools or diff.settings):
        return f"No capability changes {since}."
    return f"Something gains power {since}." if diff.widens else f"Nothing gains power {since}."


def _sections(diff: Diff, quote: Quote) -> Iterator[tuple[str, Sequence[DiffRow]]]:
    """A title and rows for each section. Agents with the same changes share a section."""
    rows: dict[str | None, list[DiffRow]] = {None: []}
    moves: dict[tuple[str, str, str, Effect], list[ToolChange]] = {}
    for tool in diff.tools:
        rows.setdefault(tool.agent, [])
        moves.setdefault((tool.agent, tool.before, tool.after, tool.effect), []).append(tool)
    for change in diff.settings:
        rows.setdefault(change.agent, []).append(DiffRow(change.effect, _setting(change, quote)))
    for (agent, _, _, effect), tools in moves.items():
        rows[agent].append(DiffRow(effect, _moved(tools, quote)))
    if shared := rows.pop(None):
        yield "Every agent", _worst_first(shared)
    alike: dict[tuple[DiffRow, ...], list[str]] = {}
    for name, own in rows.items():
        alike.setdefault(_worst_first(own), []).append(quote(name or ""))
    for same, names in alike.items():
        yield f"Agent{'s' * (len(names) > 1)} {', '.join(names)}", same


def _worst_first(rows: Sequence[DiffRow]) -> tuple[DiffRow, ...]:
    return tuple(sorted(rows, key=lambda row: list(_EFFECTS).index(row.effect)))


def _setting(change: Change, quote: Quote) -> str:
    subject, before, after = quote(change.subject), change.before, change.after
    if change.kind == "agent":
        text = f"{'new' if before is None else 'gone'}: {quote(before or after or '')}"
    elif before is not None and after is not None:
        text = f"{subject}: {quote(before)} → {quote(after)}"
    else:
        text = f"{subject}: {'added' if before is None else 'removed'} {quote(before or after or '')}"
    text += f"; {change.note if _PROSE.fullmatch(change.note) else quote(change.note)}" if change.note else ""
    return text + (f" ({'was ' * (after is None)}{quote(str(change.source))})" if change.source else "")


def _moved(tools: Sequence[ToolChange], quote: Quote) -> str:
    before, after = tools[0].before, tools[0].after
    names = some([quote(tool.tool) for tool in tools], _MOST_NAMES)
    if before == "removed":
        return f"gains {names}" + (" (deferred)" if after == "deferred" else "")
    return f"loses {names}" if after == "removed" else f"{before} → {after}: {names}"


def _costs(costs: Sequence[CostChange], quote: Quote) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for cost in costs:
        pairs = {state: (getattr(cost.before, state), getattr(cost.after, state)) for state in ("loaded", "deferred")}
        parts = (f"{state} {old:,} → {new:,} ({new - old:+,})" for state, (old, new) in pairs.items() if old != new)
        alike.setdefault(", ".join(parts), []).append(quote(cost.agent))
    return (f"{', '.join(agents)}: {text}" for text, agents in alike.items())
