import asyncio
import json
import random
import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import msgspec
import pytest

from capgraph import CapgraphError, Session, events
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Reply
from capgraph.core.settings import Model
from capgraph.wire.formats.registry import CODECS
from capgraph.wire.message_thread import Thread
from tests.providers.talking import delta, last_event, stream, talk
from tests.support.models import FORMATS, MODELS, Cut, Fault, MockModel, Raw, Say, call
from tests.support.runs import running

every_format = pytest.mark.parametrize("format", FORMATS)


@every_format
@pytest.mark.parametrize("streams", [True, False])
async def test_a_reply_goes_back_intact_over_one_connection(project, format, streams):
    text = "你好\u2028world"
    async with running(project, [[text, call("Read", file_path="a"), call("List")], Say()], format=format) as run:
        run.model.streams = streams
        await run(base_url=run.model.url(format) + "/")

    first, second = (event.reply for event in run.of(events.Replied))
    texts = [event.text for event in run.of(events.TextDelta)]
    assert ("".join(texts), len(texts)) == (text, 2 if streams else 1)
    assert [(each.name, each.arguments) for each in first.calls] == [("Read", {"file_path": "a"}), ("List", {})]
    assert (first.text, first.stop, second.stop) == (text, "calls", "end")
    assert run.model.requests[1].thinking == (format != "openai-chat")
    assert second.usage.input > second.usage.cached == first.usage.input > 0
    assert (second.usage.output, run.model.connections) == (10, 1)


@every_format
async def test_arguments_that_are_no_object_are_marked(project, format):
    arguments = ['{"path": "a', "[1]", "not json"]
    run = await talk(project, [[call("Write", each) for each in arguments]], format, max_turns=1)
    assert [(each.malformed, each.arguments) for each in run.replies[0].calls] == [(each, {}) for each in arguments]


@every_format
@pytest.mark.parametrize(("stop", "runnable"), [("length", [True, False]), ("refusal", [False, False])])
async def test_a_call_that_was_cut_off_or_refused_cannot_run(project, format, stop, runnable):
    script = [Say(calls=[call("Read", file_path="a"), call("Reset", "")], stop=stop)]
    (reply,) = (await talk(project, script, format, max_turns=1)).replies
    assert (reply.stop, [each.malformed is None for each in reply.calls]) == (stop, runnable)


@every_format
async def test_passing_faults_are_retried_with_the_same_bytes(project, format):
    faults = [Fault(429, headers={"retry-after": "0.01"}), Fault(529), Cut(), Cut(error="overloaded_error")]
    faults.append(Fault(400, headers={"x-should-retry": "true", "retry-after-ms": "20"}))
    run = await talk(project, [*faults, "At last."], format)
    retries = run.of(events.Retrying)
    assert run.end.text == "At last."
    assert [each.delay for each in retries] == [0.01, 0, 0, 0, 0.02]
    assert "overloaded_error" in retries[3].cause
    assert len({request.raw for request in run.model.requests}) == 1


@every_format
@pytest.mark.parametrize("error", [None, "overloaded_error"])
async def test_a_stream_that_breaks_midway_is_costed(project, format, error):
    run = await talk(project, [Cut(error=error), Fault(529), "At last."], format)
    (broken, refused), (whole,) = (event.request.usage for event in run.of(events.RequestFailed)), run.replies
    assert broken.output > 0 and whole.usage.input / 2 < broken.input < whole.usage.input * 2
    assert (refused.input, refused.output) == (0, 0)
    assert run.end.usage == broken + whole.usage


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([Fault(401)], "check the key in ANTHROPIC_API_KEY"),
        ([Fault(404)], "check --model"),
        ([Fault(400, "tool_reference: unknown type")], 'deferral = "append"'),
        ([Fault(500, headers={"x-should-retry": "false"})], "500"),
        ([Fault(429, "insufficient_quota")], "credit"),
        ([Fault(429, headers={"retry-after": "3600"})], "try again in 3600 s"),
        ([Fault(429, headers={"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"})], "try again in"),
        ([Fault(503)] * 6, "503"),
        ([Cut(error="invalid_request_error")], "mid-stream"),
        ([Raw(b"<html>\x1b[2Jlog in</html>", "text/html")], "did not answer in the anthropic format"),
        ([Raw(b"<h1>\x1b[2JNo</h1>", "text/html", 403)], "403: <h1> [2JNo"),
        ([Raw(b"[]", "application/json")], "did not answer"),
        ([stream({"type": "content_block_start"})], "did not answer"),
        ([Raw(b'data: {"choices": []}\n\ndata: [DONE]\n\n')], "did not answer"),
        ([Raw(b'data: {"type": "pi')] * 6, "ended before the reply"),
    ],
)
async def test_lasting_faults_say_what_to_do(project, script, message):
    run = await talk(project, script)
    assert (run.end.outcome, len(run.model.requests)) == ("error", len(script))
    assert message in run.end.text


