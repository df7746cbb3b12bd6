"""The `tools[]` of one conversation, kept in step with its graph at the least cost to the prompt cache.

`tools[]` is the resident tools in assembly order, then the found ones in discovery order. Providers cache by prefix,
and some bind thinking to it, so a change is one of three kinds:

- free: a search result brings a tool, or a found tool's server leaves (its definition stays, and cannot be called);
- an append to `tools[]`, which keeps the tools before it cached;
- a rewrite, when a definition changes or may no longer be shown.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, json

from capgraph.core.graph import ToolGraph
from capgraph.core.settings import Abilities, Deferral, Format, Model
from capgraph.core.tools import SEARCH_TOOL, ToolInfo, ToolSpec
from capgraph.wire.announcements import digest
from capgraph.wire.formats.codec import CACHE_MARKER, LoadedTools, definition
from capgraph.wire.formats.openai_responses import search_tool
from capgraph.wire.formats.registry import CODECS
from capgraph.wire.models import deferral_in

_NAMED_CAUSES = 3


class FoundTool(Struct, frozen=True, omit_defaults=True):
    """A found tool, as the provider has it."""

    spec: ToolSpec
    since: int | None = None
    """The first message whose search result loads the tool. None when no result does, as after compaction."""


class ToolsChanged(Struct, frozen=True, tag="offered", omit_defaults=True):
    """A transcript entry: one change. Resident tools are only a digest, as the graph gives them again."""

    resident: str
    deferral: Deferral
    put: tuple[FoundTool, ...] = ()
    dropped: tuple[str, ...] = ()


class ToolListUpdate(Struct, frozen=True):
    entry: ToolsChanged
    broke: str | None
    """Why the change costs the provider's cache, if it does."""
    to_announce: tuple[ToolSpec, ...]
    """In dispatch, the definitions that the model must be given as text."""


def tools_json(graph: ToolGraph, format: Format, *, basic: bool = False) -> bytes:
    """The exact `tools[]` of a request, taking the graph's found tools to have come from a search."""
    tool_list = ToolList(Model(format, "", Abilities(basic_schemas=basic)))
    tool_list.update(graph, {tool.name: 0 for tool in graph.found})
    return tool_list.tools


