import asyncio
import json

import pytest

from capgraph import CapgraphError, Policy, Server, Session, events, tool
from tests.support.components import need
from tests.support.models import FORMATS, Cut, Fault, Raw, Say, call
from tests.support.runs import running
from tests.support.servers import ServerLog, command, entry, until

spec = pytest.mark.spec


@pytest.mark.parametrize("format", FORMATS)
async def test_a_call_runs_and_the_conversation_goes_on(project, format):
    project.write("a.txt", "hello there")
    project.write("AGENTS.md", "Always be terse.")
    async with running(project, [call("Read", file_path="a.txt"), "It greets.", "Welcome."], format=format) as run:
        finished = await run()
        assert (finished.outcome, finished.text, finished.turns) == ("done", "It greets.", 2)
        assert "".join(event.text for event in run.of(events.TextDelta)) == "It greets."
        assert (await run("Thanks.")).usage.cached > 0
    assert "hello there" in run.model.requests[1].result.text
    assert "Always be terse." in run.model.requests[0].system
    assert run.model.requests[2].prompts == ["Start.", "Thanks."]
    assert not run.of(events.PrefixBroken)


@pytest.mark.parametrize(
    ("before", "text"),
    [
        (["Let me look.", call("Read", file_path="a.txt")], ""),
        (["It greets.", call("TodoWrite", todos=[{"content": "Look", "status": "completed"}])], "It greets."),
    ],
)
async def test_an_empty_last_reply_gives_earlier_text_only_if_that_was_the_answer(project, before, text):
    project.write("a.txt", "hello there")
    async with running(project, [before, Say()]) as run:
        finished = await run()
    assert (finished.outcome, finished.text, finished.turns) == ("done", text, 2)


async def test_instructions_that_link_to_a_denied_file_are_not_read(project):
    (project.root / "CLAUDE.md").symlink_to(project.write(".env", "KEY=hunter2"))
    async with running(project, ["Hi."], policy=Policy(deny=["Read(.env)"])) as run:
        await run()
    assert "hunter2" not in run.model.requests[0].text


@spec("R01", "R14")
async def test_a_guessed_name_does_not_run_and_looks_like_an_unknown_one(project):
    script = [[call("Write", file_path="x", content=""), call("Wrote")], "Oh."]
    async with running(project, script, policy=Policy(deny=["Write"]), mode="bypassPermissions") as run:
        await run()
    removed, unknown = run.results()
    assert removed.text.replace("Write", "Wrote", 1) == unknown.text
    assert not (project.root / "x").exists()


@spec("R41", "R42")
@pytest.mark.parametrize("format", FORMATS)
async def test_a_deferred_tool_is_announced_then_found_then_called(project, format):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["find", "purge"])}})
    find = call("mcp__wiki__find")
    script = [find, call("ToolSearch", query="select:mcp__wiki__find"), find, "Found."]
    async with running(project, script, format=format, policy=Policy(allow=["mcp__wiki"])) as run:
        await run()
        other = await run.session.agent()
        assert (run.agent.graph.state(find.name), other.graph.state(find.name)) == ("loaded", "deferred")
    first, _, loaded, _ = run.model.requests
    assert "purge" in "".join(first.notices)
    assert [find.name in request.schemas for request in (first, loaded)] == [False, True]
    assert [result.is_error for result in run.results()] == [True, False, False]
    assert "From the result" not in loaded.text


@spec("R02", "R03")
async def test_the_graph_follows_a_server_that_changes_its_tools(project):
    server = Server("wiki", command(["change"]), always_load=True)
    async with running(
        project, ["One.", "Two."], format="openai-chat", servers=[server], mode="bypassPermissions"
    ) as run:
        await run()
        await run.agent.call("mcp__wiki__change", {"tools": ["change", "novel"]})
        await until(lambda: run.agent.graph.state("mcp__wiki__novel") == "loaded")
        await run("Again.")
    assert ["mcp__wiki__novel" in request.tools for request in run.model.requests] == [False, True]


@spec("R30")
async def test_a_disallowed_tool_is_not_listed_found_or_called(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["find", "purge"], log=log)}})
    project.agent("reader", disallowedTools="mcp__wiki__purge")
    script = [call("ToolSearch", query="purge wiki"), call("mcp__wiki__purge"), "No."]
    async with running(project, script, agent="reader", mode="bypassPermissions") as run:
        await run()
    assert "purge" not in run.model.requests[0].text
    search, refused = run.results()
    assert ("mcp__wiki__purge" in search.found, refused.is_error, log.calls) == (False, True, [])


async def test_faults_are_retried_and_a_refusal_ends_the_run(project, monkeypatch):
    monkeypatch.setattr("capgraph.providers.client.FIRST_DELAY", 0)
    async with running(project, [Fault(529), Cut(), "Whole.", Fault(401)]) as run:
        assert (await run()).text == "Whole."
        assert len(run.of(events.Retrying)) == 2
        failed = await run("More.")
    assert failed.outcome == "error"
    assert "ANTHROPIC_API_KEY" in failed.text


async def test_the_turn_limit_stops_a_model_that_never_does(project):
    async with running(project, lambda _: call("Glob", pattern="*")) as run:
        finished = await run(max_turns=3)
    assert (finished.outcome, len(run.model.requests)) == ("limit", 3)


