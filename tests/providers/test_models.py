"""What differs from one model or server to the next: limits, prices, addresses and habits."""

import asyncio
import json
from urllib.parse import urlsplit

import pytest
import tomlkit

from capgraph import events
from capgraph.core.settings import ModelSettings, SearchSettings
from capgraph.wire.models import resolve_model
from tests.providers.talking import delta, last_event, stream, talk
from tests.support.model_rules import THOUGHT
from tests.support.models import MockModel, Say, call
from tests.support.runs import delegate, running

READ = {"index": 0, "id": "a", "function": {"name": "Read", "arguments": '{"file_path": "a"}'}}


@pytest.fixture
def request_for(project, monkeypatch):
    """The request that a run makes under these `[model]` settings. Every connection goes to the mock, without TLS."""
    connect = asyncio.BaseEventLoop.create_connection

    async def request_for(**settings):
        project.permissions(deny=["*"])  # with no tools, the mock takes any model on either path
        project.write("capgraph.toml", tomlkit.dumps({"model": {"provider": "openai-chat", **settings}}))
        assert (await last_event(project)).text == "Hi."
        (request,) = model.requests
        return request

    with MockModel(["Hi."]) as model:
        port = urlsplit(model.url()).port
        monkeypatch.setattr(
            "asyncio.BaseEventLoop.create_connection",
            lambda loop, made, *_, **__: connect(loop, made, "127.0.0.1", port),
        )
        monkeypatch.setattr("httpx2.AsyncHTTPTransport", None)  # the way to a proxy
        monkeypatch.setenv("no_proxy", "*")
        yield request_for


@pytest.mark.parametrize("model", ["deepseek-v4-pro", "a-proxys-name-for-it"])
async def test_empty_reasoning_goes_back(project, model):
    script = [stream(delta("tool_calls", reasoning_content="", tool_calls=[READ])), "Done."]
    run = await talk(project, script, "openai-chat", model=model)
    assert run.model.requests[1].body["messages"][2]["reasoning_content"] == ""


async def test_deepseek_can_take_up_another_models_calls(project):
    async with running(project, [call("Read", file_path="a"), "Done.", "Mine now."], format="openai-chat") as run:
        await run()
        assert (await run("More.", model="deepseek-v4-pro")).text == "Mine now."


async def test_claude_through_openrouter_gets_its_thinking_whole_and_is_cached(project):
    kind = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    fragments = [{"text": THOUGHT[:4], "signature": ""}, {"text": THOUGHT[4:]}, {"signature": "signed"}]
    sealed = {"type": "reasoning.encrypted", "data": "x", "index": 0}
    pieces = [delta(reasoning_details=[each]) for each in (*(kind | each for each in fragments), sealed)]
    script = [stream(*pieces, delta("tool_calls", tool_calls=[READ])), "Done."]
    body = (await talk(project, script, "openai-chat", model="anthropic/claude-sonnet-4.5")).model.requests[1].body
    assert body["messages"][2]["reasoning_details"] == [kind | {"text": THOUGHT, "signature": "signed"}, sealed]
    assert body["cache_control"] == body["messages"][0]["content"][0]["cache_control"] == {"type": "ephemeral"}


async def test_ollamas_context_is_found_out_and_kept_to(project):
    first = stream(
        {**delta("tool_calls", tool_calls=[READ]), "system_fingerprint": "fp_ollama", "usage": {"prompt_tokens": 3900}}
    )
    async with running(project, [first, "Notes.", "Done."], format="openai-chat") as run:
        run.model.pages["/api/ps"] = {"models": [{"name": "gpt-oss:latest", "context_length": 4096}]}
        end = await run(model="gpt-oss")
    (warning,) = run.of(events.Warned)
    assert "4,096 tokens" in warning.message
    assert "OLLAMA_CONTEXT_LENGTH" in warning.message
    assert (end.text, len(run.of(events.Compacted)), end.usage.estimated_cost_usd) == ("Done.", 1, None)


