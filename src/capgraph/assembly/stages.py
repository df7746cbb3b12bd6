"""The filters that a tool passes on its way from the pool to an agent.

A stage looks at one tool and says keep or drop, always with a reason. It removes nothing itself, and a tool that
one stage drops reaches no later one, so no list can revive it.
"""

from collections.abc import Callable
from functools import cache

from msgspec import Struct

from capgraph.core.agents import AgentDefinition, Launch
from capgraph.core.diagnostics import Source
from capgraph.core.graph import Stage, Step
from capgraph.core.rules import Rule
from capgraph.core.settings import Environment
from capgraph.core.tools import DISPATCH_TOOL, EDIT_TOOLS, SEARCH_TOOL, ToolInfo
from capgraph.policy.policy import Policy
from capgraph.policy.rules.names import ToolNames, any_tool_of, reaches_server


class StageVerdict(Struct, frozen=True):
    keep: bool
    step: Step


class StageContext:
    """All that a stage may know besides the tool."""

    def __init__(self, environment: Environment, policy: Policy, agent: AgentDefinition, launch: Launch) -> None:
        self.environment = environment
        self.policy = policy
        self.agent = agent
        self.launch = launch
        self.listed = None if agent.tools is None else ToolNames(agent.tools)
        self.disallowed = ToolNames(rule for rule in agent.disallowed if rule.argument is None)
        self.lists_search = any(rule.tool == SEARCH_TOOL for rule in agent.tools or ())


@cache
def keep(stage: Stage, reason: str) -> StageVerdict:
    return StageVerdict(True, Step(stage, reason))


def drop(
    stage: Stage, reason: str, remedy: str, rule: Rule | None = None, source: Source | None = None
) -> StageVerdict:
    step = Step(stage, reason, rule.source, rule.text, remedy) if rule else Step(stage, reason, source, remedy=remedy)
    return StageVerdict(False, step)


def pool(tool: ToolInfo, context: StageContext) -> StageVerdict:
    if tool.set_aside:
        return drop("pool", f"set aside: {tool.set_aside}", tool.set_aside_remedy)
    return keep("pool", "built in" if tool.origin == "builtin" else "offered by its server")


def environment(tool: ToolInfo, context: StageContext) -> StageVerdict:
    here = context.environment
    if tool.platforms is not None and here.platform not in tool.platforms:
        return drop("environment", f"not for {here.platform}", f"it runs on {' and '.join(sorted(tool.platforms))}")
    if tool.flag and tool.flag not in here.flags:
        return drop("environment", f"the {tool.flag} flag is off", f"pass --flag {tool.flag}, or set it under [flags]")
    if tool.internal and not here.internal:
        return drop("environment", "only in internal builds", "no setting brings it into this build")
    if tool.needs_user and not here.interactive:
        return drop("environment", "nobody attends a headless run", "run interactively")
    if here.simple and not tool.simple:
        return drop("environment", "not part of a simplified run", "leave out --simple")
    if tool.name in (SEARCH_TOOL, DISPATCH_TOOL):
        return _search_tools(tool, here)
    return keep("environment", "available here")


def _search_tools(tool: ToolInfo, here: Environment) -> StageVerdict:
    """ToolSearch and CallTool never depend on which other tools exist, or the cached prefix would move (R08)."""
    if here.search.mode == "off":
        return drop("environment", "tool search is off", "pass --tool-search on", source=here.search.source)
    if here.abilities.deferral == "none":
        return drop("environment", "this model is set to defer nothing", "change its deferral under [model.abilities]")
    if tool.name == DISPATCH_TOOL and here.abilities.deferral != "dispatch":
        return drop("environment", "dispatch is off", "set dispatch = true under [tool_search]")
    return keep("environment", "available here")


def deny(tool: ToolInfo, context: StageContext) -> StageVerdict:
    if rule := context.policy.hiding(tool):
        note = f". {rule.why.rstrip('.')}" if rule.why else ""
        return drop("deny", f"denied by {rule}{note}", "remove or narrow that deny rule", rule=rule)
    return keep("deny", "no rule denies it outright")