@spec("R46")
async def test_a_cancelled_turn_answers_every_call_and_can_go_on(project):
    entered = asyncio.Event()

    @tool(read_only=True)
    async def block() -> str:
        """Never ends."""
        entered.set()
        await asyncio.Event().wait()

    async with running(project, [[call("block"), call("TodoWrite", todos=[])], "Back."], tools=[block]) as run:
        turn = asyncio.ensure_future(run())
        await entered.wait()
        with pytest.raises(CapgraphError, match="already running"):
            await run()
        turn.cancel()
        await asyncio.wait([turn])
        assert (await run("Go on.")).text == "Back."
    assert ["cancelled" in result.text for result in run.results("Go on.")] == [True, True]


@spec("R42")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("told_by", ["usage", "error"])
async def test_a_full_context_is_compacted_and_keeps_its_tools(project, format, told_by):
    search = call("ToolSearch", query="select:WebFetch")
    full = [Say(calls=[search], input_tokens=995_000)]
    if told_by == "error":
        full = [search, Fault(400, "prompt is too long: 210000 tokens > 200000 maximum")]
    script = {"": [*full, "Done."], "no longer fits": ["NOTES"]}
    async with running(project, script, format=format) as run:
        assert (await run("Fetch the page.")).text == "Done."
    last = run.model.requests[-1]
    assert (last.turn, "WebFetch" in last.schemas or "WebFetch" in last.text) == (0, True)
    assert all(text in last.text for text in ("NOTES", "Fetch the page.", "Explore"))
    assert run.agent.graph.state("WebFetch") == "loaded"
    assert len(run.of(events.Compacted)) == 1


async def test_a_tool_that_the_models_limit_pushed_out_can_be_found_again(project):
    project.write("capgraph.toml", '[model.abilities."*"]\nmax_tools = 2')
    project.agent("lean", tools="ToolSearch, WebFetch, NotebookEdit")
    searches = [call("ToolSearch", query=f"select:{name}") for name in ("WebFetch", "NotebookEdit", "WebFetch")]
    async with running(project, [*searches, "Over."], format="openai-chat", agent="lean") as run:
        await run()
    assert [request.tools[1:] for request in run.model.requests] == [[], ["WebFetch"], ["NotebookEdit"], ["WebFetch"]]


async def test_the_model_can_change_between_prompts(project):
    async with running(project, ["One.", "Two."]) as run:
        await run()
        await run("Again.", model="claude-haiku-4-5")
    assert (run.model.requests[1].turn, run.model.requests[1].model) == (1, "claude-haiku-4-5")
    assert [event.cause for event in run.of(events.PrefixBroken)] == ["the model changed"]


async def test_without_a_model_it_says_how_to_set_one(project):
    async with Session(project) as session:
        with pytest.raises(CapgraphError, match="--base-url"):
            await anext((await session.agent()).run("Hello"))


@pytest.mark.parametrize("usual", ["", "claude-opus-5"])
async def test_a_main_thread_that_names_a_family_needs_no_other_model(project, monkeypatch, usual):
    monkeypatch.setenv("ANTHROPIC_MODEL", usual)
    project.agent("quick", model="haiku")
    async with running(project, ["Hi."], agent="quick") as run:
        await run("Half a character: \ud83d", model=None)
    assert run.model.requests[0].model.startswith("claude-haiku-")


async def test_a_loop_of_your_own_may_name_a_family(project):
    async with Session(project) as session:
        request = (await session.agent()).request("anthropic", [{"role": "user", "content": "Hi."}], model="sonnet")
    assert request["model"].startswith("claude-sonnet-")


async def test_tokens_are_bounded_though_the_server_reports_none(project):
    project.write("capgraph.toml", "[limits]\ntokens = 5000")
    bare = {"content": [{"type": "tool_use", "name": "Glob", "input": {"pattern": "*"}}]}
    async with running(project, lambda _: Raw(json.dumps(bare).encode(), content_type="application/json")) as run:
        assert "limit on tokens" in (await run(max_turns=10)).text


async def test_a_summary_without_text_does_not_erase_the_history(project):
    project.write("a.txt", "the figure is 42")
    script = {"": [Say(calls=[call("Read", file_path="a.txt")], input_tokens=995_000), "Done."], "no longer fits": [""]}
    async with running(project, script) as run:
        await run()
    assert (run.model.requests[-1].turn, "the figure is 42" in run.model.requests[-1].text) == (0, True)


async def test_code_can_choose_dispatch(project):
    script = [call("ToolSearch", query="select:WebFetch"), "Over."]
    async with running(project, script, dispatch=True) as run:
        await run()
    first, second = run.model.requests
    assert ("CallTool" in first.tools, first.body["tools"]) == (True, second.body["tools"])


async def test_code_can_switch_the_sandbox_on(project, home):
    need("bwrap")
    async with Session(project, sandbox=True, policy=Policy(allow=["Bash"])) as session:
        await (await session.agent()).call("Bash", f"touch inside {home}/outside")
    assert ((project.root / "inside").exists(), (home / "outside").exists()) == (True, False)
