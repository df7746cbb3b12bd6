"""The loop on models of Pydantic AI: its real Google and Bedrock classes against the mock, and its test models."""

import json
import sys
from contextlib import asynccontextmanager

import pytest
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from capgraph import CapgraphError, Policy, Session, events, tool
from tests.providers.talking import last_event, stream, talk
from tests.support.images import picture
from tests.support.models import Fault, MockModel, Say, call
from tests.support.runs import delegate, running

NAMES = {"google": "google:gemini-3-flash-preview", "bedrock": "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"}
both = pytest.mark.parametrize("cloud", NAMES)
READ = call("Read", file_path="a.txt")


@pytest.fixture(autouse=True)
def made_up_credentials(monkeypatch):
    variables = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_DEFAULT_REGION": "us-east-1"}
    variables |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1", "GOOGLE_API_KEY": "made-up"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@asynccontextmanager
async def on(cloud, project, script, **options):
    async with running(project, script, mode="bypassPermissions", **options) as run:
        where = {"model": NAMES[cloud], "base_url": run.model.url()}
        run.stream = lambda prompt, **more: run.agent.run(prompt, **where | more)
        yield run


@tool(defer=True)
def forecast(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}."


@both
async def test_a_deferred_tool_is_found_and_called_and_thinking_goes_back(project, cloud):
    project.write("a.png", picture((50, 9000)))
    calls = [call("forecast", city="Oslo"), READ, call("Read", file_path="a.png")]
    script = [call("ToolSearch", query="weather"), ["Let me look.", *calls], "It rains."]
    async with on(cloud, project, script, tools=[forecast]) as run:
        end = await run()
    first, _, last = run.model.requests
    assert ("forecast" in first.tools, "forecast" in first.text, "forecast" in last.tools) == (False, True, True)
    assert [result.is_error for result in last.results] == [False, True, False]
    assert ("Rain in Oslo." in last.results[0].text, last.thinking, last.image_sizes) == (True, 2, [(11, 2000)])
    assert (end.text, last.system == first.system != "") == ("It rains.", True)
    assert [event.text for event in run.of(events.TextDelta)][-2:] == ["It r", "ains."]
    assert (end.usage.output, end.usage.estimated_cost_usd > 0) == (30, True)


@both
async def test_a_subagent_runs_on_the_same_provider_whatever_model_is_asked_for(project, cloud):
    script = {"Start.": [delegate("One.", model="haiku"), delegate("Two.", model="groq:other"), "Done."]}
    async with on(cloud, project, script | {"One.": [READ, "First."], "Two.": ["Second."]}) as run:
        assert (await run()).text == "Done."
    assert run.requests("One.")[0].model == NAMES[cloud].partition(":")[2]
    assert "Second." in run.results()[-1].text


@both
async def test_overflow_is_compacted_and_overload_is_retried(project, cloud):
    full = {"google": "The input token count (9) exceeds the maximum number of tokens allowed (8)."}
    script = [
        READ,
        Fault(429),
        Fault(400, full.get(cloud, "Input is too long for requested model.")),
        "Notes.",
        "Done.",
    ]
    async with on(cloud, project, script) as run:
        assert (await run()).text == "Done."
    assert (len(run.of(events.Compacted)), len(run.of(events.Retrying))) == (1, 1)
    assert "Notes." in run.model.requests[-1].text


@both
async def test_endings_and_refused_images_are_handled_as_for_any_model(project, cloud):
    project.write("a.png", picture())
    failed = Say("Half", stop={"google": "MALFORMED_FUNCTION_CALL", "bedrock": "malformed_model_output"}[cloud])
    script = [call("Read", file_path="a.png"), Fault(400, "Unable to process input image."), Say(stop="length")]
    async with on(cloud, project, [*script, failed, Say("One, ", stop="length"), "two.", Say(stop="refusal")]) as run:
        assert (await run()).text == "One, two."
        assert (await run("More.")).outcome == "error"
    assert run.model.requests[-1].images == 0


async def test_a_conversation_resumes_by_name_and_moves_between_providers(project):
    async with on("google", project, [READ, "One.", "Two.", "Three.", "Four."]) as run:
        await run()
        await run.agent.aclose()
        run.agent = await run.session.resume(run.agent.conversation_id)
        assert [event async for event in run.agent.run("More.")][-1].text == "Two."
        await run("More.", model=NAMES["bedrock"])
        await run("More.", model="claude-opus-5-5")
    seen = [(request.format, request.turn, request.thinking) for request in run.model.requests[2:]]
    assert seen == [("google", 2, 1), ("bedrock", 3, 0), ("anthropic", 4, 0)]


