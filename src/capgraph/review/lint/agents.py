"""Agents that can do more, or less, than their definitions suggest.

`hidden_writers` finds agents that look read-only and can write, `uncallable` entries in `tools` that give nothing, and
`unguarded_exits` agents that untrusted text could make send private data out.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.core.actions import Action, Connects, Reads, Runs, Writes
from capgraph.core.agents import AgentDefinition
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.facts import Facts
from capgraph.core.graph import Step, ToolNode
from capgraph.core.rules import Verdict
from capgraph.core.tables import UNTRUSTED
from capgraph.core.text import some
from capgraph.core.tools import EDIT_TOOLS, SHELL_TOOLS, ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.flow import labels_brought
from capgraph.policy.policy import Policy
from capgraph.policy.rules.names import ToolNames, tool_named
from capgraph.policy.rules.parse import kind_of
from capgraph.policy.traits import traits_of
from capgraph.review.lint.rules import FILLER, actions_of, samples
from capgraph.review.reach import Reach, verdict_on
from capgraph.shell.words import word_set

_READERS = ("Read", "Grep", "Glob")
_CLAIM = re.compile(r"(?i)read[- ]?only|(never|not|n't|without) (modif|edit|writ|chang|touch)\w* (any|files|code|it)")
_READING = word_set("get list read search find show view describe fetch lookup status log diff count resolve stat info")
_WRITING = word_set("create update delete remove write edit set add put drop insert replace move run exec send purge")

_ELSEWHERE = "elsewhere.example"
_ADDRESS_FIELDS = ("to", "cc", "bcc", "recipient", "recipients", "url", "webhook_url")


class _Route(Struct, frozen=True):
    """A way in which an agent can write."""

    through: str
    verdict: Verdict
    listed: bool
    """The agent's `tools` names this tool, so its author knows of it."""


def hidden_writers(reach: Reach) -> Iterator[Diagnostic]:
    """Agents that look read-only and can write. Only a note if the writing tool is listed by name and asks first."""
    for name, agent in reach.config.agents.items():
        if not _looks_read_only(agent) or reach.setup.unavailable(agent):
            continue
        context = reach.setup.agent(name)
        routes = list(_routes(context, reach.tools(context).values(), reach.config))
        if delegation := _delegation(reach, name):
            routes.append(delegation)
        if routes:
            expected = not _claims_read_only(agent) and all(route.listed and route.verdict == "ask" for route in routes)
            ways = some([route.through + " (unasked)" * (route.verdict == "allow") for route in _ranked(routes)])
            yield Diagnostic(
                "note" if expected else "warning",
                f"agent {name} looks read-only, but can write through {ways}",
                agent.tools_source or agent.source,
                "set `readOnly: true`, which binds its commands, servers and subagents, or narrow its `tools`",
            )


def _ranked(routes: list[_Route]) -> list[_Route]:
    """Built-in routes first, so that a server's many tools do not crowd them out of the message."""
    return sorted(routes, key=lambda route: (route.through.startswith("mcp__"), route.verdict != "allow"))


def _lists_give(agent: AgentDefinition, name: str) -> bool:
    tool = tool_named(name)
    withheld = ToolNames(rule for rule in agent.disallowed if rule.argument is None).match(tool)
    return not withheld and (agent.tools is None or ToolNames(agent.tools).match(tool) is not None)


def _looks_read_only(agent: AgentDefinition) -> bool:
    means_to_edit = any(rule.tool in ("MultiEdit", "NotebookEdit") for rule in agent.tools or ())
    if agent.read_only or means_to_edit or _lists_give(agent, "Edit") or _lists_give(agent, "Write"):
        return False
    return _claims_read_only(agent) or any(_lists_give(agent, name) for name in _READERS)


def _claims_read_only(agent: AgentDefinition) -> bool:
    withholds = any(rule.tool in EDIT_TOOLS and rule.argument is None for rule in agent.disallowed)
    return withholds or _CLAIM.search(f"{agent.name} {agent.description}") is not None


