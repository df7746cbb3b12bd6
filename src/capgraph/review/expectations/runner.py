"""Checking expectations against the real graph and the real policy. No model is asked, and no call runs."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.actor import Actor, actor_for
from capgraph.agents.runtime import Runtime
from capgraph.agents.tree import Owner, Tree
from capgraph.assembly.servers import servers_named
from capgraph.core.diagnostics import CapgraphError, did_you_mean
from capgraph.core.facts import Facts, Principal
from capgraph.core.graph import State, ToolGraph, ToolNode
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Tool
from capgraph.core.rules import Rule
from capgraph.core.settings import Environment
from capgraph.core.tools import Catalogue, Json, ServerStatus, ToolInfo
from capgraph.executor import prepare
from capgraph.policy.flow import labels_brought, values_in, values_vouched
from capgraph.policy.quotas import uses_of
from capgraph.policy.rules.names import ToolNames
from capgraph.review.expectations.reader import Expectation, Scenario
from capgraph.review.reach import Reach

_SATISFYING: Mapping[str, tuple[State, ...]] = {
    "sees": ("loaded", "deferred"),
    "does_not_see": ("removed",),
    "loaded": ("loaded",),
    "deferred": ("deferred",),
}


class Result(Struct, frozen=True):
    expectation: Expectation
    passed: bool
    actual: str | None
    """A state or a verdict. None if there is no telling."""
    why: str


async def run_expectations(runtime: Runtime, expectations: Sequence[Expectation], default: Scenario) -> list[Result]:
    """For a runtime whose servers have connected. `default` fills in the agent, role, mode and principal."""
    results: dict[int, Result] = {}
    usual, inline_tools = runtime.environment, await _inline_tools(runtime, expectations)
    try:
        for scenario in dict.fromkeys(each.scenario for each in expectations):
            runtime.use_environment(_environment(usual, scenario))
            group = {at: each for at, each in enumerate(expectations) if each.scenario == scenario}
            checked = await _run_scenario(runtime, scenario, default, list(group.values()), inline_tools)
            results.update(zip(group, checked, strict=True))
    finally:
        runtime.use_environment(usual)
    return [results[at] for at in sorted(results)]


async def _inline_tools(runtime: Runtime, expectations: Sequence[Expectation]) -> list[ToolInfo]:
    """The tools of every agent's inline servers, since an expectation may say that another agent cannot see them."""
    shared = {tool.name for tool in runtime.catalogue.tools}
    if all(each.tool in shared for each in expectations if each.wanted in ("does_not_see", "deny")):
        return []
    return [tool for catalogue in (await Reach.of(runtime)).inline.values() for tool in catalogue.tools]


def _environment(usual: Environment, scenario: Scenario) -> Environment:
    flags = dict.fromkeys(usual.flags, True) | dict(scenario.flags)
    return replace(
        usual,
        platform=scenario.platform or usual.platform,
        flags=frozenset(name for name, on in flags.items() if on),
        interactive=usual.interactive if scenario.headless is None else not scenario.headless,
        simple=usual.simple if scenario.simple is None else scenario.simple,
    )


async def _run_scenario(
    runtime: Runtime,
    at: Scenario,
    default: Scenario,
    expectations: Sequence[Expectation],
    inline_tools: Sequence[ToolInfo],
) -> list[Result]:
    try:
        name, groups = at.principal or default.principal, at.groups or default.groups
        tree = Tree(runtime, owner=Owner(Principal(name or "", groups) if name or groups else None))
        actor = actor_for(
            runtime, at.agent or default.agent, at.role or default.role, at.mode or default.mode, tree=tree
        )
    except CapgraphError as error:
        return [_cannot_tell(each, str(error)) for each in expectations]
    owner = actor.parent if actor.role == "fork" and actor.parent else actor
    await owner.open(require=False)
    try:
        actor = actor if owner is actor else owner.child(owner.definition, "fork")  # now with its own servers' tools
        conversation = _Conversation(actor, (*default.labels, *at.labels), at.user)
        return [_check(conversation, each, inline_tools) for each in expectations]
    finally:
        await owner.aclose()


