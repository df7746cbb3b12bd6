import asyncio
import json
import random
import socket
import subprocess
import sys
import threading
from contextlib import aclosing

import msgspec
import pytest

from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer, Prompt, Reply, Text, ToolResult
from capgraph.core.settings import Model, ModelSettings
from capgraph.providers import client
from capgraph.providers.client import ContextFull, Provider, ProviderError
from capgraph.providers.reading import Reading
from capgraph.providers.settings import with_environment
from capgraph.providers.streams import ServerSentEvents
from capgraph.wire.thread import Thread
from tests.support.models import FORMATS, MODELS, Cut, Fault, MockModel, Raw, Say, call

every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_DELAY", 0)


def started(format, prompt="Go."):
    thread = Thread(Model(format, MODELS[format]), "Be brief.")
    thread.append(Prompt((Text(prompt),)))
    return thread


async def complete(format, *script, texts=None, retries=None, **options):
    on_retry = None if retries is None else lambda *retry: retries.append(retry)
    with MockModel(script) as model:
        async with aclosing(Provider(format, base_url=model.url(format), **options)) as provider:
            prepared = started(format).prepare(ToolGraph())
            reply = await provider.complete(
                prepared, on_text=None if texts is None else texts.append, on_retry=on_retry
            )
    return reply, model.requests


def stream(*events):
    return Raw("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())


@every_format
@pytest.mark.parametrize("streams", [True, False])
async def test_a_reply_goes_back_intact_over_one_connection(format, streams):
    text, texts, thread = "你好\u2028world", [], started(format)
    with MockModel([[text, call("Read", path="a"), call("List")], "Done."], streams=streams) as model:
        async with aclosing(Provider(format, base_url=model.url(format) + "/")) as provider:
            first = await provider.complete(thread.prepare(ToolGraph()), on_text=texts.append)
            thread.append(first)
            for each in first.calls:
                thread.append(Answer(each.id, ToolResult.of("ok")))
            second = await provider.complete(thread.prepare(ToolGraph()))

    assert ("".join(texts), len(texts)) == (text, 2 if streams else 1)
    assert [(each.name, each.arguments) for each in first.calls] == [("Read", {"path": "a"}), ("List", {})]
    assert (first.text, first.stop, second.stop) == (text, "calls", "end")
    assert model.requests[1].thinking == (format != "openai-chat")
    assert second.usage.input > second.usage.cached == first.usage.input > 0
    assert (second.usage.output, model.connections) == (10, 1)


@every_format
@pytest.mark.parametrize("arguments", ['{"path": "a', "[1]", "not json"])
async def test_arguments_that_are_no_object_are_marked(format, arguments):
    reply, _ = await complete(format, call("Write", arguments))
    assert (reply.calls[0].malformed, reply.calls[0].arguments) == (arguments, {})


@every_format
@pytest.mark.parametrize(("stop", "runnable"), [("length", [True, False]), ("refusal", [False, False])])
async def test_a_call_that_was_cut_off_or_refused_cannot_run(format, stop, runnable):
    reply, _ = await complete(format, Say(calls=[call("Read", path="a"), call("Reset", "")], stop=stop))
    assert (reply.stop, [each.malformed is None for each in reply.calls]) == (stop, runnable)


@every_format
async def test_passing_faults_are_retried_with_the_same_bytes(format):
    faults = [Fault(429, headers={"retry-after": "0.01"}), Fault(529), Cut(), Cut(error="overloaded_error")]
    faults.append(Fault(400, headers={"x-should-retry": "true", "retry-after-ms": "20"}))
    retries = []
    reply, requests = await complete(format, *faults, "At last.", retries=retries)
    assert reply.text == "At last."
    assert [delay for _, delay in retries] == [0.01, 0, 0, 0, 0.02]
    assert "overloaded_error" in retries[3][0]
    assert len({request.raw for request in requests}) == 1


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([Fault(401)], "401.*check the key in ANTHROPIC_API_KEY"),
        ([Fault(404)], "check --model"),
        ([Fault(400, "tool_reference: unknown type")], 'deferral = "append"'),
        ([Fault(500, headers={"x-should-retry": "false"})], "500"),
        ([Fault(429, "insufficient_quota")], "credit"),
        ([Fault(429, headers={"retry-after": "3600"})], "try again in 3600 s"),
        ([Fault(429, headers={"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"})], "try again in"),
        ([Fault(503)] * 3, "503"),
        ([Cut(error="invalid_request_error")], "mid-stream"),
        ([Raw(b"<html>\x1b[2Jlog in</html>", "text/html")], "did not answer in the anthropic format"),
        ([Raw(b"<h1>\x1b[2JNo</h1>", "text/html", 403)], r"403: <h1> \[2JNo"),
        ([Raw(b"[]", "application/json")], "did not answer"),
        ([stream({"type": "content_block_start"})], "did not answer"),
        ([Raw(b'data: {"choices": []}\n\ndata: [DONE]\n\n')], "did not answer"),
        ([Raw(b'data: {"type": "pi')] * 3, "ended before the reply"),
    ],
)
async def test_lasting_faults_say_what_to_do(script, message):
    with MockModel(script) as model:
        async with aclosing(Provider("anthropic", base_url=model.url(), retries=2)) as provider:
            with pytest.raises(ProviderError, match=message):
                await provider.complete(started("anthropic").prepare(ToolGraph()))
    assert len(model.requests) == len(script)


