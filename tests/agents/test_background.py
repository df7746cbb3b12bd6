"""Background agents, background commands and teammates."""

import asyncio
import threading

import pytest

from capgraph import ApprovalQueue, Policy, events, tool
from tests.support.models import Fault, call
from tests.support.runs import delegate, running, task_id, then_idle
from tests.support.servers import is_alive, until

spec = pytest.mark.spec
WRITE = call("Write", file_path="out.txt", content="x")
TEAMS = "[flags]\nteams = true\n[tool_search]\nmode = 'off'"


def blocker():
    """A tool that never ends, and what has happened to it."""
    state = {"entered": asyncio.Event(), "left": asyncio.Event()}

    @tool(read_only=True, background=True)
    async def block() -> str:
        """Never ends."""
        state["entered"].set()
        try:
            await asyncio.Event().wait()
        finally:
            state["left"].set()

    return block, state


@spec("R24", "R25", "R26")
async def test_the_call_returns_at_once_and_the_parent_hears_what_was_refused(project):
    parent_went_on = threading.Event()

    async def never(request):
        raise AssertionError("a background agent opened a dialog")

    script = {
        "": then_idle(delegate("Try.", run_in_background=True), lambda _: parent_went_on.set() or "Waiting."),
        "Try.": [lambda _: parent_went_on.wait(30) and WRITE, "Could not."],
    }
    async with running(project, script, approver=never) as run:
        finished = await run()
    assert not {"Agent", "AskUserQuestion", "EnterPlanMode"} & set(run.requests("Try.")[0].tools)
    assert all(part in run.requests()[-1].notices[-1] for part in ("Could not.", "refused", "Write"))
    assert "general-purpose: Write" in finished.refused[0]
    assert not (project.root / "out.txt").exists()


@spec("R24")
@pytest.mark.parametrize("answered", [True, False])
async def test_a_host_may_queue_approvals(project, answered):
    project.agent("docs", background=True)
    queue = ApprovalQueue(timeout=30 if answered else 0.01)
    script = {"": then_idle(delegate("Try.", "docs")), "Try.": [call("Bash", command="touch made"), "Over."]}
    async with running(project, script, background_approver=queue) as run:
        turn = asyncio.ensure_future(run())
        if answered:
            pending = await queue.get()
            assert pending.request.agent == "docs"
            pending.allow()
        await turn
    assert (project.root / "made").exists() == answered


async def test_task_output_waits_and_takes_the_place_of_the_notice(project):
    asked = threading.Event()
    script = {
        "": [
            delegate("Try.", run_in_background=True),
            lambda r: call("TaskOutput", task_id=task_id(r.result)),
            "Over.",
        ],
        "Try.": [lambda _: asked.wait(30) and "The report."],
    }
    async with running(project, script) as run:
        async for event in run.stream():
            if isinstance(event, events.CallStarted) and event.call.name == "TaskOutput":
                asked.set()
    assert run.results()[1].text == "The report."
    assert run.requests()[-1].text.count("The report.") == 1


async def test_task_stop_cancels_an_agent(project):
    block, state = blocker()
    async with running(project, {"Try.": [call("block")]}, tools=[block]) as run:
        run.model.script[""] = ["Hello."]
        await run()
        started = await run.agent.call("Agent", {"description": "d", "prompt": "Try.", "run_in_background": True})
        await state["entered"].wait()
        assert (
            "still running" in (await run.agent.call("TaskOutput", {"task_id": task_id(started), "block": False})).text
        )
        assert not (await run.agent.call("TaskStop", task_id(started))).is_error
        assert state["left"].is_set()
        assert (await run.agent.call("TaskStop", "nothing")).is_error


@pytest.mark.parametrize("background", [True, False])
async def test_cancelling_a_parent_cancels_its_descendants(project, background):
    block, state = blocker()
    script = {"": then_idle(delegate("Try.", run_in_background=background)), "Try.": [call("block")]}
    async with running(project, script, tools=[block]) as run:
        turn = asyncio.ensure_future(run())
        await state["entered"].wait()
        turn.cancel()
        await asyncio.wait([turn])
        assert state["left"].is_set()


async def test_a_background_command_is_a_task_that_nobody_waits_for(project):
    def output(request):
        return call("TaskOutput", task_id=task_id(request.result))

    server = call("Bash", command="echo $$ > pid; exec sleep 600", run_in_background=True)
    script = [server, call("Bash", command="echo quick", run_in_background=True), output, "Over."]
    async with running(project, script, mode="bypassPermissions") as run:
        await run()
        await until(lambda: (project.root / "pid").exists() and (project.root / "pid").read_text())
        pid = int((project.root / "pid").read_text())
        assert is_alive(pid)
    assert "quick" in run.results()[-1].text
    assert not is_alive(pid)


