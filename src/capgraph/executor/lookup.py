"""From the name in a call to the tool that runs it, by way of the graph that the model was sent (R01)."""

from contextlib import suppress

from msgspec import DecodeError, json

from capgraph.core.diagnostics import did_you_mean
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall
from capgraph.core.ports import Tool, ToolError
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL
from capgraph.executor.caller import Caller


def unwrap(call: ToolCall, graph: ToolGraph) -> ToolCall:
    """The call inside a `CallTool`. Any other call, or one with nothing inside, is itself."""
    name = call.arguments.get("name") if call.name == DISPATCH_TOOL and isinstance(call.arguments, dict) else None
    if not isinstance(name, str) or graph.state(DISPATCH_TOOL) != "loaded":
        return call
    given = call.arguments.get("arguments")
    arguments = {} if given is None else given
    if isinstance(given, str):  # models often encode it a second time
        with suppress(DecodeError, RecursionError, UnicodeError):
            arguments = json.decode(given)
    if isinstance(arguments, dict):
        return ToolCall(call.id, name, arguments)
    return ToolCall(call.id, name, malformed=str(given))


def find_tool(name: str, graph: ToolGraph, caller: Caller) -> Tool:
    """Raises `ToolError` with what the model may know. Nothing in it tells a removed tool from one that never was."""
    node = graph.by_name.get(name)
    if node is None or node.tool is None or node.state == "removed":
        raise ToolError(_absence(name, graph))
    if node.state == "deferred" and caller.launch.role == "fork":  # R22
        raise ToolError(f"{name} is not loaded, and a fork cannot load tools. Say in your report that you needed it.")
    if node.state == "deferred":
        raise ToolError(f'{name} is not loaded yet. Call {SEARCH_TOOL} with the query "select:{name}", then try again.')
    tool = caller.resolve(name)
    if tool is None or (tool.info.server, tool.info.raw_name) != (node.tool.server, node.tool.raw_name):
        cause = f": its server, {node.tool.server}, is gone or has withdrawn it" if node.tool.server else ""
        raise ToolError(f"{name} is no longer available{cause}.")
    return tool


def _absence(name: str, graph: ToolGraph) -> str:
    server = graph.server_of(name)
    if server and server.hidden:
        server = None
    if server and server.state == "pending":
        return f"{name} is not available yet: its server, {server.name}, is still connecting."
    if server and server.state in ("failed", "needs-auth"):
        return f"{name} is not available: its server, {server.name}, is gone ({server.state})."
    near = did_you_mean(name[:200], (tool.name for tool in (*graph.resident, *graph.found)))
    return f"There is no tool named {name[:200]}." + (f" Did you mean {near}?" if near else "")
