"""Which resources, templates and prompts a gateway would list for an agent, each with its reason."""

from collections.abc import Iterator

from msgspec import Struct

from capgraph.core.graph import Step, ToolGraph, ToolNode
from capgraph.core.rules import Verdict
from capgraph.core.tools import ITEM_TOOLS, ItemKind, ServerItem, ServerStatus
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.rules.resources import fetching


class ItemNode(Struct, frozen=True):
    kind: ItemKind
    server: str
    name: str
    verdict: Verdict
    node: ToolNode
    """The item under the name that a rule would give it: `loaded` if the gateway lists it, and else `removed`."""


def item_nodes(graph: ToolGraph, context: AgentContext) -> Iterator[ItemNode]:
    return (_judged(server, item, context) for server in graph.servers for item in server.items)


def explain_item(written: str, graph: ToolGraph, context: AgentContext) -> ItemNode | None:
    """For `Resource(SERVER:URI)` or `Prompt(SERVER:NAME)`. A resource may be unlisted, and come from a template."""
    tool, _, argument = written.removesuffix(")").partition("(")
    name, _, wanted = argument.partition(":")
    server = next((each for each in graph.servers if each.name == name), None)
    if tool not in ITEM_TOOLS or server is None:
        return None
    for item in server.items:
        if item.name == wanted and (item.kind == "prompt") == (tool == "Prompt"):
            return _judged(server, item, context)
    is_possible = tool == "Resource" and "resources" in server.offers
    return _judged(server, ServerItem("resource", wanted, {}), context) if is_possible else None


def _judged(server: ServerStatus, item: ServerItem, context: AgentContext) -> ItemNode:
    call = fetching(item.kind, server.name, item.name, context.workspace)
    name = str(call.actions[0])
    if item.set_aside:
        step = Step("pool", item.set_aside, server.source, remedy="review the change, then run `capgraph snapshot`")
        return ItemNode(item.kind, server.name, item.name, "deny", ToolNode(name, "removed", (step,)))
    decision = decide(call, context)
    reason = decision.deciding[0]
    rule, is_denied = reason.rule, decision.verdict == "deny"
    remedy = None if decision.verdict == "allow" else "change that rule" if rule else f"allow {name}, or a glob for it"
    why = f"{reason.why}, so it asks" if decision.verdict == "ask" and not rule else reason.why
    offered = f"server {server.name} {'lists' if item.definition else 'may have'} this {item.kind}"
    source, text = (rule.source, rule.text) if rule else (None, None)
    trail = Step("pool", offered, server.source), Step("deny", why, source, text, remedy)
    node = ToolNode(name, "removed" if is_denied else "loaded", trail)
    return ItemNode(item.kind, server.name, item.name, decision.verdict, node)
