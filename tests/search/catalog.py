"""A small catalogue, and what a call of ToolSearch needs around it."""

from types import SimpleNamespace

from capgraph.core.agents import Launch
from capgraph.core.graph import ToolGraph, plain_name
from capgraph.core.tools import ToolInfo, ToolSpec


def tool(server, name, description="", /, **properties):
    spec = ToolSpec(plain_name(f"mcp__{server}__{name}"), description, {"type": "object", "properties": properties})
    return ToolInfo(spec=spec, origin="mcp", server=server, raw_name=name)


TOOLS = (
    tool("git", "git_log", "Shows the commit history."),
    tool("git", "status", "Shows the state of the working tree."),
    tool("github", "create_issue", "Opens an issue in a GitHub repository."),
    tool("github", "listPullRequests", "Pull requests of a repository."),
    tool("github", "search", "Looks through code."),
    tool("slack", "send_message", "Posts to a channel.", thread={"description": "Timestamp of the parent."}),
    tool("slack", "search", "Looks through conversations."),
    tool("mail", "send_message", "Sends a message. Unlike a chat message, a message by email has a subject."),
    tool("Google Maps", "places.nearby", "Cafés and shops around a point."),
    tool("fs", "read", "The contents of a file."),
    tool("fs", "remove_directory", "Takes a directory away."),
    tool("sky", "get_forecast", "The weather for a city."),
    tool("rail", "tickets", "查询火车余票"),
)


def many(count):
    return tuple(tool(f"server{number % 50}", f"job_{number}", f"Does job {number}.") for number in range(count))


def graph_of(tools=TOOLS, **fields):
    return ToolGraph(deferrable=tuple(tools), **{"deferral": "append", **fields})


def context_of(tools=TOOLS, role="main", **fields):
    return SimpleNamespace(graph=graph_of(tools, **fields), launch=Launch(role))


def ids(tools):
    return [f"{tool.server}/{tool.raw_name}" for tool in tools]
