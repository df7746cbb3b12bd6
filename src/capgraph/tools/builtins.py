"""The built-in tools."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from capgraph.core.actions import Action
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Tool, ToolError
from capgraph.core.settings import SearchSettings
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, Json, ToolInfo, ToolSpec
from capgraph.tools.coordination import AskUserQuestion, EnterPlanMode, ExitPlanMode, TodoWrite
from capgraph.tools.files.edit import Edit
from capgraph.tools.files.glob import Glob
from capgraph.tools.files.grep import Grep
from capgraph.tools.files.notebooks import NotebookEdit
from capgraph.tools.files.read import Read
from capgraph.tools.files.write import Write
from capgraph.tools.inputs import fields, integer, string, without_nulls
from capgraph.tools.shells.bash import Bash
from capgraph.tools.shells.powershell import PowerShell
from capgraph.tools.web.web_fetch import WebFetch

if TYPE_CHECKING:
    from capgraph.tools.search.indexes import Indexes

DEFAULT_RESULTS = 5
MAX_RESULTS = 50

_SEARCH = ToolSpec(
    SEARCH_TOOL,
    "Find and load deferred tools. You know a deferred tool by name at most, and cannot call it until a search has "
    "returned it; it then stays available. The query is one of:\n"
    "- `select:name1,name2` loads exactly these tools. Use it when you know the names.\n"
    "- A few words on what the tool should do, such as `create calendar event`. Put + before a word that must match, "
    "as in `+slack send message`.\n"
    "- The name of a server, for its tools.",
    fields(
        "query",
        query=string("`select:` and tool names, or words to search for.", empty=True),
        max_results=integer(f"How many tools to load: {DEFAULT_RESULTS} by default, {MAX_RESULTS} at most.", 1),
    ),
)

_DISPATCH = ToolSpec(
    DISPATCH_TOOL,
    f"Call a tool that {SEARCH_TOOL} has returned. Call the tools in your own list directly instead.",
    fields(
        "name",
        name=string(f"The tool's full name, as {SEARCH_TOOL} gave it."),
        arguments={"type": "object", "description": "The tool's input, which must fit its schema."},
    ),
)


class ToolSearch(Tool):
    """One for a session. It sees no tools but those of the graph that each call brings."""

    info = ToolInfo(spec=_SEARCH, access="free", main_field="query", always_load=True)

    def __init__(self, settings: SearchSettings | None = None) -> None:
        self._settings = settings or SearchSettings()
        self._opened: Indexes | None = None

    @property
    def _indexes(self) -> "Indexes":
        if self._opened is None:  # `check` needs the definition only, and must not pay for the rest
            from capgraph.tools.search.indexes import Indexes

            self._opened = Indexes(self._settings)
        return self._opened

    def warm(self, graph: ToolGraph) -> None:
        """Have the graph's tools indexed in the background. Returns at once, and is cheap to repeat."""
        if graph.deferrable:
            self._indexes.warm(graph.deferrable)

    async def ready(self, graph: ToolGraph) -> None:
        """Wait for every index of the graph's tools. Raises `CapgraphError` if the embedding model cannot be used."""
        await self._indexes.ready(graph.deferrable)

    async def find(self, graph: ToolGraph, query: str, limit: int = DEFAULT_RESULTS) -> list[ToolInfo]:
        """The deferrable tools that match, best first."""
        return await self._indexes.search(graph, query, limit)

    async def aclose(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            await opened.aclose()

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        return without_nulls(arguments)

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return True

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        from capgraph.tools.search.answers import answer

        if context.launch.role == "fork":  # R22
            raise ToolError("A fork cannot load tools: it keeps exactly those that it started with.")
        graph, query = context.graph, arguments["query"]
        limit = min(int(arguments.get("max_results", DEFAULT_RESULTS)), MAX_RESULTS)
        found = await self.find(graph, query, limit)
        deferrable, resident = [await self._indexes.built(tools) for tools in (graph.deferrable, graph.resident)]
        return answer(graph, query, found, deferrable=deferrable, resident=resident)


class CallTool(Tool):
    """Only a definition. The executor replaces a call of it by the call inside, and authorises that."""

    info = ToolInfo(spec=_DISPATCH, access="free", main_field="name", always_load=True)

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        raise ToolError(f"{DISPATCH_TOOL} needs the name of a tool that {SEARCH_TOOL} returned, and its arguments.")


def builtin_tools(programs: Mapping[str, Any] | None = None) -> list[Tool]:
    """The tools of every platform: assembly does the gating. `programs` is the user's `[programs.NAME]` tables."""
    return [
        AskUserQuestion(),
        Bash(programs),
        Edit(),
        EnterPlanMode(),
        ExitPlanMode(),
        Glob(),
        Grep(),
        NotebookEdit(),
        PowerShell(),
        Read(),
        TodoWrite(),
        WebFetch(),
        Write(),
    ]
