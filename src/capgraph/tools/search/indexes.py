"""Running ToolSearch: the indexes of a session, and the text of a result."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence

from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Text, ToolResult
from capgraph.core.settings import SearchSettings
from capgraph.core.text import some
from capgraph.core.tools import DISPATCH_TOOL, ToolInfo
from capgraph.search.index import Index, parse_query
from capgraph.tools.search.semantic import Semantic
from capgraph.wire.formats.codec import loaded_line

_KEPT = 16
_SLICE = 64
"""Tools indexed between two turns of the event loop: about a millisecond of work."""
_HEAD_START = 0.25
"""Seconds before a background build begins, so that it does not delay the request that is being sent."""
_REST = 0.001

_MAX_LISTED = 30
_MAX_SUGGESTED = 3
_MAX_ECHO = 100


class Indexes:
    """A session's indexes, which its agents share. They are built in the background, before a search needs them.

    Builds run on the event loop, in slices: a thread would make every wake-up of the loop wait for the GIL.
    """

    def __init__(self, settings: SearchSettings) -> None:
        self._recent: list[Index] = []
        self._builder: asyncio.Task[None] | None = None
        self._semantic = Semantic(settings.embedding_model) if settings.semantic else None

    def warm(self, tools: Sequence[ToolInfo]) -> None:
        index = self._index_of(tools)
        if self._semantic:
            self._semantic.request(index, delay=_HEAD_START)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return  # no event loop is running, so the first search builds the index
        if index.advance(0) and (self._builder is None or self._builder.done()):
            self._builder = loop.create_task(self._build_all())

    async def search(self, graph: ToolGraph, query: str, limit: int) -> list[ToolInfo]:
        index, text = await self._built(graph.deferrable), parse_query(query).text
        blend = await self._semantic.blend(index, text) if self._semantic and index.tools and text else None
        return index.search(query, limit, blend=blend, present={tool.name for tool in graph.resident})

    async def answer(self, graph: ToolGraph, query: str, limit: int) -> ToolResult:
        found = await self.search(graph, query, limit)
        deferrable, resident = await self._built(graph.deferrable), await self._built(graph.resident)
        return search_result(graph, query, found, deferrable=deferrable, resident=resident)

    async def ready(self, tools: Sequence[ToolInfo]) -> None:
        index = await self._built(tools)
        if self._semantic and tools:
            await self._semantic.ready(index)

    async def aclose(self) -> None:
        if self._semantic:
            await asyncio.to_thread(self._semantic.close)
        if self._builder is not None and not self._builder.done():
            self._builder.cancel()
            await asyncio.wait([self._builder])

    async def _built(self, tools: Sequence[ToolInfo]) -> Index:
        index = self._index_of(tools)
        while index.advance(_SLICE):
            await asyncio.sleep(0)
        return index

    def _index_of(self, tools: Sequence[ToolInfo]) -> Index:
        # Agents with the same tools hold the same objects, so comparing their tuples compares only pointers.
        tools = tuple(tools)
        index = next((index for index in self._recent if index.tools is tools or index.tools == tools), None)
        index = index or Index(tools)
        self._recent = [index, *(other for other in self._recent if other is not index)][:_KEPT]
        return index

    async def _build_all(self) -> None:
        await asyncio.sleep(_HEAD_START)
        while any(index.advance(_SLICE) for index in self._recent):
            await asyncio.sleep(_REST)


def search_result(
    graph: ToolGraph, query: str, found: Sequence[ToolInfo], *, deferrable: Index, resident: Index
) -> ToolResult:
    """A search's result for the model. Every name comes from the graph, so no hidden tool is revealed."""
    parsed = parse_query(query)
    present = [tool.name for name in parsed.selected or [parsed.text] for tool in resident.named(name)]
    unknown = [name for name in parsed.selected if not deferrable.named(name) and not resident.named(name)]

    lines = list(_loaded(graph, found))
    if present:
        lines.append(f"Already in your tool list: {_some(present)}.")
    lines += [_no_such(name, deferrable) for name in unknown[:_MAX_LISTED]]
    if not lines:
        lines.append("No tool matches.")
    if not found and not present:
        lines.append(_overview(graph.deferrable))
    if connecting := [server.name for server in graph.servers if server.state == "pending" and not server.hidden]:
        lines.append(f"Still connecting, so search again shortly for their tools: {_some(connecting)}.")
    return ToolResult((Text("\n".join(lines)),), found=tuple(tool.name for tool in found))


def _loaded(graph: ToolGraph, found: Sequence[ToolInfo]) -> Iterator[str]:
    if found and graph.deferral == "dispatch":
        yield f"Use {DISPATCH_TOOL} to call any of these, with its name and arguments that fit its input_schema:"
        yield from (tool.spec.content.decode() for tool in found)
    elif found:
        yield loaded_line(tool.name for tool in found)


def _no_such(name: str, index: Index) -> str:
    near = [tool.name for tool in index.search(name, _MAX_SUGGESTED)]
    return f"No tool is named {name[:_MAX_ECHO]}." + (f" The closest, not loaded: {_some(near)}." if near else "")


def _overview(tools: Sequence[ToolInfo]) -> str:
    if not tools:
        return "There are no deferred tools."
    if len(tools) <= _MAX_LISTED:
        return f"Load any of these with select:NAME: {_some([tool.name for tool in tools])}."
    counts = Counter(tool.server for tool in tools if tool.server)
    servers = [f"{server} ({count})" for server, count in counts.most_common()]
    others = [tool.name for tool in tools if not tool.server]
    lists = {"Servers, with their tool counts": servers, "Tools of no server": others}
    listed = " ".join(f"{title}: {_some(names)}." for title, names in lists.items() if names)
    return f"Try other words, or a server's name. {listed}"


def _some(names: Sequence[str]) -> str:
    return some(names, _MAX_LISTED)