class _Conversation:
    """The facts that a table's steps establish. They are kept here, so real use of a quota never changes a test."""

    def __init__(self, actor: Actor, labels: Sequence[str], user: str) -> None:
        self.actor = actor
        self._facts = Facts(labels=dict.fromkeys(labels, "the test's `labels`"), vouched=frozenset(values_in(user)))

    @property
    def view(self) -> prepare.AgentView:
        view = self.actor.view
        return replace(view, context=replace(view.context, facts=self._facts), history=None)

    def run(self, name: str, given: Json | str, result: Json | str) -> None:
        view, facts = self.view, self._facts
        _, call = prepare.prepare(prepare.as_call(view, name, given), view, hypothetical=True)
        policy = view.context.policy
        used = {
            use.key: float(Decimal(str(facts.quota_use.get(use.key, 0))) + use.amount)
            for use in uses_of(call, view.context)
        }
        self._facts = Facts(
            labels={**dict.fromkeys(labels_brought(call, policy), name), **facts.labels},
            quota_use={**facts.quota_use, **used},
            vouched=facts.vouched | values_vouched(call, ToolResult(structured=result), policy),
        )


def _check(conversation: _Conversation, expectation: Expectation, inline_tools: Sequence[ToolInfo]) -> Result:
    """`inline_tools` are the agents' own tools, which exist though this one may not have them."""
    graph = conversation.actor.graph
    node = graph.explain(graph.wire_name(expectation.tool))
    exists = node.tool is not None or any(tool.name == expectation.tool for tool in inline_tools)
    if not exists:  # a misspelt name must not pass for a hidden tool
        result = _check_glob(graph, expectation, inline_tools) if expectation.input is None else None
        return result or _cannot_tell(expectation, _why(node))
    if expectation.input is None:
        return Result(expectation, node.state in _SATISFYING[expectation.wanted], node.state, _why(node))
    return _check_call(conversation, node.name, expectation.input, expectation)


def _check_call(conversation: _Conversation, name: str, given: Json | str, expectation: Expectation) -> Result:
    if problem := _stray_field(conversation.actor.resolve(name), given):
        return _cannot_tell(expectation, f"{expectation.tool} {problem}")
    try:
        decision = prepare.check(conversation.view, name, given)
    except CapgraphError as error:
        return _cannot_tell(expectation, str(error))
    why = str(decision).partition(": ")[2]
    if decision.fault:  # invalid input is denied too, and must not satisfy `deny`
        return _cannot_tell(expectation, why)
    if expectation.result is not None and decision.verdict != "deny":
        conversation.run(name, given, expectation.result)
    cited = [reason.rule.text for reason in decision.deciding if reason.rule]
    by_rule = expectation.rule in (None, *cited, *(text.partition(" when ")[0] for text in cited))
    return Result(expectation, decision.verdict == expectation.wanted and by_rule, decision.verdict, why)


def _check_glob(graph: ToolGraph, expectation: Expectation, inline_tools: Sequence[ToolInfo]) -> Result | None:
    """A server's name or a glob stands for each tool that it matches. None if there is none."""
    rule = Rule(expectation.tool, expectation.tool)
    names = ToolNames([rule])
    nodes = [node for node in graph.nodes if node.tool and names.match(node.tool)]
    nodes = nodes or [graph.explain(tool.name) for tool in inline_tools if names.match(tool)]
    if not nodes:
        return None
    if server := _silent_server(rule, graph):
        return _cannot_tell(expectation, f"server {server.name} {server.condition}, and may offer more")
    odd = next((node for node in nodes if node.state not in _SATISFYING[expectation.wanted]), None)
    node = odd or nodes[0]
    return Result(expectation, odd is None, node.state, f"{node.name}: {_why(node)}")


def _silent_server(rule: Rule, graph: ToolGraph) -> ServerStatus | None:
    """A server that has not listed its tools, and that might have one which the rule matches."""
    start = rule.tool.partition("*")[0]
    if not (start.startswith("mcp__") or "mcp__".startswith(start)):
        return None
    servers = servers_named(rule, Catalogue((), graph.servers)) or graph.servers
    return next((server for server in servers if server.state not in ("connected", "blocked")), None)


def _cannot_tell(expectation: Expectation, why: str) -> Result:
    return Result(expectation, False, None, why)


def _why(node: ToolNode) -> str:
    step = node.trail[-1]
    return f"{step}; {step.remedy}" if step.remedy else str(step)


def _stray_field(tool: Tool | None, given: Json | str) -> str | None:
    """A field that the tool does not have. Most schemas allow one, so a typo would test the wrong call."""
    known = tool.schema.get("properties") if tool else None
    if not known or isinstance(given, str):
        return None
    for field in given:
        if field not in known:
            near = did_you_mean(field, known)
            return f"has no field {field}; " + (f"did you mean {near}?" if near else f"it has {', '.join(known)}")
    return None
