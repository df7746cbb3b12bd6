import asyncio
import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from capgraph import Image, Policy, Server, Session, Text, ToolContext, ToolResult, tool
from capgraph.events import CallFinished, CallProgress, CallStarted
from tests.support.judging import ROUNDS
from tests.support.servers import command, definition, until


@pytest.mark.spec("R01")
async def test_a_removed_tool_looks_like_one_that_never_was(bench):
    unknown = await bench.call("purge")
    received = bench.add("purge")
    bench.add("later", defer=True)
    bench.policy = Policy(deny="purge")
    async with bench.agent(dispatch=True) as agent:
        calls = ("purge", {}), ("CallTool", {"name": "purge"}), ("purg", {})
        direct, dispatched, misspelt = await bench.run(*calls, agent=agent)
    assert direct.result == dispatched.result == unknown.result
    assert "purge?" not in misspelt.result.text
    assert unknown.result.is_error and not received


@pytest.mark.spec("R01")
async def test_a_call_is_resolved_against_the_graph_that_was_sent(bench):
    bench.servers = [Server("cal", command(["change", "add"]), always_load=True)]
    bench.policy = Policy(allow="mcp__cal")
    async with bench.agent() as agent:
        agent.request("anthropic", [{"role": "user", "content": "Start."}])
        await agent.call("mcp__cal__change", {"tools": ["late"]})
        await until(lambda: agent.graph.state("mcp__cal__late") == "loaded")
        late, withdrawn = await bench.run(("mcp__cal__late", {}), ("mcp__cal__add", {}), agent=agent)
    assert "There is no tool named mcp__cal__late" in late.result.text
    assert "its server, cal, is gone" in withdrawn.result.text


@pytest.mark.spec("R41")
async def test_a_deferred_tool_is_told_how_to_load(bench):
    received = bench.add("later", defer=True)
    assert "select:later" in (await bench.call("later")).result.text
    assert not received


async def test_a_call_is_told_that_its_server_is_gone(bench):
    bench.servers = [Server("cal", command(["add"], exit=1))]
    assert "its server, cal, is gone" in (await bench.call("mcp__cal__add")).result.text


async def test_a_dispatched_call_is_judged_as_the_call_inside(bench):
    received = bench.add("query")
    bench.add("later", defer=True)
    bench.policy = Policy(deny=["query(table:users)"])
    inputs = {"table": "users"}, [1], '{"table": "logs"}'
    async with bench.agent(dispatch=True) as agent:
        calls = (("CallTool", {"name": "query", "arguments": given}) for given in inputs)
        denied, malformed, _ = await bench.run(*calls, agent=agent)
    assert denied.decision.verdict == "deny" and malformed.result.is_error
    assert received == [{"table": "logs"}]


@pytest.mark.spec("R45")
async def test_what_is_authorised_is_the_normalised_input(bench):
    def query(table: str = "users") -> str:
        return table

    bench.tools["query"] = tool(query, read_only=True)
    bench.policy = Policy(deny=["query(table:users)"], allow=["Write"])
    assert (await bench.call("query")).decision.verdict == "deny"
    await bench.call("Write", file_path="missing/../a", content="x")
    assert bench.written() == ["a"]


@pytest.mark.spec("R45")
async def test_invalid_input_never_runs(bench):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    received = bench.add("count", schema=schema)
    outcome = await bench.call("count", n="x" * 10_000)
    assert re.fullmatch(r'Invalid input for count: n: "x.{100,320} is not of type "integer"', outcome.result.text)
    assert "required" in (await bench.call("count")).result.text
    cut = {"id": "c", "type": "function", "function": {"name": "count", "arguments": '{"n": '}}
    async with bench.agent() as agent:
        [answer] = await agent.execute({"choices": [{"message": {"tool_calls": [cut]}, "finish_reason": "tool_calls"}]})
    assert "complete JSON object" in answer["content"]
    assert not received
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


