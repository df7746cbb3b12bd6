"""A loop of the caller's own, with the official SDKs, through the public API."""

import copy

import anthropic
import openai
import pytest

from capgraph import Policy, Session, tool
from capgraph.core.diagnostics import CapgraphError
from capgraph.wire.sdk_thread import SdkThread, format_of
from tests.support.models import FORMATS, MODELS, MockModel, call
from tests.wire.world import KINDS, World, extends


@tool(read_only=True, defer=True)
def order_status(order_id: str) -> str:
    """Look up an order."""
    return f"{order_id} has shipped"


async def ask(format, url, arguments, stream):
    """The SDK's reply, and what its documentation says to add to the messages."""
    sdk = anthropic.AsyncAnthropic if format == "anthropic" else openai.AsyncOpenAI
    async with sdk(base_url=url, api_key="none") as client:
        if format == "anthropic":
            api, final, arguments = client.messages, "get_final_message", {**arguments, "max_tokens": 99}
        elif format == "openai-responses":
            api, final = client.responses, "get_final_response"
        else:
            api, stream = client.chat.completions, False  # its helper takes only strict tools
        if stream:
            async with api.stream(**arguments) as events:
                reply = await getattr(events, final)()
        else:
            reply = await api.create(**arguments)
    if format == "anthropic":
        return reply, [{"role": "assistant", "content": reply.content}]
    return reply, reply.output if format == "openai-responses" else [reply.choices[0].message]


@pytest.mark.spec("R41", "R42")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", FORMATS)
async def test_search_then_call_with_the_official_sdk(format, stream, project):
    script = [call("ToolSearch", query="order"), ["Found it.", call("order_status", order_id="A7")], "It has shipped."]
    messages = [{"role": "user", "content": "Where is order A7?"}]
    with MockModel(script) as model:
        async with Session(project, tools=[order_status], policy=Policy(allow=["order_status"])) as session:
            for _ in script:
                agent = await session.agent()  # a new one each time: the messages hold all the state
                before = copy.deepcopy(messages)
                reply, said = await ask(
                    format, model.url(format), agent.request(format, messages, model=MODELS[format]), stream
                )
                assert messages == before
                messages += [*said, *await agent.execute(reply)]

    first, second, third = model.requests
    assert "order_status" in first.notices[0]
    assert "order_status" not in first.schemas
    assert "order_status" in second.schemas
    assert third.result.text == "A7 has shipped"
    assert third.thinking == (0 if format == "openai-chat" else 2)
    assert extends(first, second) == (format != "openai-chat")
    assert extends(second, third)
    assert "parsed" not in third.text


@pytest.mark.spec("R44")
def test_what_a_caller_does_to_a_request_changes_no_later_one():
    model, messages = KINDS["reference"], [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}]
    thread, graph = SdkThread(model), World(cal=["add"]).graph(model)
    request = thread.request(graph, messages)
    expected = copy.deepcopy(request)
    request["tools"][0]["input_schema"].clear()
    request["messages"][-1]["content"].clear()
    assert thread.request(graph, messages) == expected


def test_a_caller_who_places_cache_markers_gets_none_of_ours():
    model, block = (
        KINDS["reference"],
        {"type": "text", "text": "Hi.", "cache_control": {"type": "ephemeral", "ttl": "1h"}},
    )
    request = SdkThread(model).request(World().graph(model), [{"role": "user", "content": [block]}])
    assert str(request).count("cache_control") == 1


def test_only_a_search_result_loads_a_tool():
    def exchange(id, name):
        function = {"name": name, "arguments": "{}"}
        yield {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}
        yield {"role": "tool", "tool_call_id": id, "content": f"[Loaded: by_{name}]"}

    messages = [*exchange("1", "Read"), *exchange("2", "ToolSearch")]
    assert SdkThread(KINDS["append"]).found_in(messages) == ["by_ToolSearch"]


def test_mistakes_are_explained():
    with pytest.raises(CapgraphError, match="not a model's reply"):
        format_of({"role": "assistant", "content": "Hi."})
    with pytest.raises(CapgraphError, match=r"messages\[1\].*extend"):
        SdkThread(KINDS["append"]).found_in([{"role": "user", "content": "Hi."}, [{"role": "tool"}]])
