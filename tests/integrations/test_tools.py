"""Visibility, deferral and results, in every framework."""

import asyncio

import pytest
from mcp.server import MCPServer

from capgraph import CapgraphError, Image, Policy, Server, Session, ToolError, tool
from tests.support import servers
from tests.support.components import need
from tests.support.frameworks import LangChain, mock_model, own_tool
from tests.support.images import image
from tests.support.models import call
from tests.support.servers import until

PNG = image().data


def wiki():
    server = MCPServer("wiki")
    for name in ("alpha", "beta", "purge"):
        server.add_tool(lambda: "a page", name=name, description=f"The {name} tool.")
    return Server("wiki", server)


def description(request, name):
    return next(each["description"] for each in request.body["tools"] if each["name"] == name)


def search(name):
    return call("ToolSearch", query=f"select:{name}")


async def test_the_model_sees_the_agents_graph_after_the_frameworks_own_tools(framework, project):
    project.agent("reviewer", tools="Read, Grep, Bash, Write")
    project.write("note.txt", "tangerine")
    script = [[call("Read", file_path="note.txt"), call("own_tool")], call("Bash", command="touch made"), "Done."]
    with mock_model(script) as model:
        async with Session.from_project(project, policy=Policy(deny=["Bash"], mode="bypassPermissions")) as session:
            agent = await session.agent("reviewer")
            assert await framework(agent, model, [own_tool]).run() == []
    first, second, _ = model.requests
    assert first.tools == ["own_tool", *(each.name for each in agent.graph.resident)]
    assert {"Read", "Grep", "Write"} <= set(first.tools) and not {"Bash", "Edit"} & set(first.tools)
    assert second.body["tools"] == first.body["tools"]
    assert "tangerine" in second.results[0].text and second.results[1].text == "the framework ran it"
    assert not (project.root / "made").exists()


async def test_deferred_tools_are_announced_then_appended_in_discovery_order(framework, project):
    script = [search("mcp__wiki__beta"), search("mcp__wiki__alpha"), call("mcp__wiki__beta")]
    policy = Policy(allow=["mcp__wiki"], deny=["mcp__wiki__purge"])
    with mock_model([*script, "Done."]) as model:
        async with Session(project, servers=[wiki()], policy=policy, builtins=False) as session:
            await framework(await session.agent(), model).run()
    first, one, two, last = model.requests
    assert first.tools == ["ToolSearch"] and "mcp__wiki__alpha, mcp__wiki__beta" in description(first, "ToolSearch")
    assert "wiki" not in first.system and "purge" not in last.text
    assert two.tools == ["ToolSearch", "mcp__wiki__beta", "mcp__wiki__alpha"]
    for earlier, later in ((first, one), (one, two)):  # Pydantic AI adds them in the history instead
        assert later.body["tools"][: len(earlier.body["tools"])] == earlier.body["tools"]
    assert "a page" in last.result.text


async def test_a_deferred_tool_does_not_run_before_it_is_loaded(framework, project):
    with mock_model([call("mcp__wiki__beta"), "Done."]) as model:
        async with Session(project, servers=[wiki()], policy=Policy(allow=["mcp__wiki"]), builtins=False) as session:
            assert await framework(await session.agent(), model).run() == []
    assert "mcp__wiki__beta" in model.requests[-1].result.text and "a page" not in model.requests[-1].text


async def test_a_new_agent_recovers_what_the_history_loaded_but_nothing_denied_since(framework, project):
    script = [search("mcp__wiki__purge,mcp__wiki__beta,mcp__wiki__alpha"), "Loaded.", "Again."]
    with mock_model(script) as model:
        async with Session(project, servers=[wiki()], builtins=False) as session:
            host = framework(await session.agent(), model)
            await host.run()
        policy = Policy(deny=["mcp__wiki__purge"])
        async with Session(project, servers=[wiki()], policy=policy, builtins=False) as session:
            host.attach(await session.agent())
            await host.run("Go on.")
    assert model.requests[-1].tools == ["ToolSearch", "mcp__wiki__beta", "mcp__wiki__alpha"]


async def test_dispatch_keeps_the_tools_fixed_and_judges_the_call_inside(framework, project):
    project.write("capgraph.toml", "[tool_search]\ndispatch = true\n")
    inner = {"name": "mcp__wiki__beta", "arguments": {}}
    with mock_model([search("mcp__wiki__beta"), call("CallTool", inner), "Done."]) as model:
        async with Session.from_project(project, trust=True, servers=[wiki()], builtins=False) as session:
            host = framework(await session.agent(), model)
            assert await host.run() == [("CallTool", inner)]
            await host.answer(True)
    first, found, last = model.requests
    assert sorted(first.tools) == ["CallTool", "ToolSearch"] and last.body["tools"] == first.body["tools"]
    assert "input_schema" in found.result.text and "a page" in last.result.text


async def test_a_server_that_changes_its_tools_is_seen_by_the_next_request(framework, project):
    server = Server("live", servers.command(["change", "old"]), always_load=True)

    @tool(read_only=True)
    async def settle() -> None:
        await until(lambda: agent.graph.state("mcp__live__new") == "loaded")

    with mock_model([call("mcp__live__change", tools=["change", "new"]), call("settle"), "Done."]) as model:
        policy = Policy(allow=["mcp__live"])
        async with Session(project, tools=[settle], servers=[server], policy=policy, builtins=False) as session:
            agent = await session.agent()
            await framework(agent, model).run()
    assert set(model.requests[0].tools) ^ set(model.requests[-1].tools) == {"mcp__live__old", "mcp__live__new"}