@pytest.mark.parametrize(
    "fault",
    [
        Fault(400, "prompt is too long: 9 tokens > 8 maximum"),
        Fault(400, "This model's maximum context length is 8 tokens."),
        Fault(413),
        Cut(error="context_length_exceeded"),
    ],
)
async def test_a_full_context_is_told_apart(fault):
    with pytest.raises(ContextFull):
        await complete("openai-responses", fault)


async def test_a_server_that_is_not_there_is_named_without_its_password():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        provider = Provider("openai-chat", base_url=f"http://me:secret@127.0.0.1:{bound.getsockname()[1]}")
        with pytest.raises(ProviderError, match=r"cannot reach http://127.*--base-url"):
            await provider.complete(started("openai-chat").prepare(ToolGraph()))


@pytest.mark.parametrize("url", ["localhost:8080", "http://", "http://[::1", "http://127.0.0.1:port"])
async def test_a_bad_base_url_is_explained(url):
    with pytest.raises(ProviderError, match="not an HTTP address"):
        await Provider("openai-chat", base_url=url).complete(started("openai-chat").prepare(ToolGraph()))


@every_format
async def test_the_providers_own_address_needs_a_key(format, monkeypatch):
    monkeypatch.setattr(client.Connections, "post", None)  # nothing may be sent
    with pytest.raises(ProviderError, match=r"no API key: set (ANTHROPIC|OPENAI)_API_KEY"):
        await Provider(format).complete(started(format).prepare(ToolGraph()))