async def test_a_servers_tool_with_a_faulty_schema_is_refused_whichever_fields_are_given(project):
    schema = {"type": "object", "properties": {"title": {"type": "string"}, "size": {"minimum": "one"}}}
    server = Server("wiki", command([definition("add", schema=schema)]), always_load=True)
    async with Session(project.root, servers=[server], policy=Policy(allow="mcp__wiki")) as session:
        agent = await session.agent()
        assert agent.check("mcp__wiki__add", {"title": "a"}).verdict == "deny"
        assert "schema is unusable" in (await agent.call("mcp__wiki__add", {"title": "a"})).text


async def test_an_unknown_dialect_still_validates(bench):
    bench.add("odd", schema={"$schema": "urn:example:dialect", "type": "object", "required": ["a"]})
    assert [(await bench.call("odd", **given)).result.is_error for given in ({"a": 1}, {})] == [False, True]


async def test_check_needs_only_the_fields_that_bear_on_the_verdict(bench):
    async with bench.agent() as agent:
        assert agent.check("Write", {"file_path": "a"}).verdict == "ask"
        assert agent.check("Read", {"file_path": "a", "limit": 3}).verdict == "allow"
        for bad in ({"file_path": 5}, {}, {"file_path": "a", "limit": "many"}):
            assert str(agent.check("Read", bad)).startswith("deny: Read: Invalid input")


def test_check_imports_no_event_loop(project):
    python, *arguments = project.command("check", "Bash", "ls")
    done = subprocess.run([python, "-X", "importtime", *arguments], capture_output=True, text=True)
    assert done.stdout.startswith("allow") and "capgraph.policy" in done.stderr and "asyncio" not in done.stderr


@pytest.mark.spec("R46")
async def test_neighbours_run_together_up_to_a_bound(bench):
    running, crowds = set(), {}

    async def work(arguments):
        running.add(arguments["n"])
        for _ in range(3):
            await asyncio.sleep(0)
            crowds.setdefault(arguments["n"], set()).update(running)
        running.remove(arguments["n"])
        return str(arguments["n"])

    bench.add("work", work)
    bench.add("alone", work, concurrent=False)
    bench.project.write("capgraph.toml", "[limits]\nlive_agents = 32")
    outcomes = await bench.run(*(("alone" if n == 2 else "work", {"n": n}) for n in range(50)))
    assert [outcome.result.text for outcome in outcomes] == [str(n) for n in range(50)]
    assert (crowds[0], crowds[2], crowds[3]) == ({0, 1}, {2}, set(range(3, 35)))


@pytest.mark.spec("R46")
@pytest.mark.parametrize(("line", "together"), [("ls", True), ("touch a", False)])
async def test_concurrency_goes_by_input(bench, line, together):
    bench.add("slow", lambda arguments: asyncio.sleep(0.01, "ok"))
    bench.policy = Policy(allow="Bash")
    await bench.run(("slow", {}), ("Bash", {"command": line}))
    order = [(type(event), event.call.name) for event in bench.of(CallStarted | CallFinished)]
    assert (order.index((CallStarted, "Bash")) < order.index((CallFinished, "slow"))) == together


@pytest.mark.spec("R46")
async def test_updates_apply_in_call_order_and_outcomes_come_as_they_end(bench):
    async def slow(arguments):
        await until(lambda: bench.of(CallFinished))
        return ToolResult(found=("zebra",))

    bench.add("slow", slow)
    bench.add("quick", lambda arguments: ToolResult(found=("ant",)))
    for name in ("ant", "zebra"):
        bench.add(name, defer=True)
    async with bench.agent() as agent:
        await bench.run(("slow", {}), ("quick", {}), agent=agent)
        assert [found.name for found in agent.graph.found] == ["zebra", "ant"]
    assert [event.call.name for event in bench.of(CallFinished)] == ["quick", "slow"]


@pytest.mark.spec("R46")
async def test_each_call_is_judged_by_what_earlier_ones_left(bench):
    bench.policy = Policy(allow=["Write"])
    write = ("Write", {"file_path": "a", "content": "x"}), ("Write", {"file_path": "b", "content": "x"})
    async with bench.agent(user=object()) as agent:
        outcomes = await bench.run(write[0], ("EnterPlanMode", {}), write[1], agent=agent)
    assert [outcome.decision.verdict for outcome in outcomes] == ["allow", "allow", "deny"]
    assert bench.written() == ["a"]