@pytest.mark.parametrize(
    "fault",
    [
        Fault(400, "prompt is too long: 9 tokens > 8 maximum"),
        Fault(400, "This model's maximum context length is 8 tokens."),
        Fault(413),
        Cut(error="context_length_exceeded"),
    ],
)
async def test_a_full_context_is_compacted(project, fault):
    run = await talk(project, [fault, "Notes.", "Done."], "openai-responses")
    assert (run.end.text, len(run.of(events.Compacted))) == ("Done.", 1)


async def test_a_server_that_is_not_there_is_named_without_its_password(project):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        port = bound.getsockname()[1]
        run = await talk(project, [], base_url=f"http://me:secret@127.0.0.1:{port}")
    assert run.end.text.startswith(f"cannot reach http://127.0.0.1:{port}")
    assert ("--base-url" in run.end.text, len(run.of(events.Retrying))) == (True, 2)


@pytest.mark.parametrize("url", ["localhost:8080", "http://", "http://[::1", "http://127.0.0.1:port"])
async def test_a_bad_base_url_is_explained(project, url):
    assert "not an HTTP address" in (await last_event(project, model="any", base_url=url)).text


@pytest.mark.parametrize("provider", ["anthropic", "openai", "openai-chat"])
async def test_the_providers_own_address_needs_a_key(project, provider, monkeypatch):
    monkeypatch.setattr("asyncio.BaseEventLoop.create_connection", None)
    monkeypatch.setattr("httpx2.AsyncHTTPTransport", None)  # nothing may be sent
    text = (await last_event(project, model="any", provider=provider)).text
    assert text.startswith(f"no API key: set {provider.removesuffix('-chat').upper()}_API_KEY")


