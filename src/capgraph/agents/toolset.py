"""The tools that every session starts with, and what ties those that act on agents to their caller."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from capgraph.agents.team import Membership
from capgraph.config.load import Config
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool
from capgraph.tools.builtins import CallTool, ToolSearch, builtin_tools
from capgraph.tools.coordination import (
    AgentTool,
    Member,
    SendMessage,
    Spawn,
    TaskCreate,
    TaskList,
    TaskOutput,
    TaskStop,
    TaskUpdate,
)

if TYPE_CHECKING:
    from capgraph.agents.actor import Actor
    from capgraph.executor.context import CallContext


def standard_tools(config: Config, builtins: bool) -> Iterator[Tool]:
    yield from (ToolSearch(config.search), CallTool())
    if builtins:
        yield from builtin_tools(config.programs)
        yield AgentTool(_spawn)
        yield from (kind(lambda context: _actor_of(context).tasks) for kind in (TaskOutput, TaskStop))
        yield from (kind(_member_of) for kind in (SendMessage, TaskCreate, TaskList, TaskUpdate))


def _actor_of(context: Context) -> Actor:
    """The tools that act on other agents reach their own through ports, so that no tool imports the loop."""
    return cast("Actor", cast("CallContext", context).caller)


async def _spawn(request: Spawn, context: Context) -> ToolResult:
    from capgraph.agents.delegation import spawn  # the agent loop, which `check` and `hook` never need

    return await spawn(_actor_of(context), request, context.call_id, context.graph)


def _member_of(context: Context) -> Member:
    actor = _actor_of(context)
    *_, lead = actor.lineage()
    return Membership(actor.tree.team, (lead.id, lead.inbox.post), actor.id, lead.record)
