"""The library as a newcomer uses it: nothing here imports more of capgraph than its public names."""

import asyncio
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest
from anthropic import AsyncAnthropic
from mcp.server import MCPServer
from openai import AsyncOpenAI

import capgraph
from capgraph import Approval, ApprovalQueue, Policy, Question, Server, Session, tool
from capgraph.events import AgentFinished, CallFinished, CallStarted
from tests.support import servers
from tests.support.models import MODELS, MockModel, call

WRITE = {"file_path": "notes.txt", "content": "Buy fruit."}


@tool(read_only=True)
def order_status(order_id: str) -> str:
    """Look up an order."""
    return f"{order_id} has shipped"


def stock():
    server = MCPServer("stock")

    @server.tool()
    def in_stock(item: str) -> str:
        return f"three of {item}"

    return server


async def test_the_tour(project, monkeypatch, capsys):
    project.agent("reviewer", "Review.", tools="Read, Bash, order_status")
    monkeypatch.chdir(project.root)
    with MockModel([call("order_status", order_id="A7"), call("Bash", command="git push"), "Looks good."]) as mock:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", mock.url())
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        client, model, messages = AsyncAnthropic(), MODELS["anthropic"], [{"role": "user", "content": "Order A7?"}]

        async with Session.from_project(".", tools=[order_status], policy=Policy(deny=["Bash(git push *)"])) as session:
            agent = await session.agent("reviewer")
            print(agent.graph.explain("Write"))
            print(agent.check("Bash", {"command": "git -C lib push"}))

            reply = await client.messages.create(**agent.request("anthropic", messages), model=model, max_tokens=1024)
            results = await agent.execute(reply)
            async for event in agent.run("Review my changes", model=model):
                print(event)
        await client.close()

    explained, checked, *_ = capsys.readouterr().out.splitlines()
    assert explained == "removed: not in tools (.claude/agents/reviewer.md:4)"
    assert checked.startswith("deny: ") and "Bash(git push *)" in checked
    assert "A7 has shipped" in str(results) and agent.prompt.strip() == "Review."
    assert (event.outcome, event.text) == ("done", "Looks good.") and mock.requests[-1].result.is_error


@pytest.mark.parametrize("format", ["openai-responses", "openai-chat"])
async def test_a_loop_of_ones_own_finds_and_calls_a_deferred_tool(format, project):
    script = [call("ToolSearch", query="stock"), call("mcp__stock__in_stock", item="figs"), "Three."]
    session = Session(project, servers=[Server("stock", stock())], policy=Policy(allow=["mcp__stock"]))
    with MockModel(script) as model:
        async with session, AsyncOpenAI(base_url=model.url(format), api_key="none") as client:
            agent, messages = await session.agent(), [{"role": "user", "content": "Any figs?"}]
            create = client.chat.completions.create if format == "openai-chat" else client.responses.create
            while True:
                reply = await create(**agent.request(format, messages, model=MODELS[format]))
                messages += [reply.choices[0].message] if format == "openai-chat" else reply.output
                if not (results := await agent.execute(reply)):
                    break
                messages += results
    assert "mcp__stock__in_stock" not in model.requests[0].tools and "three of figs" in model.requests[-1].result.text


async def test_servers_in_process_with_no_prefix_and_as_a_command(project):
    given = [Server("a", stock()), Server("b", stock(), prefix=False, always_load=True), Server("c", servers.command())]
    async with Session(project, servers=given, policy=Policy(allow=["mcp__a", "in_stock"])) as session:
        agent = await session.agent()
        assert [agent.graph.state(name) for name in ("mcp__a__in_stock", "in_stock")] == ["deferred", "loaded"]
        assert agent.graph.state("mcp__b__in_stock") == "removed"
        for name in ("mcp__a__in_stock", "in_stock"):
            assert (await agent.call(name, "figs")).text == "three of figs"
        assert agent.check("mcp__c__echo", {}).verdict == "ask"


async def test_only_from_project_reads_files_and_loosening_waits_for_trust(project):
    project.permissions(allow=["Write"], deny=["Bash"])
    sessions = Session(project), Session.from_project(project), Session.from_project(project, trust=True)
    seen = []
    for session in sessions:
        async with session:
            agent = await session.agent()
            seen.append((agent.graph.state("Bash"), agent.check("Write", WRITE).verdict, bool(session.diagnostics)))
    assert seen[:2] == [("loaded", "ask", False), ("removed", "ask", True)] and seen[2][:2] == ("removed", "allow")