@pytest.mark.parametrize(
    ("format", "variables", "named", "expected"),
    [
        ("anthropic", {}, None, {}),
        ("anthropic", {"ANTHROPIC_API_KEY": "k\n"}, None, {"x-api-key": "k"}),
        ("anthropic", {"ANTHROPIC_AUTH_TOKEN": "t"}, None, {"authorization": "Bearer t"}),
        ("openai-chat", {"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "a"}, None, {"authorization": "Bearer k"}),
        ("openai-chat", {"OPENAI_API_KEY": "k", "MINE": "m"}, "MINE", {"authorization": "Bearer m"}),
        ("openai-chat", {"OPENAI_API_KEY": "k"}, "UNSET_KEY", {}),
    ],
)
async def test_keys_come_from_the_usual_variables(project, format, variables, named, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    project.write("capgraph.toml", f'[model]\napi_key_env = "{named}"' if named else "")
    (request,) = (await talk(project, ["Hi."], format)).model.requests
    assert {name: each for name, each in request.headers.items() if name in ("x-api-key", "authorization")} == expected


async def test_the_environment_fills_only_what_is_open(project, monkeypatch):
    with MockModel(["A."]) as usual, MockModel(["B.", "C."]) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", usual.url("openai-responses"))
        await last_event(project, model="any")
        await last_event(project, model="any", base_url=other.url("openai-responses"))
        await last_event(project, model="claude-opus-5", base_url=other.url())
    formats = [[request.format for request in model.requests] for model in (usual, other)]
    assert formats == [["openai-responses"], ["openai-responses", "anthropic"]]


async def test_hundreds_of_requests_are_in_flight_at_once(project):
    everyone = threading.Barrier(200, timeout=60)

    async def ask(prompt):
        agent = await session.agent()
        return [event async for event in agent.run(prompt, model="any", base_url=model.url())][-1].text

    with MockModel(lambda request: (everyone.wait(), request.prompt)[1]) as model:
        async with Session.from_project(project) as session:
            assert await asyncio.gather(*(ask(str(n)) for n in range(200))) == list(map(str, range(200)))


async def test_a_cancelled_request_leaves_the_client_usable(project):
    arrived, release = threading.Event(), threading.Event()
    async with running(project, [lambda _: (arrived.set(), release.wait(), "Late.")[2], "Next."]) as run:
        first = asyncio.ensure_future(run())
        await asyncio.to_thread(arrived.wait)
        first.cancel()
        await asyncio.wait([first])
        release.set()
        assert (await run()).text == "Next."


HI = {"content": [{"type": "text", "text": "Hi."}]}
TEXT = {"type": "content_block_delta", "delta": {"text": "Hi."}}


@pytest.mark.parametrize(
    ("format", "answer"),
    [
        ("anthropic", Raw(json.dumps(HI, indent=2).encode())),
        ("anthropic", Raw(b'{"content": "Hi."}', "application/json")),
        ("anthropic", stream({"type": "message_start", "message": HI}, {"type": "message_stop"})),
        ("anthropic", stream(TEXT, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}})),
        (
            "openai-responses",
            stream({"type": "response.completed", "response": {"output": [{"type": "message", **HI}]}}),
        ),
        (
            "openai-responses",
            stream({"type": "response.output_text.delta", "delta": "Hi."}, {"type": "response.completed"}),
        ),
        ("openai-chat", stream({"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}]})),
        ("openai-chat", Raw(stream(delta(content="Hi.")).body + b"data: [DONE]", "text/plain")),
        ("openai-chat", Raw(b"\xef\xbb\xbf" + stream(delta("stop", content="Hi.")).body + b'data: {"usa')),
    ],
)
async def test_a_sloppy_answer_is_read_and_shown_once(project, format, answer):
    run = await talk(project, [answer], format)
    assert (run.end.text, run.texts) == ("Hi.", ["Hi."])


async def test_a_long_call_id_goes_back_as_it_came(project):
    use = {"type": "tool_use", "id": f"toolu_{'x' * 50}", "name": "Read", "input": {}}
    run = await talk(project, [Raw(json.dumps({"content": [use]}).encode()), "Done."])
    assert run.model.requests[1].body["messages"][1]["content"] == [use]


@asynccontextmanager
async def never_hanging_up(chunks):
    """The URL of a server that answers one request with these HTTP chunks, and then keeps the response open."""

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        writer.writelines(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_a_stream_is_read_however_it_is_split_and_need_not_be_closed(project):
    async def read(seed, end):
        text = ': hi\nevent: a\ndata: {"choices":\ndata:[{"delta": {"content": "你"}}]}\n\n\ndata: [DONE]\n\n:\n'
        body = text.encode().replace(b"\n", end)
        cuts = sorted(random.Random(seed).sample(range(1, len(body)), 40))
        async with never_hanging_up([body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) as url:
            return (await last_event(project, model="any", provider="openai-chat", base_url=url)).text

    texts = await asyncio.gather(*(read(seed, end) for seed in range(4) for end in (b"\n", b"\r\n", b"\r")))
    assert set(texts) == {"你"}


async def test_the_habits_of_other_chat_servers_are_understood(project):
    signed = {"id": "same", "function": {"name": "A", "arguments": {"x": 1}}, "extra_content": {"signature": "s"}}
    answer = stream(
        delta(reasoning_content="Hm"),
        delta(reasoning_content="m.", content="\ud83d"),
        delta(tool_calls=[signed]),
        delta(tool_calls=[{"id": "other", "function": {"name": "B"}}]),
        delta("stop", tool_calls=[{"index": 5, "id": "same", "function": {"name": "C", "arguments": "{}"}}]),
    )
    run = await talk(project, [answer, "Done."], "openai-chat")

    reply, sent = run.replies[0], run.model.requests[1].body["messages"][2]
    assert [(each.name, each.arguments) for each in reply.calls] == [("A", {"x": 1}), ("B", {}), ("C", {})]
    assert (reply.stop, len({each.id for each in reply.calls})) == ("calls", 3)
    assert sent["reasoning_content"] == "Hmm."
    assert [each.get("extra_content") for each in sent["tool_calls"]] == [{"signature": "s"}, None, None]


def test_heavy_libraries_are_imported_only_for_a_request(project):
    code = """if True:
        import asyncio, sys, capgraph
        async def main():
            async with capgraph.Session.from_project() as session:
                (await session.agent()).request("anthropic", [], model="claude-opus-5")
        asyncio.run(main())
        sys.exit(" ".join({"httpx2", "genai_prices", "PIL", "pydantic_ai"} & set(sys.modules)) or None)
    """
    subprocess.run([sys.executable, "-c", code], cwd=project, check=True)


@pytest.mark.parametrize("identity", [{}, {"id": "same"}, {"index": 0}])
async def test_chat_calls_that_nothing_tells_apart_are_not_run_together(project, identity):
    pieces = ['{"a": {}', "}", '{"b": 2}']
    calls = [{**identity, "function": {"name": "Read", "arguments": piece}} for piece in pieces]
    run = await talk(project, [stream(delta("stop", tool_calls=calls))], "openai-chat", max_turns=1)
    assert [each.arguments for each in run.replies[0].calls] == [{"a": {}}, {"b": 2}]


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
    model = Model(format, MODELS[format])
    sound = MockModel().answer(format, Thread(model, "").prepare(ToolGraph()).body, ["Hm.", call("Read", path="a")])
    read = 0
    for payload in mutants(sound):
        try:
            reply = CODECS[format].read_reply(payload)
        except (CapgraphError, ValueError, LookupError, TypeError, AttributeError):  # the client reports these
            continue
        thread = Thread(model, "")
        thread.append(msgspec.json.decode(msgspec.json.encode(reply), type=Reply))
        assert json.loads(thread.prepare(ToolGraph()).body)
        read += 1
    assert read > 20
