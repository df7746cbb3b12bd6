"""From a call as it was written to the value that is judged and run. Nothing here needs a live agent."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from capgraph.core.agents import Launch
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import CapgraphError, did_you_mean
from capgraph.core.facts import Facts
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall
from capgraph.core.ports import SandboxInfo, Tool, ToolError
from capgraph.core.rules import Decision, Reason, Rule
from capgraph.core.tools import DISPATCH_TOOL, SEARCH_TOOL, Json
from capgraph.core.workspace import Workspace
from capgraph.executor.hook_matching import held_guards, hooks_of
from capgraph.executor.validation import validate
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide, undecided
from capgraph.policy.rules.resources import FETCHES

if TYPE_CHECKING:
    from capgraph.executor.history import History


class AgentView(Struct, frozen=True):
    """One agent at one moment: its context, the graph that its calls resolve against, and the tools in that graph."""

    context: AgentContext
    graph: ToolGraph
    resolve: Callable[[str], Tool | None]
    open_sandbox: Callable[[], SandboxInfo | None] = lambda: None
    """A function, because choosing a backend is slow and only commands need one."""
    history: "History | None" = None

    def context_for(self, call: PreparedCall) -> AgentContext:
        """The context, with the conversation's labels and quota use read afresh from the store."""
        return self.history.recall(call, self.context) if self.history else self.context

    @property
    def workspace(self) -> Workspace:
        return self.context.workspace

    @property
    def facts(self) -> Facts:
        return self.context.facts

    @property
    def cwd(self) -> str:
        return self.context.cwd

    @property
    def launch(self) -> Launch:
        return self.context.launch

    @property
    def sandbox(self) -> SandboxInfo | None:
        return self.open_sandbox()


class Unavailable(ToolError):
    """The agent has no callable tool of this name.

    The message is for the model, so it is the same for a removed tool and an unknown name. `decision` is for the user.
    """

    def __init__(self, message: str, name: str, graph: ToolGraph) -> None:
        super().__init__(message)
        node = graph.explain(name)
        step, why, rule = node.trail[-1], message, None
        if node.state == "removed":
            why = f"{step.reason}; {step.remedy}" if step.remedy else step.reason
            if step.rule or (step.source and node.tool):  # cite a setting, but not a server's failure
                rule = Rule(step.rule or step.reason, name, source=step.source)
        self.decision = Decision("deny", (Reason(name, "deny", why, rule),))
        self.hidden = node.tool if node.state == "removed" else None
        """Set if the tool exists but is removed from this agent's graph."""


def prepare(
    call: ToolCall, view: AgentView, *, hypothetical: bool = False, may_block: bool = True
) -> tuple[Tool, PreparedCall]:
    """Find the call's tool, and prepare its input. Raises `ToolError`, or without `may_block` perhaps `WouldBlock`.

    A `hypothetical` call will not run, so its tool may still be deferred, and fields that do not bear on the verdict
    may be missing.
    """
    call = unwrap(call, view.graph)
    tool = _resolve(call.name, view, hypothetical=hypothetical)
    if call.malformed is not None or not isinstance(call.arguments, dict):
        sent = str(call.arguments if call.malformed is None else call.malformed)[:200]
        raise ToolError(f"The input for {call.name} must be one complete JSON object, not: {sent}")
    return tool, prepare_input(tool, call.arguments, view, partial=hypothetical, may_block=may_block)


def prepare_input(
    tool: Tool, arguments: Json, view: AgentView, *, partial: bool = False, may_block: bool = True
) -> PreparedCall:
    """Normalise the input, validate it, and ask the tool for its actions."""
    arguments = tool.normalise(arguments, view)
    validate(tool, arguments, partial=partial, may_block=may_block)
    try:
        call = PreparedCall(tool.info, arguments, tuple(tool.actions(arguments, view)))
    except (LookupError, TypeError, AttributeError):
        validate(tool, arguments)  # names the missing field, if that is the cause
        raise
    return replace(call, objections=tuple(held_guards(call, view.context))) if hooks_of(view.context) else call


