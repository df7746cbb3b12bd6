import asyncio
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from capgraph.core.events import CallFinished, CallProgress, CallStarted
from capgraph.core.messages import Image, Text, ToolCall, ToolResult
from capgraph.core.tools import ServerStatus
from capgraph.executor import prepare
from capgraph.executor.context import view_of
from capgraph.policy.policy import Policy
from tests.support.judging import ROUNDS


@pytest.mark.spec("R01")
async def test_a_removed_tool_looks_like_one_that_never_was(bench):
    unknown = await bench.call("purge")
    tool = bench.add("purge")
    bench.states["purge"] = "removed"
    assert (await bench.call("purge")).result == unknown.result
    assert (await bench.call("CallTool", name="purge")).result == unknown.result
    assert "purge?" not in (await bench.call("purg")).result.text
    assert unknown.result.is_error and not tool.received


@pytest.mark.spec("R01")
async def test_a_call_is_resolved_against_the_graph_that_was_sent(bench):
    sent = bench.graph
    late = bench.add("late")
    [outcome] = await bench.run(("late", {}), graph=sent)
    assert outcome.result.is_error and not late.received


@pytest.mark.spec("R41")
async def test_a_deferred_tool_is_told_how_to_load(bench):
    tool = bench.add("later")
    bench.states["later"] = "deferred"
    assert "select:later" in (await bench.call("later")).result.text
    assert not tool.received


async def test_a_call_is_told_that_its_server_is_gone(bench):
    bench.add("mcp__cal__add", server="cal", raw_name="add")
    sent = bench.graph
    del bench.tools["mcp__cal__add"]
    bench.servers = (ServerStatus("cal", "failed"),)
    for graph in (sent, bench.graph):
        [outcome] = await bench.run(("mcp__cal__add", {}), graph=graph)
        assert "its server, cal, is gone" in outcome.result.text


async def test_a_dispatched_call_is_judged_as_the_call_inside(bench):
    tool = bench.add("query")
    bench.policy = Policy(deny=["query(table:users)"])
    assert (await bench.call("CallTool", name="query", arguments={"table": "users"})).decision.verdict == "deny"
    assert (await bench.call("CallTool", name="query", arguments=[1])).result.is_error
    await bench.call("CallTool", name="query", arguments='{"table": "logs"}')
    assert tool.received == [{"table": "logs"}]


@pytest.mark.spec("R45")
async def test_what_is_authorised_is_the_normalised_input(bench):
    tool = bench.add("query")
    tool.normalise = lambda arguments, context: {"table": arguments["table"].lower()}
    bench.policy = Policy(deny=["query(table:users)"])
    assert (await bench.call("query", table="USERS")).decision.verdict == "deny"
    await bench.call("query", table="LOGS")
    assert tool.received == [{"table": "logs"}]


@pytest.mark.spec("R45")
async def test_invalid_input_never_runs(bench):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tool = bench.add("count", schema=schema)
    outcome = await bench.call("count", n="x" * 10_000)
    assert re.fullmatch(r'Invalid input for count: n: "x.{100,320} is not of type "integer"', outcome.result.text)
    assert "required" in (await bench.call("count")).result.text
    [cut] = await bench.executor.run(bench, bench.graph, [ToolCall("c", "count", malformed='{"n": ')])
    assert "complete JSON object" in cut.result.text
    assert not tool.received
    bench.add("count", schema=schema | {"required": []})
    assert not (await bench.call("count")).result.is_error


async def test_a_reference_outside_the_schema_is_never_fetched(bench, project):
    requests = []
    async with await asyncio.start_server(lambda *streams: requests.append(streams), "127.0.0.1", 0) as server:
        remote = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/schema.json"
        for reference in (remote, project.write("schema.json", {"type": "object"}).as_uri()):
            bench.add("remote", schema={"$ref": reference})
            assert "schema is unusable" in (await bench.call("remote")).result.text
        await asyncio.sleep(0.01)
    assert not requests


async def test_an_unknown_dialect_still_validates(bench):
    bench.add("odd", schema={"$schema": "urn:example:dialect", "type": "object", "required": ["a"]})
    assert [(await bench.call("odd", **given)).result.is_error for given in ({"a": 1}, {})] == [False, True]


def test_check_needs_only_the_fields_that_bear_on_the_verdict(bench):
    def check(tool, arguments):
        return prepare.check(view_of(bench, bench.graph), tool, arguments)

    assert check("Write", {"file_path": "a"}).verdict == "ask"
    assert check("Read", {"file_path": "a", "limit": 3}).verdict == "allow"
    for bad in ({"file_path": 5}, {}, {"file_path": "a", "limit": "many"}):
        assert str(check("Read", bad)).startswith("deny: Read: Invalid input")


def test_deciding_imports_no_event_loop():
    code = "import sys, capgraph.session, capgraph.executor.approvals; print('asyncio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.spec("R46")
async def test_concurrency_goes_by_input_and_is_bounded(bench):
    running, crowds = set(), {}

    async def work(arguments, context):
        running.add(arguments["n"])
        for _ in range(3):
            await asyncio.sleep(0)
            crowds.setdefault(arguments["n"], set()).update(running)
            assert len(running) <= 4
        running.remove(arguments["n"])
        return str(arguments["n"])

    bench.add("work", work)
    outcomes = await bench.run(*(("work", {"n": n, "alone": n == 2}) for n in range(12)))
    assert [outcome.result.text for outcome in outcomes] == [str(n) for n in range(12)]
    assert (crowds[0], crowds[2], crowds[3]) == ({0, 1}, {2}, {3, 4, 5, 6})


