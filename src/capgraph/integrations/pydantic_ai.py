"""A Pydantic AI toolset."""

from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from capgraph.agents.agent import Agent
from capgraph.core.diagnostics import MissingExtra
from capgraph.core.messages import Content, Image, ToolCall
from capgraph.core.tools import SEARCH_TOOL, ToolSpec
from capgraph.integrations._bridge import Bridge
from capgraph.wire.sdk_messages import read_receipt

try:
    from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition, ToolFailed
    from pydantic_ai.messages import ModelMessage, ToolCallPart, ToolReturnPart, UserPromptPart
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
    from pydantic_core import SchemaValidator, core_schema
except ImportError as error:
    raise MissingExtra("pydantic-ai", "The Pydantic AI toolset") from error

__all__ = ["CapgraphToolset"]

_ANY_OBJECT = SchemaValidator(core_schema.dict_schema(core_schema.str_schema()))
"""The executor validates against the tool's own schema."""


class CapgraphToolset(AbstractToolset[Any]):
    """The tools of a capgraph agent. A call that must ask is deferred for approval, with the `reason` as metadata."""

    def __init__(self, agent: Agent, *, id: str | None = None) -> None:
        self._bridge = Bridge.of(agent, "pydantic-ai")
        self._id = id

    @property
    def id(self) -> str | None:
        return self._id

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        self._bridge.observe(_found_in(ctx.messages), _user_texts(ctx), _answered(ctx.messages))
        denied = {part.tool_call_id for part in _results(ctx.messages[-1:]) if part.outcome == "denied"}
        await self._bridge.reject(call for call in _answered(ctx.messages[-3:]) if call.id in denied)
        await self._bridge.withdraw(part.tool_call_id for part in _results(ctx.messages))
        return {spec.name: self._tool(spec, ctx) for spec in self._bridge.tools()}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        call = ToolCall(ctx.tool_call_id or name, name, tool_args)
        if not ctx.tool_call_approved and (reason := await self._bridge.reason_to_ask(call)):
            raise ApprovalRequired(metadata={"reason": reason})
        result = await self._bridge.run(call, approved=ctx.tool_call_approved, framework=ctx)
        if result.is_error:
            raise ToolFailed(result.text)
        return [*map(_part, result.content)] if result.has_images else result.text

    def _tool(self, spec: ToolSpec, ctx: RunContext[Any]) -> ToolsetTool[Any]:
        definition = ToolDefinition(
            name=spec.name, description=spec.description, parameters_json_schema=spec.input_schema, strict=False
        )
        return ToolsetTool(toolset=self, tool_def=definition, max_retries=ctx.max_retries, args_validator=_ANY_OBJECT)


def _results(messages: Iterable[ModelMessage]) -> Iterator[ToolReturnPart]:
    return (part for message in messages for part in message.parts if isinstance(part, ToolReturnPart))


def _user_texts(ctx: RunContext[Any]) -> Iterator[str]:
    """A tool's images also travel as a user's prompt, beside its result."""
    requests = (each.parts for each in ctx.messages if not any(isinstance(part, ToolReturnPart) for part in each.parts))
    prompts = [part.content for parts in requests for part in parts if isinstance(part, UserPromptPart)]
    for prompt in filter(None, (*prompts, ctx.prompt)):
        yield prompt if isinstance(prompt, str) else "\n".join(part for part in prompt if isinstance(part, str))


def _answered(messages: Sequence[ModelMessage]) -> Iterator[ToolCall]:
    ids = {part.tool_call_id for part in _results(messages)}
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, ToolCallPart) and part.tool_call_id in ids:
            yield ToolCall(part.tool_call_id, part.tool_name, part.args_as_dict())


def _found_in(messages: Iterable[ModelMessage]) -> Iterator[str]:
    for part in _results(messages):
        if part.tool_name == SEARCH_TOOL and isinstance(part.content, str):
            yield from read_receipt(part.content)


def _part(part: Content) -> str | BinaryContent:
    return BinaryContent(b64decode(part.data), media_type=part.media_type) if isinstance(part, Image) else part.text