class ToolList:
    """Fields are replaced and never mutated, so a shallow copy is a fork."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._basic = model.abilities.basic_schemas
        self._graph: ToolGraph | None = None
        self._resident: str | None = None
        """The digest of the resident tools that were last sent."""
        self._resident_json = b""
        self._unmarked_json = b""
        self._deferral: Deferral = "none"
        self._found: Mapping[str, FoundTool] = {}
        self._departed: set[str] = set()
        """Found tools whose server has left. Their definitions stay until the prefix breaks for another cause."""
        self._found_json = b""
        self.tools = b"[]"

    @property
    def unmarked_tools(self) -> bytes:
        return _array(self._unmarked_json, self._found_json)

    def use_basic_schemas(self, basic: bool) -> None:
        if basic != self._basic:
            self._basic, self._graph = basic, None

    def holds(self, name: str) -> bool:
        return name in self._found

    def loaded(self, at: int, names: Iterable[str]) -> LoadedTools:
        """Which of these tools the message at this position sends as references or definitions."""
        if self._deferral not in ("reference", "client-search"):
            return LoadedTools()
        found = (self._found[name] for name in names if name in self._found)
        specs = {tool.spec.name: tool.spec for tool in found if tool.since is not None and tool.since <= at}
        return LoadedTools(specs, self._deferral == "client-search", self._basic)

    def update(self, graph: ToolGraph, newly_found: Mapping[str, int]) -> ToolListUpdate | None:
        """Follow the graph. `newly_found` maps the names in unsent search results to their positions."""
        last, self._graph = self._graph, graph
        if last is graph and not newly_found:
            return None
        deferral = deferral_in(self._model.format, graph.deferral)
        resident = self._resident
        if last is None or resident is None or deferral != self._deferral or last.resident != graph.resident:
            resident = self._write_resident(graph.resident, deferral)
        elif not newly_found and not self._departed and last.found == graph.found:
            return None

        entry, causes = self._plan(last, graph, newly_found, resident, deferral)
        if entry == ToolsChanged(self._resident or "", self._deferral):  # nothing has changed
            if last is None:  # the list was restored from a transcript, which holds no bytes
                self._write_found()
            return None
        to_announce: tuple[ToolSpec, ...] = ()
        if deferral == "dispatch":
            to_announce = tuple(tool.spec for tool in entry.put if tool.spec.name not in newly_found)
        elif self._resident is not None:
            causes += self._appends(entry)
        self.replay(entry)
        self._write_found()
        return ToolListUpdate(entry, _summary(causes), to_announce)

    def replay(self, entry: ToolsChanged) -> None:
        kept = {name: tool for name, tool in self._sent(entry.deferral).items() if name not in entry.dropped}
        self._found = kept | {tool.spec.name: tool for tool in entry.put}
        self._resident, self._deferral = entry.resident, entry.deferral

    def _sent(self, deferral: Deferral) -> Mapping[str, FoundTool]:
        """The found tools that the provider already has. A change in the kind of deferral discards them all."""
        return self._found if deferral == self._deferral else {}

    def _plan(
        self,
        last: ToolGraph | None,
        graph: ToolGraph,
        newly_found: Mapping[str, int],
        resident: str,
        deferral: Deferral,
    ) -> tuple[ToolsChanged, list[str]]:
        """The entry that leads to this graph, and the causes of any rewrite."""
        sent = self._sent(deferral)
        found = self._wanted(graph, sent, newly_found)
        causes = self._rewrites(last, graph, resident, deferral, found)
        self._departed = found.keys() - {tool.name for tool in graph.found}
        limit = self._model.abilities.max_tools
        if self._departed and limit and deferral != "dispatch" and len(graph.resident) + len(found) > limit:
            causes.append(f"tools that are gone made way, at this model's limit of {limit}")
        if causes:  # the prefix is lost anyway
            found = {name: tool for name, tool in found.items() if name not in self._departed}
        put = tuple(tool for name, tool in found.items() if sent.get(name) != tool)
        dropped = tuple(name for name in sent if name not in found)
        return ToolsChanged(resident, deferral, put, dropped), causes

    def _appends(self, entry: ToolsChanged) -> list[str]:
        """A new tool that no search result brings goes into `tools[]`, ahead of the cached history."""
        new = (tool for tool in entry.put if tool.spec.name not in self._sent(entry.deferral))
        appended = (tool for tool in new if tool.since is None or entry.deferral == "append")
        return [f"{tool.spec.name} was appended to tools[]" for tool in appended]

    def _write_resident(self, tools: Sequence[ToolInfo], deferral: Deferral) -> str:
        """Encode the resident tools, and give their digest."""
        search = SEARCH_TOOL if deferral == "client-search" else None
        entries = [search_tool(tool.spec) if tool.name == search else self._definition(tool.spec) for tool in tools]
        self._unmarked_json = b",".join(entries)
        # The cache marker is on the last built-in, not the last tool, so that no server ever moves it.
        builtins = next((at for at, tool in enumerate(tools) if tool.origin != "builtin"), len(tools))
        if builtins and self._model.format == "anthropic":
            entries[builtins - 1] = _with_fields(entries[builtins - 1], cache_control=CACHE_MARKER)
        self._resident_json = b",".join(entries)
        return digest([self._unmarked_json])

    def _write_found(self) -> None:
        self._found_json = b",".join(filter(None, map(self._found_entry, self._found.values())))
        self.tools = _array(self._resident_json, self._found_json)

    def _found_entry(self, tool: FoundTool) -> bytes:
        """What a found tool adds to `tools[]`: nothing if its definition travels in the history."""
        if self._deferral == "dispatch" or (tool.since is not None and self._deferral == "client-search"):
            return b""
        entry, is_referenced = self._definition(tool.spec), tool.since is not None and self._deferral == "reference"
        return _with_fields(entry, defer_loading=True) if is_referenced else entry

    def _definition(self, spec: ToolSpec) -> bytes:
        return definition(spec, CODECS[self._model.format].write_tool, basic=self._basic)

    def _wanted(
        self, graph: ToolGraph, sent: Mapping[str, FoundTool], newly_found: Mapping[str, int]
    ) -> dict[str, FoundTool]:
        """The found tools of the next request: those already sent that may stay, in their order, then the new ones."""
        live = {tool.name: tool.spec for tool in graph.found}
        found = {}
        for name, tool in sent.items():
            if name in live:
                found[name] = tool if tool.spec.content == live[name].content else FoundTool(live[name], tool.since)
            elif name not in graph.by_name and graph.server_of(name):  # its server left; no rule removed it
                found[name] = tool
        return found | {name: FoundTool(spec, newly_found.get(name)) for name, spec in live.items() if name not in sent}

    def _rewrites(
        self,
        last: ToolGraph | None,
        graph: ToolGraph,
        resident: str,
        deferral: Deferral,
        found: Mapping[str, FoundTool],
    ) -> list[str]:
        """Why bytes that were sent must change."""
        causes: list[str] = []
        if self._resident not in (None, resident):
            known = _resident_changes(last, graph) if last else []
            causes += known or ["the resident tools changed"]
        if self._deferral == "dispatch":  # found definitions are only text in results, so none is in tools[]
            return causes
        for name, tool in self._found.items():
            if deferral != self._deferral or name not in found:
                causes.append(_departure(name, graph))
            elif found[name] is not tool:
                causes.append(f"the definition of {name} changed")
        return causes


def _array(*items: bytes) -> bytes:
    return b"[%b]" % b",".join(filter(None, items))


def _with_fields(entry: bytes, **fields: object) -> bytes:
    return entry[:-1] + b"," + json.encode(fields)[1:]


def _resident_changes(last: ToolGraph, graph: ToolGraph) -> list[str]:
    before, now = ({tool.name: tool.spec.content for tool in each.resident} for each in (last, graph))
    return [
        *(_departure(name, graph) for name in before if name not in now),
        *(f"the definition of {name} changed" for name in now if before.get(name, now[name]) != now[name]),
        *(f"{name} joined the resident tools" for name in now if name not in before),
    ]


def _departure(name: str, graph: ToolGraph) -> str:
    node = graph.by_name.get(name)
    if node is None:
        server = graph.server_of(name)
        return f"{name} is gone" + (f" (server {server.name} {server.condition})" if server else "")
    return f"{name} was removed ({node.trail[-1]})" if node.state == "removed" else f"{name} moved in or out of tools[]"


def _summary(causes: Sequence[str]) -> str | None:
    named, more = "; ".join(causes[:_NAMED_CAUSES]), len(causes) - _NAMED_CAUSES
    return f"{named}; and {more} more" if more > 0 else named or None