async def test_an_ollama_that_does_not_tell_is_warned_of_and_no_other_server_is(project):
    answer = stream({**delta("stop", content="Hi."), "system_fingerprint": "fp_ollama"})
    assert "perhaps only 4,096" in (await talk(project, [answer], "openai-chat", model="qwen3:8b")).warnings
    assert not (await talk(project, ["Hi."], "openai-chat", model="qwen3:8b")).warnings


@pytest.mark.parametrize(
    ("model", "max_tokens", "window"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 64_000, 200_000),
        ("global.anthropic.claude-opus-4-6-v1", 128_000, 1_000_000),
        ("claude-sonnet-4-5[1m]", 64_000, 1_000_000),
        ("claude-opus-4-1@20250805", 32_000, 200_000),
        ("claude-3-haiku-20240307", 4_096, 200_000),
        ("claude-fable-5-2", 128_000, 1_000_000),
        ("openai/gpt-oss-120b", 32_000, 131_072),
        ("kimi-k2-thinking", 32_000, 262_144),
        ("gemini-2.5-pro", 8_192, 1_048_576),
        ("nobody-knows", 8_192, 200_000),
    ],
)
async def test_a_model_has_its_own_output_cap_and_window(project, model, max_tokens, window):
    below, above = (Say(calls=[call("Read", file_path="a")], input_tokens=int(window * share)) for share in (0.8, 0.9))
    run = await talk(project, [below, above, "Notes.", "Done."], model=model)
    assert (run.model.requests[0].body["max_tokens"], run.end.text) == (max_tokens, "Done.")
    assert [bool(request.tools) for request in run.model.requests] == [True, True, False, True]


async def test_cost_is_estimated_for_each_request_at_its_own_models_prices(project):
    project.write("capgraph.toml", '[model.abilities."mine"]\nprices = { input = 1, output = 100 }')
    usage = {"input_tokens": 10_000, "cache_read_input_tokens": 100_000, "cache_creation_input_tokens": 20_000}
    use = {"type": "tool_use", "id": "a", "name": "Agent", "input": json.loads(delegate("Help.", model="mine").json)}
    first = stream({"type": "message_start", "message": {"content": [use], "usage": usage}}, {"type": "message_stop"})
    script = [first, Say("Helped.", input_tokens=1_000), Say("Done.", input_tokens=300_000)]
    run = await talk(project, script, model="claude-sonnet-4-5")
    costs = [reply.usage.estimated_cost_usd for reply in run.replies]
    cached = run.replies[2].usage.cached
    long_context = ((300_000 - cached) * 6 + cached * 0.6 + 10 * 22.5) / 1e6
    assert costs == pytest.approx([0.03 + 0.03 + 0.075, 0.001 + 0.001, long_context])
    assert run.end.usage.estimated_cost_usd == pytest.approx(sum(costs))


@pytest.mark.parametrize("family", ["haiku", "sonnet", "opus", "fable"])
async def test_each_family_has_a_price(project, family):
    assert (await talk(project, ["Hi."], model=family)).end.usage.estimated_cost_usd > 0


async def test_no_total_is_given_when_a_price_is_unknown(project):
    run = await talk(project, [delegate("Help.", model="mine"), "Helped.", "Done."], model="claude-sonnet-4-5")
    assert run.end.usage.estimated_cost_usd is None


