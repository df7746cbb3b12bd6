"""The search indexes of one session: shared between its agents, and built while nothing waits for them."""

import asyncio
from collections.abc import Sequence

from capgraph.core.graph import ToolGraph
from capgraph.core.settings import SearchSettings
from capgraph.core.tools import ToolInfo
from capgraph.search.index import Index, parse_query
from capgraph.tools.search.semantic import Semantic

_KEPT = 16
_SLICE = 64
"""Tools indexed between two turns of the event loop: about a millisecond of work."""
_HEAD_START = 0.25
"""Seconds that the request in hand has to itself before a background build begins."""
_REST = 0.001


class Indexes:
    """Builds run on the event loop, in slices. A thread would make every wake-up of the loop wait for the GIL."""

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
            return  # the first search builds it
        if index.advance(0) and (self._builder is None or self._builder.done()):
            self._builder = loop.create_task(self._build_all())

    async def built(self, tools: Sequence[ToolInfo]) -> Index:
        index = self._index_of(tools)
        while index.advance(_SLICE):
            await asyncio.sleep(0)
        return index

    async def search(self, graph: ToolGraph, query: str, limit: int) -> list[ToolInfo]:
        index, text = await self.built(graph.deferrable), parse_query(query).text
        blend = await self._semantic.blend(index, text) if self._semantic and index.tools and text else None
        return index.search(query, limit, blend=blend, present={tool.name for tool in graph.resident})

    async def ready(self, tools: Sequence[ToolInfo]) -> None:
        index = await self.built(tools)
        if self._semantic and tools:
            await self._semantic.ready(index)

    async def aclose(self) -> None:
        if self._semantic:
            await asyncio.to_thread(self._semantic.close)
        if self._builder is not None and not self._builder.done():
            self._builder.cancel()
            await asyncio.wait([self._builder])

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