def _routes(context: AgentContext, tools: Iterable[ToolInfo], config: Config) -> Iterator[_Route]:
    listed = {rule.tool for rule in context.definition.tools or ()}
    for tool in tools:
        name = tool.name
        if name in EDIT_TOOLS:
            verdict = verdict_on(context, tool, Writes(posixpath.join(context.workspace.root, FILLER)))
        elif name in SHELL_TOOLS:
            verdict = _shell_verdict(context, tool, config)
        else:
            verdict = verdict_on(context, tool) if _may_write(tool) else "deny"
        if verdict != "deny":
            yield _Route(name, verdict, name in listed)


def _shell_verdict(context: AgentContext, tool: ToolInfo, config: Config) -> Verdict:
    """The most lenient verdict on a writing command: `touch`, or a sample of an entry in the agent's `tools`."""
    own = (rule for rule in context.definition.tools or () if rule.tool == tool.name and kind_of(rule) == "command")
    confined = (actions for rule in own for actions in samples(rule, config) if _is_writing(actions))
    writing = (actions_of(tool.name, f"touch {FILLER}", config), *confined)
    verdicts = {verdict_on(context, tool, *actions) for actions in writing}
    if "allow" in verdicts or ("ask" in verdicts and config.sandbox.enabled and config.sandbox.auto_allow):
        return "allow"
    return "ask" if "ask" in verdicts else "deny"


def _is_writing(actions: Sequence[Action]) -> bool:
    return any(
        isinstance(action, Writes) or (isinstance(action, Runs) and action.nature != "reads" and not action.wrapper)
        for action in actions
    )


def _may_write(tool: ToolInfo) -> bool:
    """A guess from hints and names. It only reduces noise in lint: no verdict rests on it."""
    if tool.access != "unknown":
        return False
    hint = tool.hint("readOnlyHint")
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", tool.raw_name or tool.name)}
    return hint is False or not words.isdisjoint(_WRITING) or (hint is not True and words.isdisjoint(_READING))


def _delegation(reach: Reach, name: str) -> _Route | None:
    """A way to write through another agent. The main role is tried too, since subagents lack the Agent tool."""
    for context, when in ((reach.setup.agent(name), ""), (reach.setup.agent(name, "main"), " as the main thread")):
        for delegation in reach.delegations(context):
            gains = sorted(delegation.gains, key=lambda tool: tool.name not in EDIT_TOOLS)
            if route := next(_routes(delegation.context, gains, reach.config), None):
                way = f"delegation{when} ({' > '.join(delegation.path)} has {route.through})"
                return _Route(way, "ask", listed=False)
    return None


def uncallable(reach: Reach, undecided: Collection[str]) -> Iterator[Diagnostic]:
    """Entries that an agent can never call. Servers in `undecided` are skipped: trust may change their verdicts."""
    for name, agent in reach.config.agents.items():
        context = reach.setup.agent(name, mode="default")  # a session that only starts in plan mode is no obstacle
        faults: dict[tuple[bool, Step], list[str]] = {}
        for entry, nodes in _tools_by_entry(context, reach).items():
            obstacles = [_obstacle(context, node) for node in nodes]
            if obstacles[0] and all(obstacles) and not (nodes[0].tool and nodes[0].tool.server in undecided):
                faults.setdefault((nodes[0].state != "removed", obstacles[0]), []).append(entry)
        for (is_shown, step), entries in faults.items():
            yield Diagnostic(
                "warning" if is_shown else "note",
                f"agent {name} lists {some(entries)}, which it can never call: {step if step.rule else step.reason}",
                agent.tools_source or agent.source,
                f"{step.remedy}; or drop {'these entries' if len(entries) > 1 else 'the entry'}",
            )


