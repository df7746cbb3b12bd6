"""An agent that is only judged. Every hook needs one, so this imports none of what runs an agent."""

from collections.abc import Iterable

from msgspec.structs import replace

from capgraph.agents.setup import Setup
from capgraph.config.load import Config
from capgraph.core.agents import MAIN, AgentDefinition
from capgraph.core.facts import Facts
from capgraph.core.ports import Tool
from capgraph.core.rules import Mode
from capgraph.core.settings import Model
from capgraph.core.tools import Platform
from capgraph.executor.prepare import AgentView


def inspect(
    config: Config,
    definition: AgentDefinition = MAIN,
    *,
    mode: Mode | None = None,
    facts: Facts | None = None,
    tools: Iterable[Tool] = (),
    platform: Platform | None = None,
) -> AgentView:
    """An agent whose calls another product runs, to be judged with no runtime, server, sandbox or event loop."""
    standard = Setup.of(config, platform=platform)
    context = standard.main(definition, mode, facts=facts or Facts(), model=Model("anthropic", ""))
    context = replace(context, definition=definition, agent_types=None)
    setup = replace(standard, tools={**standard.tools, **{tool.info.name: tool for tool in tools}})
    return AgentView(context, setup.graph(context), setup.tools.get)