def check(view: AgentView, name: str, given: Json | str) -> Decision:
    """The verdict that this call would get. Nothing runs, not even a hook."""
    call = as_call(view, name, given)
    try:
        _, prepared = prepare(call, view, hypothetical=True)
        return decide(prepared, view.context_for(prepared))
    except Unavailable as error:
        return error.decision
    except CapgraphError as error:
        return Decision("deny", (Reason(unwrap(call, view.graph).name, "deny", str(error)),), fault=True)
    except Exception as error:
        return undecided(name, error)


def as_call(view: AgentView, name: str, given: Json | str, call_id: str = "") -> ToolCall:
    """Make a call from a person's input, where plain text stands for the tool's main field or only required field."""
    if not isinstance(name, str):
        raise CapgraphError(f"Give the tool's name as text, and not {name!r}.")
    if isinstance(given, dict):
        return ToolCall(call_id, name, given)
    if not isinstance(given, str):
        raise CapgraphError("The input must be a JSON object, or text for the tool's main field.")
    if name in FETCHES and name not in view.graph.by_name:
        return ToolCall(call_id, name, FETCHES[name].written(given))
    tool = view.resolve(name) if view.graph.state(name) != "removed" else None
    if tool is None or not (given or (tool.schema.get("required") and tool.info.main_field)):
        return ToolCall(call_id, name)
    fields = tool.schema.get("required") or list(tool.schema.get("properties", ()))
    field = tool.info.main_field or (fields[0] if len(fields) == 1 else None)
    if field is None:
        example = ", ".join(f'"{each}": ...' for each in fields)
        raise CapgraphError(f"{tool.info.readable_name} has no main field, so give it a JSON object: {{{example}}}")
    return ToolCall(call_id, name, {field: given})


def unwrap(call: ToolCall, graph: ToolGraph) -> ToolCall:
    """The call inside a `CallTool`, however many are nested. Any other call is returned as it is."""
    while call.name == DISPATCH_TOOL and isinstance(call.arguments, dict) and graph.state(DISPATCH_TOOL) == "loaded":
        name, given = call.arguments.get("name"), call.arguments.get("arguments")
        if not isinstance(name, str):
            break
        arguments = {} if given is None else given
        if isinstance(given, str):  # models often encode the arguments a second time
            with suppress(DecodeError, RecursionError, UnicodeError):
                arguments = json.decode(given)
        if not isinstance(arguments, dict):
            return ToolCall(call.id, name, malformed=str(given))
        call = ToolCall(call.id, name, arguments)
    return call


def _resolve(name: str, view: AgentView, *, hypothetical: bool) -> Tool:
    """A name resolves through the graph that the model was sent (R01)."""
    graph = view.graph
    node = graph.by_name.get(name)
    if node is None and hypothetical and name in FETCHES:
        return FETCHES[name]
    if node is None or node.tool is None or node.state == "removed":
        why = _absence(name, graph)
    elif node.state == "deferred" and view.launch.role == "fork":  # R22
        why = f"{name} is not loaded, and a fork cannot load tools. Say in your report that you needed it."
    elif node.state == "deferred" and not hypothetical:
        why = f'{name} is not loaded yet. Call {SEARCH_TOOL} with the query "select:{name}", then try again.'
    elif (
        (tool := view.resolve(name))
        and tool.info.server == node.tool.server
        and tool.info.raw_name == node.tool.raw_name
    ):
        return tool
    else:
        cause = f": its server, {node.tool.server}, is gone or has withdrawn it" if node.tool.server else ""
        why = f"{name} is no longer available{cause}."
    raise Unavailable(why, name, graph)


def _absence(name: str, graph: ToolGraph) -> str:
    server = graph.server_of(name)
    if server and server.hidden:
        server = None
    if server and server.state == "pending":
        return f"{name} is not available yet: its server, {server.name}, is still connecting."
    if server and server.state in ("failed", "needs-auth"):
        return f"{name} is not available: its server, {server.name}, is gone ({server.state})."
    near = did_you_mean(name[:200], (tool.name for tool in (*graph.resident, *graph.found)))
    return f"There is no tool named {name[:200]}." + (f" Did you mean {near}?" if near else "")
