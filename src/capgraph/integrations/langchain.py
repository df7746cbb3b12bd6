"""LangChain middleware.

An interrupted step is run again from its start on resuming, when the policy might ask about other calls. So the
questions are settled with the model's reply and kept in the graph's state, and each answer meets the call it was for.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, NotRequired, TypedDict

from capgraph.agents.agent import Agent
from capgraph.core.diagnostics import MissingExtra
from capgraph.core.messages import Content, Image, ToolCall
from capgraph.core.tools import SEARCH_TOOL, Json, ToolSpec
from capgraph.integrations._bridge import Bridge
from capgraph.wire.sdk_messages import read_receipt

try:
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, ToolCallRequest
    from langchain.agents.middleware.human_in_the_loop import (
        ActionRequest,
        ApproveDecision,
        HITLRequest,
        RejectDecision,
        ReviewConfig,
    )
    from langchain.agents.middleware.types import ExtendedModelResponse, PrivateStateAttr
    from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
    from langgraph.runtime import Runtime
    from langgraph.types import Command, interrupt
    from pydantic import Field, create_model
except ImportError as error:
    raise MissingExtra("langchain", "The LangChain middleware") from error

__all__ = ["CapgraphMiddleware"]

_EARLIER_CALL_SECONDS = 0.5
"""How long to wait for each earlier call of a reply. Other middleware may keep one from ever reaching us."""


class _Question(TypedDict):
    call_id: str
    action: ActionRequest


class _State(AgentState[Any]):
    capgraph_asked: NotRequired[Annotated[list[_Question], PrivateStateAttr]]
    capgraph_approved: NotRequired[Annotated[list[_Question], PrivateStateAttr]]


class CapgraphMiddleware(AgentMiddleware[_State, Any, Any]):
    """Adds the tools of a capgraph agent. Calls that must ask interrupt as `HumanInTheLoopMiddleware` does."""

    state_schema = _State

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._bridge = Bridge.of(agent, "langchain")
        self._queued: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ExtendedModelResponse[Any]:
        self._queued.clear()
        self._observe(request.state["messages"])
        specs = self._bridge.tools(beside=[tool.name for tool in request.tools if not isinstance(tool, dict)])
        response = await handler(request.override(tools=[*request.tools, *map(_definition, specs)]))
        update = {"capgraph_asked": [each async for each in self._questions(response.result)], "capgraph_approved": []}
        return ExtendedModelResponse(response, Command(update=update))

    async def aafter_model(self, state: _State, runtime: Runtime[Any]) -> dict[str, Any] | None:
        if not (asked := state.get("capgraph_asked")):
            return None
        answered = {message.tool_call_id for message in _latest_results(state["messages"])}
        approved, rejections = [], []
        for question, decision in zip(asked, _decisions(asked), strict=True):
            if decision["type"] == "approve":
                approved.append(question)
            elif question["call_id"] not in answered:
                rejections.append(_rejection(question, decision))
        await self._bridge.reject(_call_of(question) for question in asked if question not in approved)
        return {"capgraph_asked": [], "capgraph_approved": approved, "messages": rejections}

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolMessage | Command[Any]]]
    ) -> ToolMessage | Command[Any]:
        self._observe(request.state["messages"])  # a resumed run may begin here
        call = ToolCall(request.tool_call["id"] or "", request.tool_call["name"], request.tool_call["args"])
        if request.tool is not None or self._bridge.graph.state(call.name) == "removed":
            theirs = await handler(request)  # other middleware may have tools of its own
            if request.tool is not None or not _is_unknown_tool(theirs, call):
                return theirs
        approved = any(_call_of(question) == call for question in request.state.get("capgraph_approved", ()))
        await self._await_earlier_calls(call, request.state["messages"])
        result = await self._bridge.run(call, approved=approved, framework=request.runtime)
        return ToolMessage(
            [*map(_block, result.content)] if result.has_images else result.text,
            name=call.name,
            tool_call_id=call.id,
            status="error" if result.is_error else "success",
            artifact=result.structured,
        )

    def _observe(self, messages: list[AnyMessage]) -> None:
        self._bridge.observe(_found_in(messages), _user_texts(messages), _answered(messages))

    async def _await_earlier_calls(self, call: ToolCall, messages: list[AnyMessage]) -> None:
        """LangGraph starts the calls of a reply at once, and they can overtake each other on their way here."""
        ours = [each.id for each in _unanswered(messages) if self._bridge.graph.state(each.name) != "removed"]
        earlier = ours[: ours.index(call.id)] if call.id in ours else []
        if earlier:
            with suppress(TimeoutError):
                async with asyncio.timeout(_EARLIER_CALL_SECONDS * len(earlier)):
                    await self._queued[earlier[-1]].wait()
        self._queued[call.id].set()

    async def _questions(self, messages: Iterable[object]) -> AsyncIterator[_Question]:
        for call in (call for message in messages if isinstance(message, AIMessage) for call in message.tool_calls):
            id, name, arguments = call["id"] or "", call["name"], call["args"]
            if reason := await self._bridge.reason_to_ask(ToolCall(id, name, arguments)):
                yield _Question(call_id=id, action=ActionRequest(name=name, args=arguments, description=reason))


def _decisions(asked: list[_Question]) -> list[Json]:
    """With a schema, LangGraph refuses a faulty answer before storing it, so the user can answer again."""
    actions = [question["action"] for question in asked]
    choices = [ReviewConfig(action_name=each["name"], allowed_decisions=["approve", "reject"]) for each in actions]
    one_each = Field(min_length=len(asked), max_length=len(asked))
    schema = create_model("Decisions", decisions=(list[ApproveDecision | RejectDecision], one_each))
    answer = interrupt(HITLRequest(action_requests=actions, review_configs=choices), response_schema=schema)
    return list(answer.model_dump()["decisions"])


def _is_unknown_tool(result: object, call: ToolCall) -> bool:
    """LangChain's answer goes on to list the tools that there are, and leaves out all of ours."""
    return isinstance(result, ToolMessage) and result.text.startswith(f"Error: {call.name} is not a valid tool")