def test_run_shows_the_cost_and_looks_it_up_once(project, home, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with MockModel([Say("Hi.", input_tokens=100_000, output_tokens=100)] * 2) as model:
        options = model.options(model="claude-haiku-4-5")
        first = project.cli("run", "Go.", *options)
        model.forget()
        second = project.cli("run", "Go.", *options, "--output-format", "json")
    assert "$0.1005 (estimated)" in first.stderr
    assert json.loads(second.stdout)["usage"]["estimated_cost_usd"] == 0.1005
    assert ("genai_prices" in first.stderr, "genai_prices" in second.stderr) == (True, False)


async def test_a_damaged_cache_is_looked_up_again(project, home):
    await talk(project, ["Hi."], model="claude-haiku-4-5")
    (cached,) = home.glob("**/models/v1/*.json")
    cached.write_bytes(b'{"stamp": \xff')
    assert (await talk(project, ["Hi."], model="claude-haiku-4-5")).end.usage.estimated_cost_usd > 0


@pytest.mark.parametrize(
    ("id", "more", "path"),
    [
        ("gpt-6-astra", {}, "/v1/responses"),
        ("gpt-5.6-sol", {"base_url": "https://api.openai.com/v1/"}, "/v1/responses"),
        ("gpt-5.6-sol", {"extra_body": {"reasoning_effort": "none"}}, "/v1/chat/completions"),
        ("gpt-5.6-sol", {"base_url": "http://127.0.0.1:4000/v1"}, "/v1/chat/completions"),
        ("gpt-5", {}, "/v1/chat/completions"),
    ],
)
async def test_openais_newest_models_get_responses_in_place_of_a_refusal(request_for, monkeypatch, id, more, path):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    assert (await request_for(id=id, **more)).path == path


@pytest.mark.parametrize(
    "id", ["mistral:7b", "gemma:latest", "ft:gpt-4o:acme::x", "meta/llama:free", "llama3:instruct", "arn:aws:bedrock:x"]
)
def test_other_ids_with_a_colon_are_not_taken_for_pydantic_ais(id):
    assert resolve_model(ModelSettings(id=id), SearchSettings()).format != "pydantic-ai"


@pytest.mark.parametrize(
    ("format", "path", "headers"),
    [
        ("anthropic", "/v1/messages", {"x-team": "a: b", "anthropic-beta": "x", "openai-project": None}),
        ("openai-chat", "/v1/chat/completions", {"openai-organization": "o", "openai-project": "p", "x-team": "c"}),
    ],
)
async def test_the_query_and_the_headers_go_as_the_sdks_send_them(project, monkeypatch, format, path, headers):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: a: b\r\n\nanthropic-beta:x")
    for name, value in {"CUSTOM_HEADERS": "X-Team: c", "ORG_ID": "o", "PROJECT_ID": "p"}.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    async with running(project, ["Hi."], format=format) as run:
        await run(base_url=f"{run.model.url(format)}/?api-version=2026-01-01")
    (request,) = run.model.requests
    assert request.path == f"{path}?api-version=2026-01-01"
    assert {name: request.headers.get(name) for name in headers} == headers


@pytest.mark.parametrize(
    ("key", "settings", "is_sent"),
    [
        ("sk-proj-1", {}, True),
        ("sk-proj-1", {"base_url": "http://localhost:1/v1"}, True),
        ("sk-proj-1", {"base_url": "https://other.example/v1"}, False),
        ("sk-proj-1", {"base_url": "https://other.example/v1", "api_key_env": "OPENAI_API_KEY"}, True),
        ("sk-or-1", {"base_url": "https://other.example/v1"}, True),
    ],
)
async def test_a_key_that_openai_issued_goes_to_no_other_host_unasked(request_for, monkeypatch, key, settings, is_sent):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    assert ("authorization" in (await request_for(id="gpt-5", **settings)).headers) == is_sent


async def test_each_request_is_a_span_with_its_tokens(project):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from capgraph.integrations.otel import Spans
    from tests.support.models import Fault

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    script = [Fault(529), Fault(413), Say("Notes.", input_tokens=5), Say("Done.", input_tokens=7)]
    async with running(project, script) as run:
        run.session.listen(Spans(provider))
        await run()
    *requests, agent = exporter.get_finished_spans()
    assert [span.attributes.get("gen_ai.usage.input_tokens") for span in requests] == [None, None, 5, 7]
    assert [span.status.is_ok for span in requests] == [False, False, True, True]
    assert [(span.name, span.parent) for span in requests] == [("chat claude-opus-5-5", agent.context)] * 4
    assert all(agent.start_time < span.start_time < span.end_time for span in requests)
