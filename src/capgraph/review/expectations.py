"""`capgraph test`: reading a file of expectations, and checking them against the real graph and policy.

Reading is strict, since a skipped expectation would seem to pass. Checking asks no model, and runs no call.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.assembly.servers import servers_named
from capgraph.config import readers
from capgraph.config.files import ConfigFile, Place, read_text
from capgraph.config.readers import Reader
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.syntax.toml import parse_toml
from capgraph.core.agents import ROLES, Role
from capgraph.core.diagnostics import CapgraphError, ConfigError, Source, did_you_mean, suggestion
from capgraph.core.facts import Facts, Principal
from capgraph.core.graph import State, ToolGraph, ToolNode
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Tool
from capgraph.core.rules import MODES, VERDICTS, Mode, Rule
from capgraph.core.settings import FLAGS, Environment
from capgraph.core.tools import PLATFORMS, Catalogue, Json, Platform, ServerStatus
from capgraph.core.workspace import Workspace
from capgraph.executor import prepare
from capgraph.policy.flow import labels_brought, values_in, values_vouched
from capgraph.policy.quotas import uses_of
from capgraph.policy.rules.names import ToolNames

DEFAULT_FILE = "capgraph.test.toml"
_EXAMPLE = 'the three lines `[[expect]]`, `tool = "Bash"`, `deny = ["git push"]`'

Wanted = Literal["sees", "does_not_see", "loaded", "deferred", "allow", "ask", "deny"]


class Scenario(Struct, frozen=True):
    """The agent and environment that an expectation is checked in. None takes the command line's value."""

    agent: str | None = None
    role: Role | None = None
    mode: Mode | None = None
    platform: Platform | None = None
    flags: tuple[tuple[str, bool], ...] = ()
    headless: bool | None = None
    simple: bool | None = None
    principal: str | None = None
    groups: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    user: str = ""
    """What the user has said, which vouches for the destinations in it."""
    sequence: int | None = None
    """Set for a table with `calls`, whose expectations are one conversation."""


class Expectation(Struct, frozen=True):
    source: Source
    title: str | None
    scenario: Scenario
    wanted: Wanted
    tool: str
    input: Json | str | None = None
    """None if the expectation is about seeing the tool, and not about a call."""
    rule: str | None = None
    """The rule that has to be behind the verdict."""
    result: Json | str | None = None
    """Set for a step of `calls`. Unless it is denied, the step counts as having run and returned this."""


def _text(node: Node, file: ConfigFile) -> str:
    if not (isinstance(node.value, str) and node.value.strip()):
        raise node.mismatch("text in quotes")
    return node.value.strip()


def _flags(node: Node, file: ConfigFile) -> tuple[tuple[str, bool], ...]:
    if not node.is_table:
        raise node.mismatch("a table such as { teams = true }")
    return tuple(
        (readers.one_of(*FLAGS)(Node(name, on.line), file), readers.boolean(on, file)) for name, on in node.entries
    )


_SETTINGS: Mapping[str, Reader] = {
    "name": _text,
    "agent": _text,
    "role": readers.one_of(*ROLES),
    "mode": readers.one_of(*MODES),
    "platform": readers.one_of(*PLATFORMS),
    "flags": _flags,
    "headless": readers.boolean,
    "simple": readers.boolean,
    "principal": _text,
    "groups": readers.names,
    "labels": readers.names,
    "user": _text,
    "tool": _text,
    "rule": _text,
}
_STATES: tuple[Wanted, ...] = ("sees", "does_not_see", "loaded", "deferred")
_CLAIMS: tuple[Wanted, ...] = (*_STATES, *VERDICTS)
_KEYS = (*_SETTINGS, "calls", *_CLAIMS)
_STEP = '{ tool = "refund", allow = { amount = 50 }, result = "done" }'
_GUESSES = {
    "as": "write `role`",
    **dict.fromkeys(("input", "inputs", "command", "verdict", "expect"), 'list inputs by verdict: deny = ["git push"]'),
    **dict.fromkeys(("not_sees", "cannot_see", "sees_not", "hidden", "removed"), "write `does_not_see`"),
    **dict.fromkeys(("visible", "can_see", "tools"), "write `sees`"),
}


def read_expectations(path: str, workspace: Workspace) -> list[Expectation]:
    """Raises `ConfigError` with every fault in the file."""
    place = Place(workspace.root, workspace.home)
    file = ConfigFile(path=os.path.abspath(path), scope="cli", place=place, diagnostics=[])
    expectations: list[Expectation] = []
    with file.reporting("error"):
        for table in _tables(file):
            with file.reporting("error"):
                expectations += _read_table(table, file)
        if not (expectations or file.diagnostics):
            raise Malformed("the file holds no expectations", 1, f"add one, such as {_EXAMPLE}")
    if file.diagnostics:
        raise ConfigError(file.diagnostics)
    return expectations


