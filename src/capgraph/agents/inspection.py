"""An agent that is only judged. Every hook needs one, so this imports none of what runs an agent."""

from collections.abc import Iterable

from capgraph.agents.graphs import graph_of
from capgraph.agents.toolset import standard_tools
from capgraph.config.load import Config
from capgraph.config.spelling import Corrections
from capgraph.core.agents import MAIN, AgentDefinition, Launch
from capgraph.core.facts import Facts
from capgraph.core.ports import Tool
from capgraph.core.rules import Mode
from capgraph.core.settings import Environment
from capgraph.core.tools import Catalogue, Platform
from capgraph.executor.prepare import AgentView
from capgraph.policy.context import AgentContext
from capgraph.system.folders import this_platform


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
    standard = list(standard_tools(config, builtins=True))
    offered = {tool.info.name: tool for tool in (*standard, *tools)}
    context = AgentContext(
        policy=Corrections(Catalogue(tuple(tool.info for tool in standard))).policy(config.policy),
        hooks=config.hooks,
        workspace=config.workspace,
        definition=definition,
        launch=Launch("main", mode or definition.mode or config.mode, definition.read_only),
        facts=facts or Facts(),
        environment=Environment(
            platform=platform or this_platform(), flags=config.flags, search=config.search, roles=config.roles
        ),
    )
    return AgentView(context, graph_of(context, Catalogue(tuple(tool.info for tool in offered.values()))), offered.get)