@pytest.mark.parametrize(
    ("format", "variables", "options", "expected"),
    [
        ("anthropic", {}, {}, {}),
        ("anthropic", {"ANTHROPIC_API_KEY": "k\n"}, {}, {"x-api-key": "k"}),
        ("anthropic", {"ANTHROPIC_AUTH_TOKEN": "t"}, {}, {"authorization": "Bearer t"}),
        ("openai-chat", {"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "a"}, {}, {"authorization": "Bearer k"}),
        ("openai-chat", {"OPENAI_API_KEY": "k", "MINE": "m"}, {"api_key_env": "MINE"}, {"authorization": "Bearer m"}),
        ("openai-chat", {"OPENAI_API_KEY": "k"}, {"api_key_env": "UNSET_KEY"}, {}),
    ],
)
async def test_keys_come_from_the_usual_variables(format, variables, options, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    _, (request,) = await complete(format, "Hi.", **options)
    assert {
        name: value for name, value in request.headers.items() if name in ("x-api-key", "authorization")
    } == expected


def test_the_environment_fills_only_what_is_open(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://a/v1")
    assert with_environment(ModelSettings()) == ModelSettings(provider="openai", base_url="http://a/v1")
    assert with_environment(ModelSettings(base_url="http://b")).base_url == "http://b"
    assert with_environment(ModelSettings(id="claude-opus-5")) == ModelSettings(
        provider="anthropic", id="claude-opus-5"
    )


async def test_hundreds_of_requests_are_in_flight_at_once():
    everyone = threading.Barrier(200, timeout=60)
    with MockModel(lambda request: (everyone.wait(), request.prompt)[1]) as model:
        async with aclosing(Provider("anthropic", base_url=model.url())) as provider:
            requests = [provider.complete(started("anthropic", str(n)).prepare(ToolGraph())) for n in range(200)]
            assert [reply.text for reply in await asyncio.gather(*requests)] == list(map(str, range(200)))


async def test_a_cancelled_request_leaves_the_client_usable():
    arrived, release = threading.Event(), threading.Event()
    with MockModel([lambda _: (arrived.set(), release.wait(), "Late.")[2], "Next."]) as model:
        async with aclosing(Provider("anthropic", base_url=model.url())) as provider:
            prepared = started("anthropic").prepare(ToolGraph())
            first = asyncio.ensure_future(provider.complete(prepared))
            await asyncio.to_thread(arrived.wait)
            first.cancel()
            await asyncio.wait([first])
            release.set()
            assert (await provider.complete(prepared)).text == "Next."


async def test_a_stream_under_another_content_type_is_still_read():
    body = stream({"choices": [{"delta": {"content": "Hi."}}]}).body + b"data: [DONE]"
    assert (await complete("openai-chat", Raw(body, "text/plain")))[0].text == "Hi."


_HI = {"content": [{"type": "text", "text": "Hi."}]}
_DELTA = {"type": "content_block_delta", "delta": {"text": "Hi."}}


@pytest.mark.parametrize(
    ("format", "answer"),
    [
        ("anthropic", Raw(json.dumps(_HI, indent=2).encode())),
        ("anthropic", Raw(b'{"content": "Hi."}', "application/json")),
        ("anthropic", stream({"type": "message_start", "message": _HI}, {"type": "message_stop"})),
        ("anthropic", stream(_DELTA, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}})),
        (
            "openai-responses",
            stream({"type": "response.completed", "response": {"output": [{"type": "message", **_HI}]}}),
        ),
        (
            "openai-responses",
            stream({"type": "response.output_text.delta", "delta": "Hi."}, {"type": "response.completed"}),
        ),
        ("openai-chat", stream({"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}]})),
    ],
)
async def test_a_sloppy_answer_is_read_and_shown_once(format, answer):
    texts = []
    reply, _ = await complete(format, answer, texts=texts)
    assert (reply.text, texts) == ("Hi.", ["Hi."])


async def test_a_long_call_id_goes_back_as_it_came():
    use = {"type": "tool_use", "id": f"toolu_{'x' * 50}", "name": "Read", "input": {}}
    thread = started("anthropic")
    thread.append((await complete("anthropic", Raw(json.dumps({"content": [use]}).encode())))[0])
    assert json.loads(thread.prepare(ToolGraph()).body)["messages"][1]["content"] == [use]


async def test_a_whole_reply_does_not_wait_for_a_server_that_never_hangs_up(monkeypatch):
    async def serve(reader, writer):
        body = stream({"choices": [{"delta": {"content": "Hi."}, "finish_reason": "stop"}]}).body
        await reader.readuntil(b"]}")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + body)
        await reader.read()
        writer.close()

    monkeypatch.setattr(client, "_LINGER", 0)
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        provider = Provider("openai-chat", base_url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        assert (await provider.complete(started("openai-chat").prepare(ToolGraph()))).text == "Hi."


async def test_the_habits_of_other_chat_servers_are_understood():
    def delta(finish=None, **fields):
        return {"choices": [{"delta": fields, "finish_reason": finish}]}

    signed = {"id": "same", "function": {"name": "A", "arguments": {"x": 1}}, "extra_content": {"signature": "s"}}
    events = [
        delta(reasoning_content="Hm"),
        delta(reasoning_content="m.", content="\ud83d"),
        delta(tool_calls=[signed]),
    ]
    events += [delta(tool_calls=[{"id": "other", "function": {"name": "B"}}])]
    events += [delta("stop", tool_calls=[{"index": 5, "id": "same", "function": {"name": "C", "arguments": "{}"}}])]
    reply, _ = await complete("openai-chat", stream(*events))

    assert [(each.name, each.arguments) for each in reply.calls] == [("A", {"x": 1}), ("B", {}), ("C", {})]
    assert (reply.stop, len({each.id for each in reply.calls})) == ("calls", 3)
    thread = started("openai-chat")
    thread.append(reply)
    sent = json.loads(thread.prepare(ToolGraph()).body)["messages"][2]
    assert sent["reasoning_content"] == "Hmm."
    assert [each.get("extra_content") for each in sent["tool_calls"]] == [{"signature": "s"}, None, None]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_events_are_the_same_however_the_bytes_are_split(end):
    text = b": comment\nevent: a\ndata: one\ndata:two\n\n\ndata: \xe4\xbd\xa0\n\n".replace(b"\n", end)
    for seed in range(50):
        cuts, events = sorted(random.Random(seed).sample(range(1, len(text)), 15)), ServerSentEvents()
        chunks = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert [data for chunk in chunks for data in events.feed(chunk)] == [b"one\ntwo", "你".encode()]


def test_the_http_library_is_imported_only_for_a_request():
    code = "import sys, capgraph.providers.client as c; c.Provider('anthropic'); sys.exit('httpx2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("identity", [{}, {"id": "same"}, {"index": 0}])
async def test_chat_calls_that_nothing_tells_apart_are_not_run_together(identity):
    pieces = ['{"a": {}', "}", '{"b": 2}']
    calls = [{**identity, "function": {"name": "Read", "arguments": piece}} for piece in pieces]
    reply, _ = await complete(
        "openai-chat", stream({"choices": [{"delta": {"tool_calls": calls}, "finish_reason": "stop"}]})
    )
    assert [each.arguments for each in reply.calls] == [{"a": {}}, {"b": 2}]


def mutants(value):
    """The value with each of its parts in turn replaced by one of another type, or left out."""
    yield from (None, True, 7, "x", ["x"], [{}], {"x": 1})
    if isinstance(value, dict):
        for key, part in value.items():
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: mutant} for mutant in mutants(part))
    elif isinstance(value, list):
        for at, part in enumerate(value):
            yield from ([*value[:at], mutant, *value[at + 1 :]] for mutant in mutants(part))


@every_format
def test_a_reply_of_any_shape_is_refused_or_can_be_stored_and_sent_back(format):
    sound = MockModel().answer(format, started(format).prepare(ToolGraph()).body, ["Hm.", call("Read", path="a")])
    read = 0
    for payload in mutants(sound):
        try:
            reply = Reading(format, "the address", "KEY", None).whole(json.dumps(payload).encode())
        except ProviderError:
            continue
        thread = started(format)
        thread.append(msgspec.json.decode(msgspec.json.encode(reply), type=Reply))
        assert json.loads(thread.prepare(ToolGraph()).body)
        read += 1
    assert read > 20