async def test_a_model_object_is_used_as_given_and_must_be_given_again(project):
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    with MockModel([delegate("Help."), "Helped.", "Done.", "Again."]) as mock:
        model = GoogleModel("gemini-3-flash-preview", provider=GoogleProvider(api_key="mine", base_url=mock.url()))
        async with Session.from_project(project) as session:
            async with await session.agent() as agent:
                assert [event async for event in agent.run("Go.", model=model)][-1].text == "Done."
            agent = await session.resume(agent.conversation_id)
            with pytest.raises(CapgraphError, match="Give the model again"):
                await anext(agent.run("More."))
            assert [event async for event in agent.run("More.", model=model)][-1].text == "Again."
    assert {request.headers["x-goog-api-key"] for request in mock.requests} == {"mine"}


async def test_a_function_model_tests_a_policy_with_no_server(project):
    def model(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("Bash", {"command": "rm a"})])
        return ModelResponse([TextPart(messages[-1].parts[0].outcome)])

    async with Session.from_project(project, policy=Policy(deny=["Bash(rm *)"])) as session:
        end = [event async for event in (await session.agent()).run("Go.", model=FunctionModel(model))][-1]
    assert (end.outcome, end.text, len(end.refused)) == ("done", "failed", 1)


async def test_its_test_model_runs_by_object_and_by_name(project):
    assert (await last_event(project, model=TestModel(call_tools=["Glob"], custom_output_text="Hi."))).text == "Hi."
    project.write("capgraph.toml", '[permissions]\ndeny = ["*"]')
    assert (await last_event(project, model="test")).outcome == "done"


def test_run_takes_a_name(project):
    with MockModel([READ, "Done."]) as mock:
        done = project.cli(
            "run", "Go.", "--model", NAMES["google"], "--base-url", mock.url(), "--output-format", "json"
        )
    assert json.loads(done.stdout)["result"] == "Done."


@pytest.mark.parametrize(
    ("model", "message"), [("gogle:gemini", "Unknown model"), ("google:gemini", "GOOGLE_API_KEY"), (7, "not a int")]
)
async def test_a_model_that_cannot_be_used_says_why(project, monkeypatch, model, message):
    for name in ("GOOGLE_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(CapgraphError, match=message):
        await last_event(project, model=model)


async def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "capgraph.providers.pydantic_ai", raising=False)
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    with pytest.raises(CapgraphError, match=r"pip install '\.\[pydantic-ai\]'"):
        await last_event(project, model=NAMES["google"])


async def test_a_fallback_model_moves_on_from_one_that_fails(project):
    from pydantic_ai.exceptions import ModelHTTPError
    from pydantic_ai.models.fallback import FallbackModel

    def down(messages, info):
        raise ModelHTTPError(503, "down")

    model = FallbackModel(FunctionModel(down), TestModel(call_tools=[], custom_output_text="Hi."))
    assert (await last_event(project, model=model)).text == "Hi."
    assert (await last_event(project, model=FallbackModel(FunctionModel(down)))).outcome == "error"


async def test_an_ending_that_pydantic_ai_does_not_know_is_no_answer(project):
    half = {"candidates": [{"content": {"role": "model", "parts": [{"text": "Half"}]}, "finishReason": "OTHER"}]}
    async with on("google", project, [stream(half), "Whole."]) as run:
        assert (await run()).text == "Whole."


async def test_the_test_model_reaches_no_provider_whose_key_is_set(project, monkeypatch):
    with MockModel(["From the provider."]) as provider:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url())
        async with Session(tools=[], builtins=False) as session:
            end = [event async for event in (await session.agent()).run("Go.", model="test")][-1]
    assert (end.outcome, provider.requests) == ("done", [])


async def test_azure_takes_a_base_url_and_its_sdk_adds_no_retries(project):
    run = await talk(project, [Fault(500), "Hi."], "openai-chat", model="azure:mine", provider=None, api_key="made-up")
    assert (run.end.text, len(run.of(events.Retrying))) == ("Hi.", 1)


async def test_ollama_is_warned_of_and_costs_nothing(project):
    run = await talk(project, ["Hi."], "openai-chat", model="ollama:gpt-oss:20b", provider=None)
    assert ("OLLAMA_CONTEXT_LENGTH" in run.warnings, run.end.usage.estimated_cost_usd) == (True, None)
    project.write("capgraph.toml", '[model.abilities."ollama:*"]\ncontext_window = 64000')
    assert not (await talk(project, ["Hi."], "openai-chat", model="ollama:gpt-oss:20b", provider=None)).warnings


async def test_a_stream_that_breaks_midway_is_costed(project):
    async def breaking(messages, info):
        yield "The first half"
        raise OSError("the line went dead")

    end = await last_event(project, model=FunctionModel(stream_function=breaking))
    assert "the line went dead" in end.text
    assert end.usage.input > 0 and end.usage.output > 0