@pytest.mark.parametrize("error", [RuntimeError("boom"), SystemExit(3), asyncio.CancelledError(), None])
async def test_a_crashing_tool_costs_only_its_own_call(bench, error):
    def crash(arguments):
        if error:
            raise error
        return object()  # which is no result

    bench.add("crash", crash)
    bench.add("crash_alone", crash, concurrent=False)
    bench.add("fine")
    outcomes = await bench.run(("crash", {}), ("fine", {}), ("crash_alone", {}), ("fine", {}))
    assert [outcome.result.is_error for outcome in outcomes] == [True, False, True, False]


@pytest.mark.spec("R46")
async def test_exactly_one_outcome_a_call_wherever_the_cancel_falls(bench):
    chance, live = random.Random(6), []

    async def work(arguments):
        live.append(arguments)
        try:
            for _ in range(arguments["steps"]):
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            if not arguments["stubborn"]:
                raise
        finally:
            live.remove(arguments)
        return "done"

    def some_call():
        name = "alone" if chance.random() < 0.3 else "work"
        return name, {"steps": chance.randrange(5), "stubborn": chance.random() < 0.3}

    bench.add("work", work)
    bench.add("alone", work, concurrent=False)
    async with bench.agent() as agent:
        for _ in range(100 * ROUNDS):
            bench.events.clear()
            reply = bench.reply(*(some_call() for _ in range(chance.randint(1, 7))))
            task = asyncio.create_task(agent.execute(reply))
            for _ in range(chance.randint(1, 12)):
                await asyncio.sleep(0)
            cancelled = task.cancel()
            await asyncio.wait([task])
            assert (live, task.cancelled()) == ([], cancelled)
            for kind in (CallStarted, CallFinished):
                ids = sorted(event.call.id for event in bench.of(kind))
                assert ids == sorted(block["id"] for block in reply["content"])


async def test_progress_is_an_event(bench):
    async def work(context: ToolContext) -> None:
        context.progress("half", 1, 2)

    bench.tools["work"] = tool(work, read_only=True)
    finished = await bench.call("work")
    assert bench.events[1] == CallProgress(finished.agent, "c0", "half", 1, 2)


async def test_a_long_result_goes_to_a_file_that_the_agent_may_read(bench):
    text, image = "a line of output\n" * 3_000_000, Image("image/png", "AAAA")
    bench.add("dump", lambda arguments: ToolResult((Text(text[: arguments["size"]]), image)))
    assert len((await bench.call("dump", size=50_000)).result.text) == 50_000
    result = (await bench.call("dump", size=len(text))).result
    path = re.search(r"/\S+\.txt", result.text)[0]
    assert len(result.text) < 10_000 and result.text.startswith("a line of") and image in result.content
    assert result.text.endswith(text[-2_000:])
    assert (Path(path).stat().st_size, Path(path).stat().st_mode & 0o77) == (len(text), 0)
    assert "a line of output" in (await bench.call("Read", file_path=path, limit=1)).result.text


async def test_large_structured_content_goes_to_a_file_too(bench):
    rows = {"rows": list(range(30_000))}
    bench.add("rows", lambda arguments: ToolResult((Text("30,000 rows"),), structured=rows))
    result = (await bench.call("rows")).result
    assert result.structured is None and result.text.startswith("30,000 rows")
    assert json.loads(Path(re.search(r"/\S+\.json", result.text)[0]).read_text()) == rows


async def test_a_result_is_always_valid_unicode(bench):
    bench.add("odd", lambda arguments: "中\udcff")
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
    bench.add("dump", lambda arguments: "x" * 60_000)

    async def saved():
        return Path(re.search(r"/\S+\.txt", (await bench.call("dump")).result.text)[0])

    old, recent = await saved(), await saved()
    os.utime(old, (0, 0))
    await saved()
    assert (old.exists(), recent.exists()) == (False, True)