async def test_an_approval_can_be_remembered_for_later_sessions(project):
    asked = []

    async def approve(request):
        asked.append(request)
        return Approval(True, remember=True)

    async with Session.from_project(project) as session:
        assert (await (await session.agent()).call("Write", WRITE)).is_error
    async with Session.from_project(project, approver=approve) as session:
        assert not (await (await session.agent()).call("Write", WRITE)).is_error
    async with Session.from_project(project) as session:
        assert (await session.agent()).check("Write", WRITE).verdict == "allow"
    assert len(asked) == 1 and "+Buy fruit." in asked[0].preview


async def test_a_queue_answers_for_a_background_agent(project):
    queue = ApprovalQueue(timeout=30)
    async with Session(project, background_approver=queue) as session:
        agent = await session.agent("general-purpose", role="background")
        writing = asyncio.create_task(agent.call("Write", WRITE))
        pending = await queue.get()
        assert pending.request.agent_id == agent.id and not (project.root / "notes.txt").exists()
        assert pending.allow() and not (await writing).is_error and not pending.deny()


async def test_the_user_answers_questions_and_ends_plan_mode(project):
    class Person:
        async def answer(self, question: Question):
            return question.options[1][0]

        async def review_plan(self, plan):
            return Approval(plan == "Good.")

    question = {"question": "Which?", "options": [{"label": "Figs"}, {"label": "Dates"}]}
    async with Session(project, user=Person()) as session:
        agent = await session.agent(mode="plan")
        assert "A: Dates" in (await agent.call("AskUserQuestion", {"questions": [question]})).text
        for plan, verdict in (("Bad.", "deny"), ("Good.", "ask")):
            await agent.call("ExitPlanMode", plan)
            assert agent.check("Write", WRITE).verdict == verdict


async def test_a_later_session_resumes_a_conversation(project):
    with MockModel([call("order_status", order_id="A7"), "Shipped.", "Yes."]) as model:
        options, heard = {"base_url": model.url(), "api_key": "none"}, []
        async with Session(project, tools=[order_status]) as session:
            session.listen(heard.append)
            agent = await session.agent()
            events = [event async for event in agent.run("Order A7?", model=MODELS["anthropic"], **options)]
        async with Session(project, tools=[order_status]) as session:
            again = await session.resume(agent.conversation_id)
            *_, last = [event async for event in again.run("Sure?", **options)]
    assert heard == events and [each.result.text for each in events if isinstance(each, CallFinished)] == [
        "A7 has shipped"
    ]
    assert isinstance(last, AgentFinished) and last.text == "Yes."
    assert model.requests[-1].prompts == ["Order A7?", "Sure?"]


async def test_leaving_a_run_early_cancels_its_call(project):
    started, cancelled = asyncio.Event(), asyncio.Event()

    @tool(read_only=True)
    async def wait() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with MockModel([call("wait")]) as model:
        async with Session(project, tools=[wait]) as session:
            run = (await session.agent()).run("Wait.", model=MODELS["anthropic"], base_url=model.url(), api_key="none")
            async with aclosing(run):
                async for event in run:
                    if isinstance(event, CallStarted):
                        await started.wait()
                        break
            assert cancelled.is_set()


def test_every_public_name_exists_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/library.md").read_text()
    for name in set(dir(capgraph)) - {"__version__"}:
        assert getattr(capgraph, name).__name__ == name and f"`{name}" in manual.replace("`@", "`")


@pytest.mark.parametrize(
    ("code", "unloaded"),
    [
        ("import capgraph", "asyncio msgspec capgraph.session"),
        ("import capgraph.integrations", "asyncio msgspec"),
        ("from capgraph import *; Session(policy=Policy(deny=['Bash(rm *)']))", ""),
    ],
)
def test_nothing_heavy_is_loaded(code, unloaded, project):
    heavy = "mcp httpx2 pydantic rich click yaml jsonschema_rs numpy anthropic openai agents langchain pydantic_ai"
    program = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    loaded = subprocess.run(program, cwd=project, capture_output=True, text=True, check=True).stdout.split()
    assert "capgraph" in loaded and not set(loaded) & {*heavy.split(), *unloaded.split()}


async def test_agents_of_one_kind_share_a_graph_but_not_what_they_load(project):
    later = tool(lambda: "done", name="later", read_only=True, defer=True)
    async with Session(project, tools=[later]) as session:
        first, second = await session.agent(), await session.agent()
        assert first.graph is second.graph
        assert (await session.agent(role="subagent")).graph is not first.graph
        await first.call("later", {})
        assert (first.graph.state("later"), second.graph.state("later")) == ("loaded", "deferred")
        assert first.graph.by_name == {node.name: node for node in first.graph.nodes}
        assert (await session.agent()).graph.state("later") == "deferred"
