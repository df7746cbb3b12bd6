"""Rules that name a tool which its server does not offer. Such a deny protects nothing."""

from collections.abc import Iterable, Iterator

from capgraph.core.diagnostics import Diagnostic, did_you_mean
from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.rules import Rule
from capgraph.core.tools import Catalogue, ServerStatus
from capgraph.policy.names import ToolNames


def unoffered(rules: Iterable[Rule], catalogue: Catalogue) -> Iterator[Diagnostic]:
    """Only a server that has listed tools can be said to lack one."""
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
