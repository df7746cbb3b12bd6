"""Telling the model which deferred tools exist: once in full, then only what changes.

Names and purposes come from servers, so this text goes into a user turn and never into the system prompt.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b

from msgspec import Struct

from capgraph.core.graph import ToolGraph
from capgraph.core.text import counted, flattened, truncated
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, ToolInfo, ToolSpec, estimate_tokens
from capgraph.wire.formats.codec import encode

DEFAULT_TOKENS = 2_000

Groups = Mapping[str, tuple[str, ...]]
"""Tool names by server. Tools of no server are under the empty name."""

_PURPOSE_CHARACTERS = 120


class Announced(Struct, frozen=True, tag="announced"):
    """A transcript entry: a digest of the names announced for each server that changed, or "" for no names."""

    servers: Mapping[str, str]


class Announcement(Struct, frozen=True):
    text: str
    entry: Announced


def announcement(graph: ToolGraph, tokens: int = DEFAULT_TOKENS) -> str:
    """What a model is told at first, in about `tokens` at most. Empty when nothing is deferred."""
    groups = graph.deferrable_names
    return _opening(groups, graph, tokens) if groups else ""


def tokens_saved(graph: ToolGraph) -> int:
    """What deferral saves in each request, less the search tools and the announcement. It may be negative."""
    deferred = sum(node.tool.spec.tokens for node in graph.nodes if node.tool and node.state == "deferred")
    searching = sum(tool.spec.tokens for tool in graph.resident if tool.name in (SEARCH_TOOL, DISPATCH_TOOL))
    return deferred - searching - estimate_tokens(announcement(graph).encode())


def definitions_notice(specs: Iterable[ToolSpec]) -> str:
    """For `dispatch` deferral, the definitions that no search result in the conversation holds."""
    lines = (spec.content.decode() for spec in specs)
    return "\n".join((f"These tools are loaded, with these definitions from now on. Use {DISPATCH_TOOL}.", *lines))


def digest(parts: Iterable[bytes]) -> str:
    return blake2b(b"\n".join(parts), digest_size=8).hexdigest()


class Announcer:
    """What one conversation has been told."""

    def __init__(self, tokens: int = DEFAULT_TOKENS) -> None:
        self._tokens = tokens
        self._tools: tuple[ToolInfo, ...] | None = None
        self._digests: Mapping[str, str] = {}
        self._groups: Groups = {}
        """Empty after a resume, when only the digests are known."""

    def update(self, graph: ToolGraph) -> Announcement | None:
        """What has changed since the last call, if anything. The caller must send it."""
        known, self._tools = self._tools, graph.deferrable
        if known is graph.deferrable or known == graph.deferrable:
            return None
        groups = graph.deferrable_names
        digests = {server: _digest_of(names) for server, names in groups.items()}
        servers = {**self._digests, **digests}
        changed = {each: digests.get(each, "") for each in servers if digests.get(each) != self._digests.get(each)}
        text = self._delta(changed, groups, graph) if self._digests else _opening(groups, graph, self._tokens)
        self._groups, self._digests = groups, digests
        return Announcement(text, Announced(changed)) if changed else None

    def replay(self, entry: Announced) -> None:
        self._digests = {server: each for server, each in {**self._digests, **entry.servers}.items() if each}

    def _delta(self, changed: Iterable[str], groups: Groups, graph: ToolGraph) -> str:
        if not groups:
            return "No tools are deferred any more. Only those with a definition in this request can be called."
        resident = {tool.name for tool in graph.resident}
        added, gone, relisted = {}, {}, {}
        for server in changed:
            now = groups.get(server, ())
            if server in self._digests and server not in self._groups:
                relisted[server] = now
                continue
            before = self._groups.get(server, ())
            added[server] = _without(now, set(before))
            gone[server] = _without(before, resident.union(now))
        sections = {
            f"New, and {SEARCH_TOOL} can load them:": {server: names for server, names in added.items() if names},
            "No longer available:": {server: names for server, names in gone.items() if names},
            "These lists replace the earlier ones:": relisted,
        }
        share = self._tokens // max(1, sum(map(bool, sections.values())))
        parts = [f"{title}\n{_listing(each, graph, share)}" for title, each in sections.items() if each]
        return "\n".join(("The deferred tools have changed.", *parts))


@lru_cache(maxsize=256)
def _digest_of(names: tuple[str, ...]) -> str:
    """Cached, since each of a session's agents is told of the same servers."""
    return digest(map(str.encode, sorted(names)))


def _without(names: Sequence[str], others: set[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in others)


def _opening(groups: Groups, graph: ToolGraph, tokens: int) -> str:
    use = f", then call it through {DISPATCH_TOOL}" if graph.deferral == "dispatch" else ""
    lead = (
        f"More tools exist, but their definitions are deferred. Before using one, load it with {SEARCH_TOOL}{use}. "
        'Search by keywords, or by name with "select:NAME". They are listed by server:'
    )
    return f"{lead}\n{_listing(groups, graph, tokens - _cost(lead))}"


def _listing(groups: Groups, graph: ToolGraph, tokens: int) -> str:
    """A line for each server, as full as the budget allows: its names, else what it is for, else only a count."""
    lines = {server: f"- {_label(server)}: {', '.join(names) or 'none'}" for server, names in groups.items()}
    if sum(map(_cost, lines.values())) <= tokens:
        return "\n".join(lines.values())
    purposes = {server.name: server.purpose for server in graph.servers}
    counts = {server: f"- {_label(server)}: {counted(len(names), 'tool')}" for server, names in groups.items()}
    summaries = {
        server: f"{line} ({_purpose(purposes.get(server), groups[server])})" for server, line in counts.items()
    }
    spare = tokens - sum(map(_cost, counts.values()))
    if spare < 0:
        return _first_counts(counts, groups, tokens)
    chosen = counts
    for fuller in (summaries, lines):
        for extra, server in sorted((_cost(fuller[server]) - _cost(chosen[server]), server) for server in groups):
            if extra <= spare:
                chosen[server], spare = fuller[server], spare - extra
    return "\n".join(chosen.values())


def _first_counts(counts: Mapping[str, str], groups: Groups, tokens: int) -> str:
    def rest(servers: Sequence[str]) -> str:
        return f"- and {len(servers)} more servers, with {counted(sum(len(groups[each]) for each in servers), 'tool')}"

    servers, shown = list(counts), 0
    tokens -= _cost(rest(servers))
    while (tokens := tokens - _cost(counts[servers[shown]])) >= 0:
        shown += 1
    return "\n".join((*(counts[server] for server in servers[:shown]), rest(servers[shown:])))


def _purpose(stated: str | None, names: Sequence[str]) -> str:
    if stated and stated.strip():
        return f'it says: "{_quoted(stated, _PURPOSE_CHARACTERS)}"'
    return f"such as {', '.join(names[:: max(1, len(names) // 3)][:3])}"


def _label(server: str) -> str:
    return _quoted(server, 64) or "built in"


def _quoted(text: str, limit: int) -> str:
    """Untrusted text on one line, unable to close a quotation or a tag."""
    return truncated(flattened(text[: 4 * limit], without='<>"'), limit)


def _cost(line: str) -> int:
    return estimate_tokens(encode(line))