def _tables(file: ConfigFile) -> Iterator[Node]:
    text = read_text(file.path)
    if text is None:
        raise Malformed("there is no such file", None, f"name another, or write one, such as {_EXAMPLE}")
    for key, node in parse_toml(text).entries:
        if key == "expect":
            yield from node.items
        else:
            file.report("error", f"unknown key `{key}`", node.line, "put each expectation under [[expect]]")


def _read_table(table: Node, file: ConfigFile) -> Iterator[Expectation]:
    if not table.is_table:
        raise table.mismatch("an [[expect]] table")
    given = _settings(table, file)
    title, tool, rule = (given.pop(key, None) for key in ("name", "tool", "rule"))
    steps = table.get("calls")
    scenario = Scenario(**given, sequence=table.line if steps else None)
    claims = [(wanted, node) for key, node in table.entries for wanted in _CLAIMS if wanted == key]
    has_calls = any(wanted in VERDICTS for wanted, _ in claims)
    if not (claims or (steps and steps.items)):
        raise Malformed("this table expects nothing", table.line, f"add one of {', '.join(_CLAIMS)}")
    if has_calls and tool is None:
        raise Malformed("the inputs are for no tool", table.line, 'add its name, such as tool = "Bash"')
    if (tool or rule) and not has_calls:
        raise Malformed("`tool` and `rule` have no inputs to go with", table.line, "add allow, ask or deny")
    yield from (_step(step, title, scenario, file) for step in (steps.items if steps else ()))
    for wanted, node in claims:
        if not node.items:
            raise Malformed(f"`{wanted}` is empty, so it checks nothing", node.line, "fill it, or remove it")
        for item in node.items:
            subject = (_text(item, file),) if wanted in _STATES else (tool, _input(item), rule)
            yield Expectation(file.at(item.line), title, scenario, wanted, *subject)


def _step(step: Node, title: str | None, scenario: Scenario, file: ConfigFile) -> Expectation:
    given = dict(step.entries) if step.is_table else {}
    verdicts = [verdict for verdict in VERDICTS if verdict in given]
    if len(verdicts) != 1 or "tool" not in given or given.keys() - {"tool", "result", *verdicts}:
        remedy = f"write each as {_STEP}, with one of allow, ask and deny"
        raise Malformed("a step of `calls` needs a tool, and its input under the verdict", step.line, remedy)
    tool, input = _text(given["tool"], file), _input(given[verdicts[0]])
    result = given["result"].plain() if "result" in given else ""
    return Expectation(file.at(step.line), title, scenario, verdicts[0], tool, input, result=result)


def _settings(table: Node, file: ConfigFile) -> dict[str, Any]:
    for key, node in table.entries:
        if key not in _KEYS:
            near = did_you_mean(key, _KEYS)
            remedy = f"did you mean `{near}`?" if near else f"the keys are {', '.join(_KEYS)}"
            raise Malformed(f"unknown key `{key}`", node.line, _GUESSES.get(key, remedy))
    return {key: _SETTINGS[key](node, file) for key, node in table.entries if key in _SETTINGS}


def _input(node: Node) -> Json | str:
    if not (node.is_table or isinstance(node.value, str)):
        raise node.mismatch("an input", "write text for the tool's main field, or a table of fields")
    given: Json | str = node.plain()
    return given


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
    """The state or verdict that was found, or None if the expectation could not be checked."""
    why: str


async def run_expectations(servers: Servers, expectations: Sequence[Expectation], default: Scenario) -> list[Result]:
    """Start the servers that are needed, and check each expectation. `default` fills in what a scenario leaves out."""
    setup = await servers.listed()
    named = {each.scenario.agent or default.agent for each in expectations}
    # To tell a typo from a tool of another agent's inline server, every agent's servers must be listed.
    shared = {tool.name for tool in setup.catalogue.tools}
    needs_all = any(each.tool not in shared for each in expectations if each.wanted in ("does_not_see", "deny"))
    setup = await servers.listed(agent for name, agent in setup.definitions.items() if needs_all or name in named)

    conversations: dict[Scenario, _Conversation] = {}
    results = []
    for each in expectations:
        try:
            if each.scenario not in conversations:
                conversations[each.scenario] = _Conversation(setup, each.scenario, default)
            results.append(conversations[each.scenario].check(each))
        except CapgraphError as error:
            results.append(_cannot_tell(each, str(error)))
    return results