def role(tool: ToolInfo, context: StageContext) -> StageVerdict:
    launch, tables = context.launch, context.environment.roles
    name = SEARCH_TOOL if tool.name == DISPATCH_TOOL else tool.name
    if launch.role == "main":
        return keep("role", "the main thread keeps every tool")
    if beyond := _beyond_parent(tool, context, "role"):
        return beyond
    if name.startswith("mcp__"):  # R29 goes by the name, not the origin
        return keep("role", "tools named mcp__* pass the role tables")
    if name == "ExitPlanMode" and launch.mode == "plan":
        return keep("role", "plan mode lets it pass the role tables")
    if launch.role == "teammate" and "teams" in context.environment.flags and name in tables.teammate_extra:
        return keep("role", "teammates get it")
    if name in tables.subagent_banned:
        return drop("role", "banned for subagents", "launch the agent as main, or change subagent_banned in [roles]")
    if launch.role != "subagent" and name not in tables.background_allowed and not tool.background:
        remedy = "run the agent in the foreground, or add the tool to background_allowed in [roles]"
        return drop("role", "not on the background allowlist", remedy)
    return keep("role", "subagents may have it" if launch.role == "subagent" else "allowed in the background")


def _beyond_parent(tool: ToolInfo, context: StageContext, stage: Stage) -> StageVerdict | None:
    parent = context.launch.parent
    if context.environment.roles.confine_children and parent and parent.state(tool.name) == "removed":
        return drop(stage, "its parent lacks it", "give it to the parent, or turn off confine_children in [roles]")
    return None


def agent(tool: ToolInfo, context: StageContext) -> StageVerdict:
    if rule := context.disallowed.match(tool):
        return drop("agent", "in disallowedTools", f"remove {rule} from disallowedTools", rule=rule)
    if context.listed is None:
        return keep("agent", "the agent has no tools list")
    if rule := context.listed.match(tool):
        reason = "in tools" if rule.argument is None else f"in tools, confined to {rule}"
        return StageVerdict(True, Step("agent", reason, rule.source, rule.text))
    if tool.name == DISPATCH_TOOL and context.lists_search:
        return keep("agent", f"it goes with {SEARCH_TOOL}")
    source = context.agent.tools_source or context.agent.source
    return drop("agent", "not in tools", f"add {tool.name} to the agent's tools", source=source)


def agent_mcp(tool: ToolInfo, context: StageContext) -> StageVerdict:
    """The one stage of a tool from a server that the agent declares. It skips every filter above (R35)."""
    if beyond := _beyond_parent(tool, context, "agent-mcp"):
        return beyond
    if context.environment.roles.filter_agent_mcp and (refused := refusal(tool, context)):
        return StageVerdict(False, refused)
    reason = f"the agent declares server {tool.server}, whose tools skip its lists and the deny filter"
    return StageVerdict(True, Step("agent-mcp", reason, context.agent.source))


def refusal(tool: ToolInfo, context: StageContext) -> Step | None:
    """Why every call to an appended tool would be refused, though the model sees it (R36)."""
    if rule := context.policy.hiding(tool):
        return Step("agent-mcp", f"denied by {rule}", rule.source, rule.text, "remove or narrow that deny rule")
    if rule := context.disallowed.match(tool):
        return Step("agent-mcp", "in disallowedTools", rule.source, rule.text, f"remove {rule} from disallowedTools")
    return None


def write_refusal(tool: ToolInfo, context: StageContext) -> Step | None:
    """Why every call of the tool would be refused, if the agent may not write. It still sees the tool (R19)."""
    if not context.launch.refuses_writes or not (tool.access == "unknown" or tool.name in EDIT_TOOLS):
        return None
    if context.launch.read_only:
        who, way_out = "the agent is read-only, and", "take readOnly off the agent"
    else:
        who, way_out = "plan mode", "leave plan mode"
    if tool.server:
        way_out += ", or set trust_hints on a server that marks its read-only tools"
    source = context.agent.source if context.agent.read_only or context.agent.mode == "plan" else None
    source = context.agent.read_only_source or source
    return Step("agent", f"{who} refuses what is not known to be read-only", source, remedy=way_out)


def out_of_reach(server: str, context: StageContext) -> bool:
    """Whether the agent could see no tool of a session server, whatever that server turns out to offer (R14)."""
    if server in context.agent.shared_servers:
        return False
    any_tool, listed = any_tool_of(server), context.agent.tools
    is_dropped = not (environment(any_tool, context).keep and deny(any_tool, context).keep)
    is_unlisted = listed is not None and not reaches_server(listed, server)
    return is_dropped or is_unlisted or context.disallowed.match(any_tool) is not None


StageFilter = Callable[[ToolInfo, StageContext], StageVerdict]

FOR_POOL: tuple[StageFilter, ...] = (pool, environment, deny, role, agent)
FOR_APPENDED: tuple[StageFilter, ...] = (pool, agent_mcp)
