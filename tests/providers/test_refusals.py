"""Replies that do not end well, and requests that are refused."""

import json

import pytest

from capgraph import events, tool
from tests.providers.talking import delta, failure, stream, talk
from tests.support.models import FORMATS, Fault, Say, call
from tests.support.runs import running

every_format = pytest.mark.parametrize("format", FORMATS)
READ = call("Read", file_path="a.txt")


@pytest.mark.parametrize(
    ("format", "reason"),
    [
        ("openai-chat", "error"),
        ("openai-chat", "insufficient_system_resource"),
        ("openai-chat", "MALFORMED_FUNCTION_CALL"),
        ("openai-responses", "interrupted"),
        ("anthropic", "server_timeout"),
    ],
)
async def test_a_failed_generation_is_retried_and_then_an_error(project, format, reason):
    half = Say("Half an", [READ], stop=reason)
    async with running(project, [half, "Whole.", *[half] * 6], format=format) as run:
        assert (await run()).text == "Whole."
        failed = await run("More.")
    assert (failed.outcome, reason in failed.text, run.of(events.CallStarted)) == ("error", True, [])


@every_format
async def test_a_filtered_reply_is_an_error(project, format):
    end = (await talk(project, [Say("Half an", stop="refusal")], format)).end
    assert (end.outcome, "declined" in end.text) == ("error", True)


@every_format
async def test_a_reply_that_is_cut_off_is_continued(project, format):
    script = [["Looking.", READ], Say(stop="length"), Say("The first ", stop="length"), "and the rest."]
    run = await talk(project, script, format)
    assert (run.end.outcome, run.end.text) == ("done", "The first and the rest.")
    assert "cut off" in run.model.requests[-1].notices[-1]


async def test_a_model_that_only_thinks_ends_at_a_limit_without_its_earlier_text(project):
    end = (await talk(project, [["Looking.", READ], *[Say(stop="length")] * 4])).end
    assert (end.outcome, "Looking" in end.text) == ("limit", False)


def openrouter(raw, code=400):
    return {"error": {"message": "Provider returned error", "code": code, "metadata": {"raw": json.dumps(raw)}}}


GEMINI = "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)."


