import asyncio
import json

import pytest

from capgraph.core.messages import Image, Text
from capgraph.core.ports import ToolError
from tests.support.pools import call, context, names, running, status
from tests.support.servers import ServerLog, config, until

generations = pytest.mark.parametrize("protocol", ["legacy", "modern"])


@pytest.mark.parametrize("protocol", ["legacy", "modern", "silent", "brittle"])
async def test_every_kind_of_server_is_greeted_well_within_ten_seconds(protocol):
    async with running(config("s", protocol=protocol, connect_timeout=8)) as pool:
        assert (await call(pool, "mcp__s__echo", text="你好")).text == "你好"


@generations
async def test_a_slow_starter_gets_both_greetings_and_still_connects(protocol):
    async with running(config("s", protocol=protocol, delay=0.7)) as pool:
        assert (await call(pool, "mcp__s__echo", text="late")).text == "late"


async def test_protocol_versions():
    async with running(config("old", version="2024-11-05"), config("odd", version="1999-01-01")) as pool:
        assert names(pool) == ["mcp__old__echo"]
        assert "1999-01-01" in status(pool, "odd").detail


@generations
async def test_results(protocol):
    async with running(config("s", ["image", "structured", "fail", "refuse"], protocol=protocol)) as pool:
        assert (await call(pool, "mcp__s__image")).content[0].media_type == "image/png"
        assert (await call(pool, "mcp__s__structured", n=[1])).structured == {"n": [1]}
        assert (await call(pool, "mcp__s__fail")).is_error
        with pytest.raises(ToolError, match="Server s answered with error -32602: it was refused"):
            await call(pool, "mcp__s__refuse")


@pytest.mark.parametrize(
    ("result", "content"),
    [
        ({}, ()),
        ({"content": "bare"}, (Text("bare"),)),
        ({"content": [], "structuredContent": [1]}, (Text("[1]"),)),
        ({"content": ["2 rows"], "structuredContent": {"rows": [1, 2]}}, (Text("2 rows"), Text('{"rows":[1,2]}'))),
        ({"content": ['{ "a": 1, "b": 2 }'], "structuredContent": {"b": 2, "a": 1}}, (Text('{ "a": 1, "b": 2 }'),)),
        ({"content": ["sunny"], "structuredContent": {"result": "sunny"}}, (Text("sunny"),)),
        ({"content": ["1", "2"], "structuredContent": {"result": [1, 2]}}, (Text("1"), Text("2"))),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": "t"}}]}, (Text("[resource a:b]\nt"),)),
        (
            {"content": [{"type": "resource", "resource": {"blob": "AA", "mimeType": "image/gif"}}]},
            (Image("image/gif", "AA"),),
        ),
        ({"content": [{"type": "resource_link", "uri": "a:b", "name": "n"}]}, (Text("[link to resource a:b] n"),)),
        (
            {"content": [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}]},
            (Text("[audio: about 3 bytes of audio/wav, not shown]"),),
        ),
        ({"content": [{"type": "text", "text": 5}, None]}, (Text('{"type":"text","text":5}'), Text("null"))),
    ],
)
async def test_any_content_becomes_something_a_model_can_read(result, content):
    async with running(config("a", ["reply"])) as pool:
        assert (await call(pool, "mcp__a__reply", result=result)).content == content


@generations
async def test_progress_arrives_in_order_before_the_result(protocol):
    reports = []
    async with running(config("s", ["progress"], protocol=protocol)) as pool:
        await call(pool, "mcp__s__progress", context(progress=lambda *report: reports.append(report)), steps=2)
        assert reports == [("step 1", 1, 2), ("step 2", 2, 2)]


async def test_calls_overlap_and_each_gets_its_own_answer():
    async with running(config("s", ["echo", "hang"])) as pool:
        stuck = asyncio.create_task(call(pool, "mcp__s__hang"))
        results = await asyncio.gather(*(call(pool, "mcp__s__echo", text=str(n)) for n in range(200)))
        assert [result.text for result in results] == [str(n) for n in range(200)]
    with pytest.raises(ToolError, match="was stopped"):
        await stuck


@generations
async def test_the_server_is_told_of_a_cancellation_and_of_a_timeout(protocol, tmp_path):
    log = ServerLog(tmp_path / "log")
    async with running(config("s", ["hang"], protocol=protocol, log=log, call_timeout=0.05)) as pool:
        with pytest.raises(ToolError, match=r"did not answer within 0\.05 s"):
            await call(pool, "mcp__s__hang")
        task = asyncio.create_task(call(pool, "mcp__s__hang"))
        await asyncio.sleep(0)
        task.cancel()
    assert [event["id"] for event in log.events("cancelled")] == [event["id"] for event in log.events("call")]
    assert len(log.calls) == 2
    assert not log.alive