def _environment(usual: Environment, scenario: Scenario) -> Environment:
    flags = dict.fromkeys(usual.flags, True) | dict(scenario.flags)
    return replace(
        usual,
        platform=scenario.platform or usual.platform,
        flags=frozenset(name for name, on in flags.items() if on),
        interactive=usual.interactive if scenario.headless is None else not scenario.headless,
        simple=usual.simple if scenario.simple is None else scenario.simple,
    )


class _Conversation:
    """One scenario's agent, with the facts that its steps establish. The store is never read, so no real use counts."""

    def __init__(self, setup: Setup, given: Scenario, default: Scenario) -> None:
        setup = replace(setup, environment=_environment(setup.environment, given))
        name, groups = given.principal or default.principal, given.groups or default.groups
        labels = dict.fromkeys((*default.labels, *given.labels), "the test's `labels`")
        context = setup.agent(
            given.agent or default.agent,
            given.role or default.role,
            given.mode or default.mode,
            principal=Principal(name or "", groups) if name or groups else None,
        )
        self._view = setup.view(replace(context, facts=Facts(labels=labels, vouched=frozenset(values_in(given.user)))))
        self._inline_tools = [tool for served in setup.inline.values() for tool in served.catalogue.tools]

    def check(self, expectation: Expectation) -> Result:
        """Raises `CapgraphError` if the expectation cannot be checked."""
        graph = self._view.graph
        node = graph.explain(graph.wire_name(expectation.tool))
        if node.tool is None and not any(tool.name == expectation.tool for tool in self._inline_tools):
            # A misspelt name must not pass for a hidden tool.
            result = self._check_glob(expectation) if expectation.input is None else None
            return result or _cannot_tell(expectation, _why(node))
        if expectation.input is None:
            return Result(expectation, node.state in _SATISFYING[expectation.wanted], node.state, _why(node))
        return self._check_call(node.name, expectation.input, expectation)

    def _check_call(self, name: str, given: Json | str, expectation: Expectation) -> Result:
        if problem := _stray_field(self._view.resolve(name), given):
            return _cannot_tell(expectation, f"{expectation.tool} {problem}")
        decision = prepare.check(self._view, name, given)
        why = str(decision).partition(": ")[2]
        if decision.fault:  # invalid input is denied too, and must not satisfy `deny`
            return _cannot_tell(expectation, why)
        if expectation.result is not None and decision.verdict != "deny":
            self._count_as_run(name, given, expectation.result)
        cited = [reason.rule.text for reason in decision.deciding if reason.rule]
        by_rule = expectation.rule in (None, *cited, *(text.partition(" when ")[0] for text in cited))
        return Result(expectation, decision.verdict == expectation.wanted and by_rule, decision.verdict, why)

    def _count_as_run(self, name: str, given: Json | str, result: Json | str) -> None:
        view, context, facts = self._view, self._view.context, self._view.context.facts
        _, call = prepare.prepare(prepare.as_call(view, name, given), view, hypothetical=True)
        used = {
            use.key: float(Decimal(str(facts.quota_use.get(use.key, 0))) + use.amount) for use in uses_of(call, context)
        }
        facts = Facts(
            labels={**dict.fromkeys(labels_brought(call, context.policy), name), **facts.labels},
            quota_use={**facts.quota_use, **used},
            vouched=facts.vouched | values_vouched(call, ToolResult(structured=result), context.policy),
        )
        self._view = replace(view, context=replace(context, facts=facts))

    def _check_glob(self, expectation: Expectation) -> Result | None:
        """A server's name or a glob stands for each tool that it matches. None if it matches no tool."""
        graph, rule = self._view.graph, Rule(expectation.tool, expectation.tool)
        names = ToolNames([rule])
        nodes = [node for node in graph.nodes if node.tool and names.match(node.tool)]
        nodes = nodes or [graph.explain(tool.name) for tool in self._inline_tools if names.match(tool)]
        if not nodes:
            return None
        if server := _silent_server(rule, graph):
            return _cannot_tell(expectation, f"server {server.name} {server.condition}, and may offer more")
        failing = next((node for node in nodes if node.state not in _SATISFYING[expectation.wanted]), None)
        node = failing or nodes[0]
        return Result(expectation, failing is None, node.state, f"{node.name}: {_why(node)}")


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
    """Report a field that the tool lacks. Most schemas accept unknown fields, so a typo would test the wrong call."""
    known = tool.schema.get("properties") if tool else None
    if not known or isinstance(given, str):
        return None
    for field in given:
        if field not in known:
            return f"has no field {field}; {suggestion(field, known, 'its fields')}"
    return None