@pytest.mark.spec("R46")
async def test_updates_apply_in_call_order_and_outcomes_come_as_they_end(bench):
    second_ended, ended = asyncio.Event(), []

    async def slow(arguments, context):
        await second_ended.wait()
        return ToolResult(found=("first",))

    bench.add("slow", slow)
    bench.add("quick", lambda arguments, context: ToolResult(found=("second",)))
    await bench.run(("slow", {}), ("quick", {}), on_outcome=lambda o: (ended.append(o.call.name), second_ended.set()))
    assert (ended, bench.loaded) == (["quick", "slow"], ["first", "second"])


@pytest.mark.spec("R46")
async def test_each_call_is_judged_by_what_earlier_ones_left(bench):
    bench.policy = Policy(allow=["Write"])
    bench.add("plan", lambda arguments, context: context.switch_mode("plan") or "ok")
    write = ("Write", {"file_path": "a", "content": "x"}), ("Write", {"file_path": "b", "content": "x"})
    outcomes = await bench.run(write[0], ("plan", {}), write[1])
    assert [outcome.decision.verdict for outcome in outcomes] == ["allow", "allow", "deny"]
    assert [path.name for path in bench.root.iterdir()] == ["a"]


@pytest.mark.parametrize("error", [RuntimeError("boom"), SystemExit(3), asyncio.CancelledError(), None])
async def test_a_crashing_tool_costs_only_its_own_call(bench, error):
    def crash(arguments, context):
        if error:
            raise error

    bench.add("crash", crash)
    bench.add("fine")
    outcomes = await bench.run(("crash", {}), ("fine", {}), ("crash", {"alone": True}), ("fine", {}))
    assert [outcome.result.is_error for outcome in outcomes] == [True, False, True, False]


@pytest.mark.spec("R46")
async def test_exactly_one_outcome_a_call_wherever_the_cancel_falls(bench):
    chance, live = random.Random(6), set()

    async def work(arguments, context):
        live.add(context.call_id)
        try:
            for _ in range(arguments["steps"]):
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            if not arguments["stubborn"]:
                raise
        finally:
            live.remove(context.call_id)
        return "done"

    bench.add("work", work)
    for _ in range(100 * ROUNDS):
        calls = [
            ("work", {"steps": chance.randrange(5), "alone": chance.random() < 0.3, "stubborn": chance.random() < 0.3})
            for _ in range(chance.randint(1, 7))
        ]
        heard, bench.events = [], []
        task = asyncio.create_task(bench.run(*calls, on_outcome=heard.append))
        for _ in range(chance.randint(1, 12)):
            await asyncio.sleep(0)
        cancelled = task.cancel()
        await asyncio.wait([task])
        ids = [f"c{number}" for number in range(len(calls))]
        assert (sorted(outcome.call.id for outcome in heard), live, task.cancelled()) == (ids, set(), cancelled)
        for kind in (CallStarted, CallFinished):
            assert sorted(event.call.id for event in bench.events if isinstance(event, kind)) == ids


async def test_progress_reaches_the_agent_and_the_host(bench):
    bench.add("work", lambda arguments, context: context.progress("half", 1, 2) or "ok")
    heard = []
    await bench.run(("work", {}), on_progress=heard.append)
    assert heard == [CallProgress("worker-1", "c0", "half", 1, 2)] == bench.events[1:2]


async def test_a_long_result_goes_to_a_file_that_the_agent_may_read(bench):
    text, image = "a line of output\n" * 3_000_000, Image("image/png", "AAAA")
    bench.add("dump", lambda arguments, context: ToolResult((Text(text[: arguments["size"]]), image)))
    assert len((await bench.call("dump", size=50_000)).result.text) == 50_000
    result = (await bench.call("dump", size=len(text))).result
    path = re.search(r"/\S+\.txt", result.text)[0]
    assert len(result.text) < 10_000 and result.text.startswith("a line of") and image in result.content
    assert result.text.endswith(text[-2_000:])
    assert (Path(path).stat().st_size, Path(path).stat().st_mode & 0o77) == (len(text), 0)
    assert "a line of output" in (await bench.call("Read", file_path=path, limit=1)).result.text


async def test_large_structured_content_goes_to_a_file_too(bench):
    rows = {"rows": list(range(30_000))}
    bench.add("rows", lambda arguments, context: ToolResult((Text("30,000 rows"),), structured=rows))
    result = (await bench.call("rows")).result
    assert result.structured is None and result.text.startswith("30,000 rows")
    assert json.loads(Path(re.search(r"/\S+\.json", result.text)[0]).read_text()) == rows


async def test_a_result_is_always_valid_unicode(bench):
    bench.add("odd", lambda arguments, context: "中\udcff")
    assert (await bench.call("odd")).result.text == "中?"


@pytest.mark.parametrize("listed", ["deny", "ask"])
async def test_searches_withhold_what_a_read_rule_covers(bench, project, listed):
    project.write("hr/pay.csv", "needle")
    project.write("sales/q1.csv", "needle")
    bench.policy = Policy(**{listed: ["Read(hr/**)"]})
    for outcome in await bench.run(("Glob", {"pattern": "**/*.csv"}), ("Grep", {"pattern": "needle"})):
        assert "q1.csv" in outcome.result.text and "withheld" in outcome.result.text
        assert "pay" not in outcome.result.text


async def test_old_result_files_are_removed(bench):
    bench.add("dump", lambda arguments, context: "x" * 60_000)

    async def saved():
        return Path(re.search(r"/\S+\.txt", (await bench.call("dump")).result.text)[0])

    old, recent = await saved(), await saved()
    os.utime(old, (0, 0))
    await saved()
    assert (old.exists(), recent.exists()) == (False, True)
