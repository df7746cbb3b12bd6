"""Whether an agent can be started now (R33). Listing and spawning both ask here."""

from capgraph.core.agents import AgentDefinition
from capgraph.core.tools import Catalogue, ServerStatus


def unavailable(agent: AgentDefinition, catalogue: Catalogue, own: Catalogue | None = None) -> str | None:
    """Why not, or None. A required server counts only while it really provides a tool.

    Inline servers run only while their agent does, so they are judged once `own` holds what they offer. Until then,
    only one that may not be started counts against it.
    """
    inline = {server.name: server for server in agent.inline_servers}
    for name in agent.required_servers:
        if own is None and name in inline and (held := inline[name].held):
            return f"it requires MCP server {name}, which {ServerStatus(name, held).condition}"
        offered = own if name in inline else catalogue
        if offered is None or any(tool.server == name and not tool.set_aside for tool in offered.tools):
            continue
        return f"it requires MCP server {name}, which {_shortcoming(name, offered)}"
    return None


def _shortcoming(name: str, offered: Catalogue) -> str:
    server = next((server for server in offered.servers if server.name == name), None)
    if server is None:
        return "is not configured"
    return "offers no tools" if server.state == "connected" else server.condition