def _call_of(question: _Question) -> ToolCall:
    return ToolCall(question["call_id"], question["action"]["name"], question["action"]["args"])


def _rejection(question: _Question, decision: Json) -> ToolMessage:
    text = f"The user rejected the call, and it did not run. {decision.get('message') or ''}".rstrip()
    return ToolMessage(text, name=question["action"]["name"], tool_call_id=question["call_id"], status="error")


def _latest_results(messages: list[AnyMessage]) -> Iterator[ToolMessage]:
    """Other middleware may have answered a call already."""
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            return
        yield message


def _unanswered(messages: list[AnyMessage]) -> Iterator[ToolCall]:
    """The calls of the latest reply that have no result yet."""
    answered = {message.tool_call_id for message in _latest_results(messages)}
    reply = next((message for message in reversed(messages) if isinstance(message, AIMessage)), None)
    for call in reply.tool_calls if reply else ():
        if call["id"] not in answered:
            yield ToolCall(call["id"] or "", call["name"], call["args"])


def _user_texts(messages: Iterable[AnyMessage]) -> Iterator[str]:
    """LangChain's middleware marks the messages that it writes itself, such as a summary."""
    for message in messages:
        if isinstance(message, HumanMessage) and "lc_source" not in message.additional_kwargs:
            yield message.text


def _answered(messages: list[AnyMessage]) -> Iterator[ToolCall]:
    ids = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    calls = (call for message in messages if isinstance(message, AIMessage) for call in message.tool_calls)
    yield from (ToolCall(call["id"] or "", call["name"], call["args"]) for call in calls if call["id"] in ids)


def _found_in(messages: Iterable[AnyMessage]) -> Iterator[str]:
    for message in messages:
        if isinstance(message, ToolMessage) and message.name == SEARCH_TOOL:
            yield from read_receipt(message.text)


def _definition(spec: ToolSpec) -> Json:
    """In OpenAI's form, which every LangChain chat model converts to its own."""
    function = {"name": spec.name, "description": spec.description, "parameters": spec.input_schema}
    return {"type": "function", "function": function}


def _block(part: Content) -> Json:
    if isinstance(part, Image):
        return {"type": "image", "base64": part.data, "mime_type": part.media_type}
    return {"type": "text", "text": part.text}
