"""Agents that look read-only, and can write."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from capgraph.config.load import Config
from capgraph.core.actions import Action, Runs, Writes
from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.rules import Verdict
from capgraph.core.text import some
from capgraph.core.tools import EDIT_TOOLS, SHELL_TOOLS, ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.policy.rules.names import ToolNames, tool_named
from capgraph.policy.rules.parse import kind_of
from capgraph.review.lint.samples import FILLER, actions_of, samples
from capgraph.review.reach import Reach, judge
from capgraph.shell.values import word_set

_READERS = ("Read", "Grep", "Glob")
_CLAIM = re.compile(r"(?i)read[- ]?only|(never|not|n't|without) (modif|edit|writ|chang|touch)\w* (any|files|code|it)")
_READING = word_set("get list read search find show view describe fetch lookup status log diff count resolve stat info")
_WRITING = word_set("create update delete remove write edit set add put drop insert replace move run exec send purge")


class _Route(Struct, frozen=True):
    through: str
    verdict: Verdict
    listed: bool
    """The agent's `tools` names this tool, so its author knows of it."""


def hidden_writers(reach: Reach) -> Iterator[Diagnostic]:
    """Agents that look read-only and can write. Only a note if the writing tool is listed by name and asks first."""
    for name, agent in reach.config.agents.items():
        if not _looks_read_only(agent) or reach.unavailable(agent):
            continue
        context = reach.agent(name)
        routes = list(_routes(context, reach.tools(context).values(), reach.config))
        if delegation := _delegation(reach, name):
            routes.append(delegation)
        if routes:
            expected = not _claims(agent) and all(route.listed and route.verdict == "ask" for route in routes)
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
    return _claims(agent) or any(_lists_give(agent, name) for name in _READERS)


def _claims(agent: AgentDefinition) -> bool:
    withholds = any(rule.tool in EDIT_TOOLS and rule.argument is None for rule in agent.disallowed)
    return withholds or _CLAIM.search(f"{agent.name} {agent.description}") is not None


def _routes(context: AgentContext, tools: Iterable[ToolInfo], config: Config) -> Iterator[_Route]:
    listed = {rule.tool for rule in context.definition.tools or ()}
    for tool in tools:
        name = tool.name
        if name in EDIT_TOOLS:
            verdict = judge(context, tool, Writes(posixpath.join(context.workspace.root, FILLER))).verdict
        elif name in SHELL_TOOLS:
            verdict = _shell_verdict(context, tool, config)
        else:
            verdict = judge(context, tool).verdict if _may_write(tool) else "deny"
        if verdict != "deny":
            yield _Route(name, verdict, name in listed)


def _shell_verdict(context: AgentContext, tool: ToolInfo, config: Config) -> Verdict:
    """The most lenient verdict on a command that may write: any at all, or one that its `tools` confine it to."""
    own = (rule for rule in context.definition.tools or () if rule.tool == tool.name and kind_of(rule) == "command")
    confined = (actions for rule in own for actions in samples(rule, config) if _is_writing(actions))
    writing = (actions_of(tool.name, f"touch {FILLER}", config), *confined)
    verdicts = {judge(context, tool, *actions).verdict for actions in writing}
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
    for context, when in ((reach.agent(name), ""), (reach.agent(name, "main"), " as the main thread")):
        for delegation in reach.delegations(context):
            gains = sorted(delegation.gains, key=lambda tool: tool.name not in EDIT_TOOLS)
            if route := next(_routes(delegation.context, gains, reach.config), None):
                way = f"delegation{when} ({' > '.join(delegation.path)} has {route.through})"
                return _Route(way, "ask", listed=False)
    return None
