"""Tools for the OpenAI Agents SDK."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import DecodeError, json

from capgraph.agents.agent import Agent
from capgraph.core.diagnostics import MissingExtra
from capgraph.core.messages import Content, Image, ToolCall
from capgraph.core.tools import Json, ToolSpec
from capgraph.integrations._bridge import Bridge
from capgraph.wire import sdk_messages

try:
    import agents
    from agents import FunctionTool, RunContextWrapper, TContext, Tool, ToolOutputImage, ToolOutputText
    from agents.tool_context import ToolContext
except ImportError as error:
    raise MissingExtra("openai-agents", "The OpenAI Agents SDK integration") from error

__all__ = ["CapgraphAgent"]

_Output = ToolOutputText | ToolOutputImage

_NO_CALL = "capgraph: no call has this id"


@dataclass
class CapgraphAgent(agents.Agent[TContext]):
    """An SDK agent that has the tools of a capgraph agent after its own. A call that must ask interrupts the run.

    It is an agent and not a list of tools, because a list cannot grow while the run goes on.
    """

    capgraph: Agent = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self._bridge = Bridge.of(self.capgraph, "openai-agents")
        self._began_run = False

    async def get_all_tools(self, run_context: RunContextWrapper[TContext]) -> list[Tool]:
        own = await super().get_all_tools(run_context)
        items = sdk_messages.plain(run_context.turn_input)
        found = (name for _, name in sdk_messages.mentions(items))
        is_under_way = run_context.usage.requests > 0  # the SDK shows us a run's input, and not what has followed it
        self._bridge.observe(
            found, sdk_messages.user_texts(items), sdk_messages.answered_calls(items), has_unseen_part=is_under_way
        )
        self._began_run |= not is_under_way
        asked = await self._bridge.waiting_calls(elsewhere=not self._began_run)
        await self._bridge.reject(call for call in asked if self._is_rejected(call, run_context))
        specs = self._bridge.tools(beside=[tool.name for tool in own])
        return [*own, *(_tool(self._bridge, spec) for spec in specs)]

    def _is_rejected(self, call: ToolCall, context: RunContextWrapper[TContext]) -> bool:
        """`always_reject` answers for any id, and so also for the calls of the principal's other runs."""
        may_be_ours = self._began_run or context.is_tool_approved(call.name, _NO_CALL) is None
        return may_be_ours and context.is_tool_approved(call.name, call.id) is False


def _tool(bridge: Bridge, spec: ToolSpec) -> FunctionTool:
    async def needs_approval(_: RunContextWrapper[Any], arguments: Json, call_id: str) -> bool:
        return await bridge.reason_to_ask(ToolCall(call_id, spec.name, arguments)) is not None

    return FunctionTool(
        name=spec.name,
        description=spec.description,
        params_json_schema=spec.input_schema,
        strict_json_schema=False,
        needs_approval=needs_approval,
        on_invoke_tool=partial(_invoke, bridge, spec.name),
    )


async def _invoke(bridge: Bridge, name: str, context: ToolContext[Any], arguments: str) -> str | list[_Output]:
    try:
        call = ToolCall(context.tool_call_id, name, json.decode(arguments or "{}", type=Json))
    except (DecodeError, RecursionError, UnicodeError):
        call = ToolCall(context.tool_call_id, name, malformed=arguments)
    result = await bridge.run(call, approved=await _approved(bridge, call, context), framework=context)
    if result.is_error:  # OpenAI's formats have no flag for it
        return f"Error: {result.text}"
    return [*map(_output, result.content)] if result.has_images else result.text


async def _approved(bridge: Bridge, call: ToolCall, context: ToolContext[Any]) -> bool:
    """`always_approve` is a yes to every later call of that name, unseen. For Bash that would be any command."""
    blanket = context.is_tool_approved(call.name, _NO_CALL)
    return bool(context.is_tool_approved(call.name, call.id)) and (not blanket or await bridge.is_waiting(call))


def _output(part: Content) -> _Output:
    if isinstance(part, Image):
        return ToolOutputImage(image_url=f"data:{part.media_type};base64,{part.data}")
    return ToolOutputText(text=part.text)
