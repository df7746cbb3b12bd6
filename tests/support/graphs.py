"""Plain values for tests of assembly."""

from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import Source
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.policy.rules.parse import parse_rule


def builtin(name, description="Does a thing.", **fields):
    return ToolInfo(spec=ToolSpec(name, description, {"type": "object"}), **fields)


def served(server, raw, *, prefix=True, origin="mcp", **fields):
    return builtin(f"mcp__{server}__{raw}" if prefix else raw, origin=origin, server=server, raw_name=raw, **fields)


def definition(tools=None, disallowed=(), **fields):
    def rules(texts, line):
        return tuple(parse_rule(text, Source("agent.md", line)) for text in texts)

    return AgentDefinition(
        name="agent",
        tools=None if tools is None else rules(tools, 4),
        tools_source=Source("agent.md", 4),
        disallowed=rules(disallowed, 5),
        **fields,
    )
