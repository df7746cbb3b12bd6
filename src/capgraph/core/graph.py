"""The answer to "which tools may the model see?", with a reason for every candidate."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.diagnostics import Source, did_you_mean
from capgraph.core.settings import Deferral
from capgraph.core.tools import ServerStatus, ToolInfo

State = Literal["loaded", "deferred", "removed"]
Stage = Literal["pool", "environment", "deny", "role", "agent", "agent-mcp", "deferral"]

STAGES: tuple[Stage, ...] = get_args(Stage)

_REFUSED = re.compile("[^A-Za-z0-9_-]")
_FORMER_NAMES = {"Task": "Agent", "MultiEdit": "Edit", "LS": "Glob", "NotebookRead": "Read"}


class Step(Struct, frozen=True):
    """What one stage had to say about one tool."""

    stage: Stage
    reason: str
    source: Source | None = None
    rule: str | None = None
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.reason} ({self.source})" if self.source else self.reason


class ToolNode(Struct, frozen=True):
    """A candidate and its way through the stages. The last step is what settled its state."""

    name: str
    state: State
    trail: tuple[Step, ...]
    tool: ToolInfo | None = None
    """None only in the explanation of a name that no tool has."""
    refused: Step | None = None
    """Set for a tool that the model sees and can never call."""

    def __str__(self) -> str:
        if self.refused:
            return f"{self.state}, always refused: {self.refused}"
        return f"{self.state}: {self.trail[-1]}"


class ToolGraph(Struct, frozen=True, dict=True):
    nodes: tuple[ToolNode, ...] = ()
    """Loaded and deferred tools in assembly order, then the removed ones."""
    resident: tuple[ToolInfo, ...] = ()
    """The tools that are never deferred, in assembly order: the stable start of `tools[]`."""
    deferrable: tuple[ToolInfo, ...] = ()
    """The tools that ToolSearch may find, whether or not it has. The same object until the set changes."""
    found: tuple[ToolInfo, ...] = ()
    """The deferrable tools that this agent has loaded, in discovery order."""
    deferral: Deferral = "none"
    servers: tuple[ServerStatus, ...] = ()

    @cached_property
    def by_name(self) -> Mapping[str, ToolNode]:
        return {node.name: node for node in reversed(self.nodes)}

    @cached_property
    def deferrable_names(self) -> Mapping[str, tuple[str, ...]]:
        """By server. Tools of no server are under the empty name."""
        groups: dict[str, list[str]] = {}
        for tool in self.deferrable:
            groups.setdefault(tool.server or "", []).append(tool.spec.name)
        return {server: tuple(names) for server, names in groups.items()}

    @cached_property
    def _places(self) -> Mapping[str, int]:
        return {node.name: place for place, node in enumerate(self.nodes) if node.state == "deferred"}

    def having_found(self, found: Mapping[str, ToolNode]) -> "ToolGraph":
        """This graph with some deferred nodes replaced. Loading one tool must stay fast among ten thousand."""
        nodes = list(self.nodes)
        for name, node in found.items():
            nodes[self._places[name]] = node
        graph = replace(self, nodes=tuple(nodes), found=tuple(node.tool for node in found.values() if node.tool))
        vars(graph)["by_name"] = {**self.by_name, **found}
        return graph

    def state(self, name: str) -> State:
        node = self.by_name.get(name)
        return node.state if node else "removed"

    def wire_name(self, written: str) -> str:
        """A tool's name on the wire, given a name in which a person used the server's own spelling."""
        if written in self.by_name:
            return written
        tools = (node.tool for node in self.nodes if node.tool and node.tool.server)
        meant = [tool.name for tool in tools if written in _spellings(tool)]
        return meant[0] if len(meant) == 1 else written

    def server_of(self, name: str) -> ServerStatus | None:
        """The server that a tool of this name would belong to."""
        owners = [server for server in self.servers if plain_name(name).startswith(prefix_of(server.name))]
        return max(owners, key=lambda server: len(server.name), default=None)

    def explain(self, name: str) -> ToolNode:
        """Why the tool is in its state. A name that no tool has is explained too."""
        return self.by_name.get(name) or ToolNode(name, "removed", (self._absence(name),))

    def _absence(self, name: str) -> Step:
        server = self.server_of(name)
        if server and server.state != "connected":
            detail = f": {server.detail}" if server.detail else ""
            reason = f"server {server.name} {server.condition}{detail}"
            return Step("pool", reason, server.source, remedy=server.remedy)
        remedy = self._advice(name)
        if server:
            return Step("pool", f"server {server.name} offers no such tool", server.source, remedy=remedy)
        return Step("pool", "no such tool", remedy=remedy)

    def _advice(self, name: str) -> str:
        """For a name that is no tool's: it may be a server's name, a rule or a typo."""
        for server in self.servers:
            if name.removeprefix("mcp__").removesuffix("__*") in (server.name, plain_name(server.name)):
                return f"{server.name} is a server, and `capgraph show --all` lists its tools"
        if (tool := name.partition("(")[0]) in self.by_name:
            return f"that is a rule: give the tool's name alone, {tool}, and any input after it"
        if near := _FORMER_NAMES.get(name) or self._nearest(name):
            return f"did you mean {near}?"
        return "`capgraph show` lists every tool"

    def _nearest(self, name: str) -> str | None:
        """The tool that its server knows by this name, or else the tool with the most similar name."""
        tools = [node.tool for node in self.nodes if node.tool]
        namesake = next((tool.readable_name for tool in tools if tool.raw_name == name), None)
        return namesake or did_you_mean(name, (tool.readable_name for tool in tools))


def _spellings(tool: ToolInfo) -> set[str]:
    servers, raw = (tool.server, plain_name(tool.server or "")), tool.raw_name or tool.name
    return {plain_name(f"mcp__{tool.server}__{raw}"), *(f"mcp__{server}__{raw}" for server in servers)}


def prefix_of(server: str) -> str:
    """What the wire names of a server's tools start with."""
    return f"mcp__{plain_name(server)}__"


def plain_name(name: str) -> str:
    """The name with each character that providers refuse turned into an underscore."""
    return _REFUSED.sub("_", name)
