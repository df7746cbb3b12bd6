"""Servers that an agent declares."""

import asyncio
import json

import pytest

from capgraph import Policy, Session
from tests.support.models import Fault, call
from tests.support.project import InProcess
from tests.support.runs import delegate, running
from tests.support.servers import ServerLog, entry, until

spec = pytest.mark.spec
QUERY = call("mcp__db__query")


@pytest.fixture
def log(tmp_path):
    return ServerLog(tmp_path / "log")


@spec("R31")
async def test_a_named_server_is_the_sessions_own_connection(project, log):
    project.write(".mcp.json", {"mcpServers": {"db": entry(["query"], log=log)}})
    project.agent("analyst", tools="Read", mcpServers=["db"])
    script = {"": [delegate("Ask.", "analyst"), "Over."], "Ask.": [QUERY, "Asked."]}
    async with running(project, script, policy=Policy(allow=["mcp__db"])) as run:
        await run()
        assert not (await run.agent.call(QUERY.name, {})).is_error
    assert run.requests("Ask.")[0].tools == ["Read", QUERY.name]
    assert (log.starts, log.calls) == (1, ["query", "query"])


@spec("R03", "R09", "R35", "R36")
async def test_an_inline_server_is_private_and_its_calls_are_still_judged(project, log):
    own = [{"db": entry(["query", "drop", "alter"], log=log)}]
    project.agent("analyst", tools="Read", disallowedTools="mcp__db__alter", mcpServers=own)
    script = {
        "": [delegate("Ask.", "analyst"), [call("ToolSearch", query="db query"), QUERY], "Over."],
        "Ask.": [[QUERY, call("mcp__db__drop"), call("mcp__db__alter")], "Asked."],
    }
    async with running(project, script, mode="bypassPermissions", policy=Policy(deny=["mcp__db__drop"])) as run:
        assert log.starts == 0
        await run()
        assert log.alive == []
    assert run.requests("Ask.")[0].tools == ["Read", QUERY.name, "mcp__db__drop", "mcp__db__alter"]
    assert log.calls == ["query"]
    assert (run.results()[1].found, run.results()[2].is_error) == ([], True)


@spec("R22")
def test_show_gives_a_fork_the_inline_tools_that_a_running_fork_has(project):
    project.agent("analyst", tools="Read", mcpServers=[{"db": entry(["query"])}])
    shown = InProcess(project.root).cli("show", "--agent", "analyst", "--as", "fork", "--flag", "fork", "--json")
    assert {each["name"]: each["state"] for each in json.loads(shown.stdout)["tools"]}.get(QUERY.name) == "loaded"


@spec("R22", "R32")
async def test_a_fork_that_a_program_asks_for_can_call_them_until_it_closes(project, log):
    project.write("capgraph.toml", "[flags]\nfork = true")
    project.agent("analyst", tools="Read", mcpServers=[{"db": entry(["query"], log=log)}])
    async with Session.from_project(project, trust=True, policy=Policy(allow=["mcp__db"])) as session:
        async with await session.agent("analyst", role="fork") as fork:
            assert not (await fork.call(QUERY.name, {})).is_error
        assert (log.calls, log.alive) == (["query"], [])
        await session.agent("analyst", role="fork")
    assert (log.starts, log.alive) == (2, [])


@spec("R32")
@pytest.mark.parametrize("ending", ["finish", "error", "cancel", "second connect"])
async def test_an_inline_server_and_its_children_end_with_the_agent(project, log, ending):
    own = [{"db": entry(["hang"], log=log, child=True)}]
    if ending == "second connect":
        own.append({"broken": entry(exit=3)})
    project.agent("analyst", tools=[], mcpServers=own, requiredMcpServers=[*own[-1]])
    child = {"finish": ["Fine."], "error": [Fault(401)], "cancel": [call("mcp__db__hang")], "second connect": []}
    script = {"": [delegate("Ask.", "analyst"), "Over."], "Ask.": child[ending]}
    async with running(project, script, mode="bypassPermissions") as run:
        turn = asyncio.ensure_future(run())
        if ending == "cancel":
            await until(lambda: log.calls)
            turn.cancel()
        await asyncio.wait([turn])
        assert (len(log.events("start", "child")), log.alive) == (2, [])
    assert ending == "cancel" or run.results()[0].is_error == (ending != "finish")


@spec("R32")
async def test_twenty_agents_in_turn_leave_no_process(project, log):
    project.agent("analyst", mcpServers=[{"db": entry(log=log, child=True)}])
    script = {"": [*(delegate("Ask.", "analyst") for _ in range(20)), "Over."], "Ask.": lambda _: "Asked."}
    async with running(project, script) as run:
        await run()
        assert (log.starts, log.alive) == (20, [])


@spec("R34")
@pytest.mark.parametrize(
    ("trust", "toml", "state"), [(False, "", "untrusted"), (True, "[trust]\nstrict = true", "blocked")]
)
async def test_trust_gates_an_inline_server_before_it_starts(project, log, trust, toml, state):
    project.write("capgraph.toml", toml)
    project.agent("analyst", mcpServers=[{"db": entry(["query"], log=log)}])
    script = {"": [delegate("Ask.", "analyst"), "Over."], "Ask.": [QUERY, "None."]}
    async with running(project, script, trust=trust, mode="bypassPermissions") as run:
        await run()
        analyst = await run.session.agent("analyst")
    assert log.starts == 0
    assert state in str(analyst.graph.explain(QUERY.name))
    assert state in run.results()[0].text


def test_doctor_starts_the_inline_servers_of_the_chosen_agent(project):
    project.agent("a", mcpServers=[{"good": entry(["echo"])}, {"bad": entry(exit=1, stderr="no-such-database")}])
    findings = InProcess(project.root).json("doctor", "--agent", "a")["findings"]
    said = {finding["level"]: finding["message"] for finding in findings if finding["area"] == "servers"}
    assert said["ok"] == "good: connected, 1 tool" and "no-such-database" in said["error"]
