"""What agents and rules expect of MCP servers, checked against what the servers offer."""

from collections.abc import Iterable, Iterator

from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import Diagnostic, did_you_mean
from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.rules import Rule
from capgraph.core.tools import Catalogue, ServerStatus
from capgraph.policy.rules.names import ToolNames


def unavailable(agent: AgentDefinition, catalogue: Catalogue, own: Catalogue | None = None) -> str | None:
    """Why the agent cannot be started now, or None. Each server that it requires must provide a tool (R33).

    Inline servers run only while their agent does, so they are judged once `own` holds what they offer. Until then,
    an inline server counts against the agent only if the server may not be started.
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


def unoffered(rules: Iterable[Rule], catalogue: Catalogue) -> Iterator[Diagnostic]:
    """Warn of each rule on a tool that its server does not offer. A server that has listed nothing is passed over."""
    listing = {tool.server for tool in catalogue.tools}
    owners = {rule: servers_named(rule, catalogue) for rule in rules if rule.tool.startswith("mcp__")}
    owners = {rule: named for rule, named in owners.items() if named and all(each.name in listing for each in named)}
    names, wanted = ToolNames(owners), {server.name for named in owners.values() for server in named}
    tools = [tool for tool in catalogue.tools if tool.server in wanted]
    matched = {rule for tool in tools for rule in names.matching(tool)}
    for rule in (rule for rule in owners if rule not in matched):
        server = owners[rule][0].name
        offered = {tool.raw_name or tool.name: tool.name for tool in tools if tool.server == server}
        near = did_you_mean(rule.tool[len(f"mcp__{server}__") :], offered)
        remedy = f"did you mean {offered[near]}?" if near else "remove it; `capgraph show` lists the server's tools"
        yield Diagnostic("warning", f"{rule} matches no tool of server {server}", rule.source, remedy)


def servers_named(rule: Rule, catalogue: Catalogue) -> list[ServerStatus]:
    """The servers whose tools the rule may be about, the likeliest first."""
    name = f"{plain_name(rule.tool)}__"
    named = (server for server in catalogue.servers if name.startswith(prefix_of(server.name)))
    return sorted(named, key=lambda server: -len(server.name))