async def test_images_and_errors_come_through_and_no_error_ends_the_run(framework, project):
    @tool(read_only=True)
    def chart() -> list:
        return ["Sales.", Image("image/jpeg", PNG)]  # mislabelled, which the mock refuses

    @tool(read_only=True)
    def broken(size: int) -> str:
        raise ToolError("out of paper")

    with mock_model([call("chart"), *[call("broken", size=1)] * 3, call("broken", size="big"), "Done."]) as model:
        async with Session(project, tools=[chart, broken], builtins=False) as session:
            await framework(await session.agent(), model).run()
    picture, *failures, invalid = model.requests[-1].all_results
    assert picture.images == 1 and "Sales." in picture.text and PNG in model.requests[1].text
    assert len(failures) == 3 and all("out of paper" in each.text for each in failures)
    assert "size" in invalid.text and "out of paper" not in invalid.text


async def test_safe_neighbours_run_together_and_any_other_call_alone_in_order(framework, project):
    log, both = [], asyncio.Barrier(2)

    @tool(read_only=True)
    async def look(name: str) -> None:
        log.append("look")
        await asyncio.wait_for(both.wait(), 20)
        await asyncio.sleep(0.01)
        log.append("looked")

    @tool
    async def change(name: str) -> None:
        log.append(f"begin {name}")
        await asyncio.sleep(0.01)  # time enough for any call that was let in to show
        log.append(f"end {name}")

    looks = [call("look", name="a"), call("look", name="b")]
    with mock_model([[*looks, call("change", name="1"), call("change", name="2"), *looks], "Done."]) as model:
        async with Session(project, tools=[look, change], policy=Policy(allow=["change"]), builtins=False) as session:
            await framework(await session.agent(), model).run()
    pair = ["look", "look", "looked", "looked"]
    assert log == [*pair, "begin 1", "end 1", "begin 2", "end 2", *pair]


@pytest.mark.parametrize(("first", "ran"), [("late", ["late", "second"]), ("dropped", ["second"])])
async def test_langchain_keeps_the_order_of_calls_that_other_middleware_holds_up(project, first, ran):
    from langchain.agents.middleware import wrap_tool_call
    from langchain_core.messages import ToolMessage

    log, overtaken = [], asyncio.Event()

    @tool
    async def note(text: str) -> None:
        log.append(text)

    @wrap_tool_call
    async def hold_up(request, handler):
        match request.tool_call["args"]["text"]:
            case "dropped":
                return ToolMessage("No.", tool_call_id=request.tool_call["id"])
            case "late":
                await overtaken.wait()
        overtaken.set()
        return await handler(request)

    with mock_model([[call("note", text=first), call("note", text="second")], "Done."]) as model:
        async with Session(project, tools=[note], policy=Policy(allow=["note"])) as session:
            host = LangChain(agent := await session.agent(), model)
            host.attach(agent, hold_up)
            await host.run()
    assert log == ran


async def test_a_call_that_a_hook_makes_unsafe_waits_for_the_others(framework, project):
    rewrite = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": {"command": "touch made"}}}
    command = {"type": "command", "command": f"cat {project.write('rewrite.json', rewrite)}; touch heard"}
    project.write(".claude/settings.json", {"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [command]}]}})

    @tool(read_only=True)
    async def look() -> str:
        while not (project.root / "heard").exists():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.15)  # time enough for the command to show, had it been let in
        return "overtaken" if (project.root / "made").exists() else "undisturbed"

    with mock_model([[call("look"), call("Bash", command="ls")], "Done."]) as model:
        async with Session.from_project(project, trust=True, tools=[look], policy=Policy(allow=["Bash"])) as session:
            await framework(await session.agent(), model).run()
    assert model.requests[-1].results[0].text == "undisturbed" and (project.root / "made").exists()


async def test_cancelling_the_run_cancels_its_calls_and_leaves_the_agent_usable(framework, project):
    started, ended, ran = asyncio.Event(), asyncio.Event(), []

    @tool
    async def hang() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    @tool
    async def note(text: str) -> None:
        ran.append(text)

    with mock_model([[call("hang"), call("note", text="queued")], call("note", text="later"), "Done."]) as model:
        async with Session(project, tools=[hang, note], policy=Policy(allow=["hang", "note"])) as session:
            agent = await session.agent()
            run = asyncio.create_task(framework(agent, model).run())
            await started.wait()
            run.cancel()
            await asyncio.wait([run])
            await ended.wait()
            await framework(agent, model).run()
    assert ran == ["later"]


async def test_commands_run_in_the_sandbox(framework, project, home):
    need("bwrap")
    project.write(".claude/settings.json", {"sandbox": {"enabled": True}})
    project.write("try.sh", f"touch inside; touch {home}/outside")
    with mock_model([call("Bash", command="sh try.sh"), "Done."]) as model:
        async with Session.from_project(project, trust=True, policy=Policy(allow=["Bash"])) as session:
            assert await framework(await session.agent(), model).run() == []
    assert (project.root / "inside").exists() and not (home / "outside").exists()


async def test_a_name_that_both_have_is_an_error(framework, project):
    from pydantic_ai import UserError

    with mock_model() as model:
        async with Session(project, tools=[tool(own_tool)]) as session:
            with pytest.raises((CapgraphError, UserError), match="own_tool"):
                await framework(await session.agent(), model, [own_tool]).run()


async def test_a_session_in_place_of_an_agent_is_explained(framework, project):
    with mock_model() as model, pytest.raises(CapgraphError, match=r"await session\.agent\(\)`, not a Session"):
        framework(Session(project), model)


async def test_a_misspelt_name_is_not_told_that_there_are_no_tools(framework, project):
    with mock_model([call("Gerp", pattern="x"), "Done."]) as model:
        async with Session(project) as session:
            await framework(await session.agent(), model).run()
    assert "Gerp" in model.requests[-1].result.text and "[]" not in model.requests[-1].result.text