@spec("R26")
async def test_a_parent_that_enters_plan_mode_binds_a_running_child(project):
    planning = threading.Event()

    class User:
        async def answer(self, question):
            return "Yes"

    script = {
        "": then_idle(
            delegate("Try.", run_in_background=True), call("EnterPlanMode"), lambda _: planning.set() or "Hm."
        ),
        "Try.": [lambda _: planning.wait(30) and WRITE, call("ExitPlanMode", plan="Go."), WRITE, "Stuck."],
    }
    async with running(project, script, user=User(), policy=Policy(allow=["Edit"])) as run:
        await run()
    assert not (project.root / "out.txt").exists()
    assert [(event.agent, event.mode) for event in run.of(events.ModeChanged)] == [(run.agent.id, "plan")]


@spec("R27")
async def test_teammates_write_to_each_other_and_never_hold_the_same_task(project):
    project.write("capgraph.toml", TEAMS)
    both_joined = threading.Barrier(2, timeout=30)
    claim = call("TaskUpdate", task_id=1, status="in_progress")

    def first(_):
        both_joined.wait()
        return claim

    script = {
        "": then_idle(
            [call("TaskCreate", subject="Paint"), delegate("Be Ann.", name="ann"), delegate("Be Bo.", name="bo")]
        ),
        "Be Ann.": then_idle(first, call("SendMessage", to="bo", message="Hello Bo"), delegate("Help.")),
        "Be Bo.": then_idle(first),
        "Help.": ["Helped."],
    }
    async with running(project, script) as run:
        assert (await run()).outcome == "done"
        listing = await run.agent.call("TaskList", {})
    claims = [run.results(prompt)[0] for prompt in ("Be Ann.", "Be Bo.")]
    assert sorted(claim.is_error for claim in claims) == [False, True]
    assert "in_progress" in listing.text
    assert "Message from ann:\nHello Bo" in "".join(run.requests("Be Bo.")[-1].notices)
    assert run.results("Be Ann.")[-1].text == "Helped."
    assert "Teammate ann is idle" in run.requests()[-1].text


async def test_the_task_list_survives_a_resume_and_a_lost_teammates_task_is_free(project):
    project.write("capgraph.toml", TEAMS)
    tasks = [call("TaskCreate", subject=subject) for subject in ("Paint", "Sand")]
    done, held = (
        call("TaskUpdate", task_id=id, status=status) for id, status in ((1, "completed"), (2, "in_progress"))
    )
    script = {"": then_idle([*tasks, delegate("Be Ann.", name="ann")]), "Be Ann.": then_idle([done, held])}
    async with running(project, script) as run:
        await run()
    async with running(project, []) as later:
        listing = await (await later.session.resume(run.agent.conversation_id)).call("TaskList", {})
    assert listing.text == "1 [completed, ann] Paint\n2 [pending] Sand"


@spec("R28")
async def test_a_teammate_delegates_only_in_the_foreground(project):
    project.write("capgraph.toml", TEAMS)
    project.agent("drifter", background=True)
    tries = [delegate("No.", run_in_background=True), delegate("No.", "drifter"), delegate("No.", name="cy")]
    script = {"": then_idle([delegate("Be Ann.", name="ann"), delegate("No.", name="ann")]), "Be Ann.": [tries, "Oh."]}
    async with running(project, script) as run:
        await run()
    assert [result.is_error for result in run.results("Be Ann.")] == [True, True, True]
    assert [result.is_error for result in run.results()] == [False, True]
    assert not run.requests("No.")
    assert ["drifter" in run.requests(who)[0].notices[0] for who in ("", "Be Ann.")] == [True, False]


@pytest.mark.parametrize(
    ("second", "max_turns", "outcome"), [(None, 1, "limit"), ("Waiting.", 2, "limit"), (Fault(401), None, "error")]
)
async def test_a_run_that_cannot_go_on_stops_its_background_agents(project, second, max_turns, outcome):
    block, _ = blocker()
    script = {"": [delegate("Try.", run_in_background=True), second], "Try.": [call("block")]}
    async with running(project, script, tools=[block]) as run:
        await run(max_turns=max_turns)
    assert [event.outcome for event in run.of(events.AgentFinished)] == ["cancelled", outcome]


async def test_task_output_does_not_wait_for_a_teammate_that_sleeps(project):
    project.write("capgraph.toml", TEAMS)

    def output(request):
        return call("TaskOutput", task_id=task_id(request.result), timeout=600_000)

    script = {"": then_idle(delegate("Be Ann.", name="ann"), output), "Be Ann.": ["Ready."]}
    async with running(project, script) as run:
        await run()
    assert run.results()[1].text.startswith("ann-")
    assert "is idle" in run.results()[1].text