@pytest.mark.parametrize(
    "answer",
    [
        Fault(400, "Invalid request: Your request exceeded model token limit: 262144"),
        Fault(400, "InternalError.Algo.InvalidParameter: Range of input length should be [1, 129024]"),
        failure(400, [{"error": {"code": 400, "message": GEMINI, "status": "INVALID_ARGUMENT"}}]),
        Fault(400, "Please reduce the length of the messages or completion."),
        failure(400, {"error": "prompt too long; exceeded max context length by 100 tokens"}),
        Fault(400, "the input length exceeds the context length"),
        Fault(400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
        Fault(400, "The input (210000 tokens) is longer than the model's context length (200000 tokens)."),
        failure(400, openrouter({"error": {"message": "prompt is too long: 9 tokens > 8 maximum"}})),
        stream(openrouter({"error": {"message": GEMINI}})),
        Fault(500, "Context size has been exceeded."),
        Fault(429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 40000."),
        Fault(422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8192."),
        Fault(400, "The decoder prompt (length 9000) is longer than the maximum model length of 8192."),
        Fault(400, "However, the model is loaded with context length of only 4096 tokens, which is not enough."),
    ],
)
async def test_an_overflow_in_any_providers_words_is_compacted(project, answer):
    run = await talk(project, [answer, "Notes.", "Done."], "openai-chat")
    assert (run.end.text, len(run.of(events.Compacted))) == ("Done.", 1)


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        (failure(400, openrouter({"error": {"message": "temperature is out of range"}})), "temperature is out of"),
        (stream(delta(content="Hi"), {"error": {"code": 402, "message": "Add funds."}}), "credit"),
        (stream({"choices": [{"delta": {}, "error": {"code": "401", "message": "No."}}]}), "check the key"),
        (stream({"error": {"status": "UNAUTHENTICATED", "message": "No."}}), "check the key"),
        (stream({"error": {"code": "bio_policy", "message": "No."}}), "bio_policy"),
        (stream({"error": {"code": "data_residency_mismatch", "message": "No."}}), "data_residency"),
        (stream(delta("guardrail_intervened", content="Half")), "declined"),
        (failure(429, {"error": {"type": "exceeded_current_quota_error", "message": "Suspended."}}), "credit"),
        (Fault(400, "Your credit balance is too low to access the API."), "credit"),
        (
            Fault(400, "Function tools with reasoning_effort are not supported. Use /v1/responses."),
            "--provider openai)",
        ),
    ],
)
async def test_a_lasting_error_is_not_retried_and_shows_its_cause(project, answer, shown):
    end = (await talk(project, [answer], "openai-chat")).end
    assert (end.outcome, shown in end.text) == ("error", True)


async def test_a_call_that_the_provider_cannot_parse_is_sampled_again(project):
    error = {
        "error": {"message": "Failed to call a function.", "type": "invalid_request_error", "code": "tool_use_failed"}
    }
    run = await talk(project, [failure(400, error), stream(error), "Done."], "openai-chat")
    assert (run.end.text, len(run.of(events.Retrying)), run.warnings) == ("Done.", 2, "")


@every_format
async def test_a_failed_generation_is_paid_for(project, format):
    script = [Say("Half", stop="error", input_tokens=1_000), Say("Whole.", input_tokens=1_000)]
    run = await talk(project, script, format, model="claude-haiku-4-5")
    (failed,), (whole,) = run.of(events.RequestFailed), run.replies
    assert (run.end.usage.input, run.end.usage) == (2_000, failed.request.usage + whole.usage)
    assert run.end.usage.estimated_cost_usd > whole.usage.estimated_cost_usd


async def test_a_history_that_the_servers_template_refuses_is_summarised(project):
    refusal = Fault(500, "Jinja Exception: Conversation roles must alternate user/assistant/user/assistant/...")
    run = await talk(project, [READ, refusal, "Notes.", "Done."], "openai-chat")
    assert (run.end.text, "a summary is to replace it" in run.warnings) == ("Done.", True)


async def test_a_rate_limit_that_speaks_of_tokens_is_no_overflow(project):
    run = await talk(project, [Fault(429, "Too many tokens, please wait before trying again."), "Done."])
    assert (run.end.text, run.of(events.Compacted)) == ("Done.", [])


@pytest.mark.parametrize("format", ["anthropic", "openai-responses"])
async def test_thinking_that_is_refused_is_left_out(project, format):
    refusal = Fault(400, "Invalid `signature` in `thinking` block")
    run = await talk(project, [READ, refusal, READ, "Done."], format)
    assert [request.thinking for request in run.model.requests] == [0, 1, 0, 1]
    assert (run.end.text, "without the model's earlier thinking" in run.warnings) == ("Done.", True)


async def test_a_result_that_a_filter_refuses_is_withheld(project):
    project.write("a.txt", "forbidden words")
    run = await talk(
        project,
        lambda request: (
            Fault(400, "Content Exists Risk") if "forbidden" in request.text else [READ, "Done."][request.turn]
        ),
        "openai-chat",
    )
    assert (run.end.text, "without the latest tool results" in run.warnings) == ("Done.", True)
    assert "left out" in run.model.requests[-1].result.text


async def test_withheld_text_stays_out_of_a_summary_and_is_withheld_from_the_next_model_too(project):
    def script(request):
        if "forbidden" in request.text:
            return Fault(400, "Content Exists Risk")
        if not request.tools:
            return "Notes."
        if request.prompt == "Overflow." and request.turn:
            return Fault(413)
        return READ if (request.prompt, request.turn) == ("Start.", 0) else "Done."

    project.write("a.txt", "forbidden words")
    async with running(project, script, format="openai-chat") as run:
        ends = [await run(), await run("More.", model="another"), await run("Overflow.", model="another")]
    assert ([end.text for end in ends], len(run.of(events.Compacted))) == (["Done."] * 3, 1)


async def test_a_refused_prompt_fails_its_own_run_and_no_later_one(project):
    async with running(project, lambda request: Fault(400, "No.") if "forbidden" in request.text else "Fine.") as run:
        outcomes = [(await run(prompt)).outcome for prompt in ("Hello.", "forbidden", "Something else.")]
    assert outcomes == ["done", "error", "done"]
    assert (run.model.requests[-1].prompts[0], run.model.requests[-1].turn) == ("Hello.", 1)


async def test_a_history_that_nothing_mends_is_summarised(project):
    def script(request):
        if request.all_results:
            return Fault(400, "messages.2: this is wrong in some new way")
        return "Notes." if not request.tools else "Done." if "Notes." in request.text else READ

    run = await talk(project, script)
    assert (run.end.text, len(run.of(events.Compacted)), "a summary" in run.warnings) == ("Done.", 1, True)


async def test_a_refusal_that_is_not_the_historys_fault_costs_none_of_it(project):
    project.write("a.txt", "precious")
    broken = []
    async with running(project, lambda request: broken[0] if broken else "Done." if request.turn else READ) as run:
        await run()
        broken.append(Fault(400, "temperature: out of range"))
        assert [(await run(prompt)).outcome for prompt in ("One.", "Two.")] == ["error", "error"]
        broken.clear()
        await run("Three.")
    last = run.model.requests[-1]
    assert (last.prompts, "precious" in last.text) == (["Start.", "One.", "Two.", "Three."], True)
    assert not run.of(events.Compacted)


EMAIL = r"^(?!\.)[\p{L}.]+@example\.com$"
AWKWARD = {
    "$defs": {"node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}},
    "properties": {
        "to": {"type": "string", "pattern": EMAIL},
        "count": {"type": ["integer", "null"], "exclusiveMinimum": 0},
        "pair": {"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}]},
        "kind": {"oneOf": [{"const": "a"}, {"enum": [1, 2]}, {"type": "null"}]},
        "tree": {"allOf": [{"$ref": "#/$defs/node"}], "description": "A list."},
    },
    "required": ["to"],
    "additionalProperties": False,
}


def sender(defer=False):
    return tool(lambda **_: "Sent.", name="send", description="Sends.", schema=AWKWARD, defer=defer)


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize(
    ("format", "model"),
    [("openai-responses", "gpt-5.6-sol"), ("openai-chat", "gpt-5"), ("openai-chat", "google/gemini-3-pro")],
)
async def test_a_schema_is_fitted_for_the_model_and_calls_are_held_to_the_original(project, format, model, defer):
    calls = [
        call("send", to=".x@example.com"),
        call("send", to="é@example.com", count=0),
        call("send", to="é@example.com"),
    ]
    script = [call("ToolSearch", query="select:send"), calls, "Done."]
    async with running(project, script, format=format, tools=[sender(defer)], mode="bypassPermissions") as run:
        await run(model=model)
    last = run.model.requests[-1]
    assert [result.is_error for result in last.results] == [True, True, False]
    assert EMAIL in last.schemas["send"]["properties"]["to"]["description"]


@pytest.mark.parametrize(
    ("format", "refusal"),
    [
        *(
            (each, Fault(400, "tools.function.parameters is not a valid moonshot flavored json schema"))
            for each in FORMATS
        ),
        ("openai-chat", Fault(400, "Unsupported keyword '$defs' in tools[3]")),
        ("openai-chat", Fault(400, "Invalid API parameter, please check the documentation.")),
        ("openai-chat", Fault(500, "JSON schema conversion failed")),
    ],
)
async def test_a_schema_that_is_refused_all_the_same_is_simplified(project, format, refusal):
    def script(request):
        if "$defs" in request.schemas.get("send", ()):
            return refusal
        return [call("ToolSearch", query="select:send"), call("send", to="a@example.com"), "Done."][request.turn]

    async with running(project, script, format=format, tools=[sender(defer=True)], mode="bypassPermissions") as run:
        assert (await run()).text == "Done."
    assert (len(run.model.requests), run.model.requests[-1].result.text) == (4, "Sent.")
    assert "simpler tool schemas" in run.of(events.Warned)[0].message
