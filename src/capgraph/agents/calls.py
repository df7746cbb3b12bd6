"""Single calls that a host makes as an agent, outside any conversation."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from capgraph.agents.actor import Actor
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import ToolCall
from capgraph.core.rules import Decision, Reason, Rule
from capgraph.core.tools import DISPATCH_TOOL, Json

if TYPE_CHECKING:
    from capgraph.executor.executor import Outcome


def check(actor: Actor, name: str, given: Json | str) -> Decision:
    """The verdict that this call would get. It runs nothing, and judges a deferred tool as if it were loaded."""
    _require_call(name, given)
    node = actor.graph.explain(name)
    tool = actor.resolve(name)
    if node.state == "removed" or tool is None:
        step = node.trail[-1]
        is_configured = step.rule or (step.source and node.tool)  # unlike the failure of a server
        rule = Rule(step.rule or step.reason, name, source=step.source) if is_configured else None
        why = f"{step.reason}; {step.remedy}" if step.remedy else step.reason
        return Decision("deny", (Reason(name, "deny", why, rule),))
    arguments = _arguments(actor, name, given)
    inner, inner_arguments = arguments.get("name"), arguments.get("arguments", {})
    if name == DISPATCH_TOOL and isinstance(inner, str) and inner != name and isinstance(inner_arguments, dict):
        return check(actor, inner, inner_arguments)
    return actor.runtime.executor.check(actor, tool, arguments)


async def call(actor: Actor, name: str, given: Json | str) -> Outcome:
    """Run one call through the executor, loading its tool first if that is deferred."""
    _require_call(name, given)
    if actor.graph.state(name) == "deferred":
        actor.load([name])
    request = ToolCall(f"call_{os.urandom(6).hex()}", name, _arguments(actor, name, given))
    [outcome] = await actor.runtime.executor.run(actor, actor.graph, [request], elicitor=actor.elicitor)
    return outcome


def _require_call(name: object, given: object) -> None:
    if not isinstance(name, str):
        raise CapgraphError(f"Give the tool's name as text, and not {name!r}.")
    if not isinstance(given, dict | str):
        raise CapgraphError("The input must be a JSON object, or text for the tool's main field.")


def _arguments(actor: Actor, name: str, given: Json | str) -> Json:
    """Plain text stands for the tool's main field, or else for the only field that it needs."""
    if not isinstance(given, str):
        return given
    tool = actor.resolve(name)
    if tool is None or (not given and not tool.schema.get("required")):
        return {}
    fields = tool.schema.get("required") or list(tool.schema.get("properties", ()))
    field = tool.info.main_field or (fields[0] if len(fields) == 1 else None)
    if not given and tool.info.main_field is None:
        return {}
    if field is None:
        example = ", ".join(f'"{each}": ...' for each in fields)
        raise CapgraphError(f"{tool.info.readable_name} has no main field, so give it a JSON object: {{{example}}}")
    return {field: given}
