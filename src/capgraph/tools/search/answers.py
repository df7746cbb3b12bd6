"""What ToolSearch tells the model. Every name in it comes from the tools that the agent may see."""

from collections import Counter
from collections.abc import Iterator, Sequence

from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Text, ToolResult
from capgraph.core.text import some
from capgraph.core.tools import DISPATCH_TOOL, ToolInfo
from capgraph.search.index import Index, parse_query
from capgraph.wire.formats.codec import loaded_line

_MAX_LISTED = 30
_MAX_SUGGESTED = 3
_MAX_ECHO = 100


def answer(
    graph: ToolGraph, query: str, found: Sequence[ToolInfo], *, deferrable: Index, resident: Index
) -> ToolResult:
    """The result of a search that found these tools. The two indexes are of the graph's tools of each kind."""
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