@generations
async def test_elicitation_reaches_the_elicitor_or_is_declined(protocol):
    async def elicitor(params):
        return {"action": "accept", "content": {"name": params["message"]}}

    async with running(config("s", ["elicit"], protocol=protocol)) as pool:
        answered = await call(pool, "mcp__s__elicit", context(elicitor))
        assert json.loads(answered.text) == {"action": "accept", "content": {"name": "What is your name?"}}
        assert json.loads((await call(pool, "mcp__s__elicit")).text) == {"action": "decline"}


@pytest.mark.parametrize(("protocol", "action"), [("legacy", "decline"), ("modern", "accept")])
async def test_a_question_never_goes_to_another_caller(protocol, action, tmp_path):
    async def bystander(params):
        return {"action": "cancel"}

    async def caller(params):
        return {"action": "accept"}

    log = ServerLog(tmp_path / "log")
    async with running(config("s", ["hang", "elicit"], protocol=protocol, log=log)) as pool:
        other = asyncio.create_task(call(pool, "mcp__s__hang", context(bystander)))
        await until(lambda: log.calls)
        assert json.loads((await call(pool, "mcp__s__elicit", context(caller))).text) == {"action": action}
        other.cancel()


@generations
async def test_cancelling_a_call_withdraws_its_question(protocol):
    asked, withdrawn = asyncio.Event(), asyncio.Event()

    async def elicitor(params):
        asked.set()
        try:
            await asyncio.Event().wait()
        finally:
            withdrawn.set()

    async with running(config("s", ["elicit"], protocol=protocol)) as pool:
        task = asyncio.create_task(call(pool, "mcp__s__elicit", context(elicitor)))
        await asked.wait()
        task.cancel()
        await until(withdrawn.is_set)


async def test_a_server_that_never_stops_asking_is_cut_off():
    again = {"resultType": "input_required", "inputRequests": {"q": {"method": "elicitation/create"}}}
    sampling = {"resultType": "input_required", "inputRequests": {"q": {"method": "sampling/createMessage"}}}
    async with running(config("s", ["reply"], protocol="modern")) as pool:
        with pytest.raises(ToolError, match="more than 10 times"):
            await call(pool, "mcp__s__reply", result=again)
        with pytest.raises(ToolError, match="sampling/createMessage"):
            await call(pool, "mcp__s__reply", result=sampling)


@pytest.mark.parametrize("junk", ["starting up\n", "no newline ", '{"level": "info", "id": 1}', '\x1b[2K{"id": [', '"'])
async def test_junk_costs_nothing(junk):
    async with running(config("s", junk=junk)) as pool:
        assert (await call(pool, "mcp__s__echo", text="through")).text == "through"


async def test_floods_and_large_messages():
    async with running(config("s", ["flood", "big", "echo"])) as pool:
        assert (await call(pool, "mcp__s__flood")).text == "flooded"
        assert len(pool.output("s")) < 20_000
        assert len((await call(pool, "mcp__s__big", size=50_000_000)).text) == 50_000_000
        with pytest.raises(ToolError, match="limit of 64 MB"):
            await call(pool, "mcp__s__big", size=70_000_000)
        with pytest.raises(ToolError, match="limit of 64 MB"):
            await call(pool, "mcp__s__echo", text="x" * 70_000_000)
        assert (await call(pool, "mcp__s__echo", text="well")).text == "well"


async def test_a_result_of_an_unknown_type_is_an_error():
    async with running(config("s", ["reply"], protocol="modern")) as pool:
        with pytest.raises(ToolError, match="type 'task', which capgraph does not know"):
            await call(pool, "mcp__s__reply", result={"resultType": "task"})


@pytest.mark.parametrize("protocol", ["legacy", "modern"])
async def test_a_silent_call_has_a_deadline_which_a_question_to_a_person_stops(protocol, monkeypatch):
    async def slow_person(question):
        await asyncio.sleep(1.1)
        return {"action": "accept"}

    monkeypatch.setattr("capgraph.mcp.client.SILENCE_SECONDS", 1)
    async with running(*(config(name, ["hang", "elicit"], protocol=protocol) for name in "ab")) as pool:
        asked = asyncio.create_task(call(pool, "mcp__a__elicit", using=context(slow_person)))
        with pytest.raises(ToolError, match=r"did not answer within 1 s.*call_timeout"):
            await call(pool, "mcp__b__hang")
        assert "accept" in (await asked).text