def _tools_by_entry(context: AgentContext, reach: Reach) -> dict[str, list[ToolNode]]:
    """The tools that each entry stands for."""
    given: dict[str, list[ToolNode]] = {}
    names = ToolNames(context.definition.tools or ())
    for node in reach.graph(context).nodes:
        if node.tool and node.tool.origin == "agent-mcp":
            given.setdefault(f"server {node.tool.server}", []).append(node)
        elif node.tool and (node.trail[-1].stage != "agent" or node.trail[-1].rule):  # else no entry names it
            for rule in names.matching(node.tool):
                given.setdefault(rule.text, []).append(node)
    return given


def _obstacle(context: AgentContext, node: ToolNode) -> Step | None:
    """Why the tool can never be called. A platform, flag or role does not count, since another run may differ."""
    last = node.trail[-1]
    is_final = last.stage in ("deny", "agent", "agent-mcp") or (last.stage == "role" and context.definition.background)
    return last if node.state == "removed" and is_final else node.refused


def unguarded_exits(reach: Reach) -> Iterator[Diagnostic]:
    """An agent that can read untrusted text, read private data, and then send to any destination unasked."""
    for name in (None, *reach.config.agents):
        context = reach.setup.agent(name)
        tools = list(reach.tools(context).values())
        brought = {tool.name: _labels_from(tool, context.policy) for tool in tools}
        sources = [name for name, labels in brought.items() if UNTRUSTED in labels]
        private = [
            tool.name for tool in tools if set(brought[tool.name]) - {UNTRUSTED} or _reads_project(context, tool)
        ]
        labels = {label: name for name, each in brought.items() for label in each}
        exits = [
            tool.name for tool in tools if sources and private and _sends_anywhere(context, tool, labels, reach.config)
        ]
        if exits:
            yield Diagnostic(
                "warning",
                f"{f'agent {name}' if name else 'the main thread'} can read untrusted text ({some(sources, 2)}), read "
                f"private data ({some(private, 2)}) and send it anywhere unasked ({some(exits, 2)})",
                context.definition.source,
                "set enabled = true under [flow], or allow only the destinations that you need",
            )


def _labels_from(tool: ToolInfo, policy: Policy) -> tuple[str, ...]:
    """With `[flow]` off, a server's tool that nobody has described brings untrusted text all the same."""
    actions = [Connects(_ELSEWHERE)] if tool.name == "WebFetch" else []
    is_undescribed = tool.server is not None and traits_of(tool, policy).returns is None
    return (UNTRUSTED,) if is_undescribed else labels_brought(PreparedCall(tool, {}, actions), policy)


def _reads_project(context: AgentContext, tool: ToolInfo) -> bool:
    if tool.name in ("Read", "Grep", "Bash"):
        return decide(PreparedCall(tool, {}, [Reads(context.workspace.root)]), context).verdict == "allow"
    return traits_of(tool, context.policy).returns == () and not traits_of(tool, context.policy).sends_to


def _sends_anywhere(context: AgentContext, tool: ToolInfo, labels: dict[str, str], config: Config) -> bool:
    traits = traits_of(tool, context.policy)
    guessed = [] if traits.trusted or not tool.server else tool.spec.input_schema.get("properties") or []
    fields = traits.sends_to or [field for field in _ADDRESS_FIELDS if field in guessed]
    if fields:
        call = PreparedCall(tool, dict.fromkeys(fields, f"someone@{_ELSEWHERE}"))
    elif tool.name == "WebFetch":
        call = PreparedCall(tool, {"url": f"https://{_ELSEWHERE}"}, [Connects(_ELSEWHERE, 443)])
    elif tool.name == "Bash":
        curl = Runs(("curl", _ELSEWHERE), uses_network=True, hosts=(_ELSEWHERE,))
        through_proxy = [Connects(_ELSEWHERE, 443)] if config.sandbox.enabled else []
        call = PreparedCall(tool, {"command": f"curl {_ELSEWHERE}"}, [curl, *through_proxy])
    else:
        return False
    return decide(call, replace(context, facts=Facts(labels=labels))).verdict == "allow"
