"""Approvals that wait: a run pauses, somebody answers, and any session goes on."""

import asyncio
import json
import random
import shlex
import signal
import subprocess
import sys
import time

import pytest

from capgraph import Approval, CapgraphError, Paused, Policy, Session, ToolContext, tool
from capgraph.events import CallPaused
from tests.endurance.stored import command
from tests.support.models import FORMATS, MODELS, MockModel, call
from tests.support.redis import running_redis
from tests.support.runs import Run, delegate
from tests.support.servers import until
from tests.support.terminal import Terminal

KILLED_BY_ITS_APPROVER = """
import asyncio, signal, sys
from capgraph import Session

async def die(request):
    signal.raise_signal(signal.SIGKILL)

async def main(url, model):
    async with Session(approver=die) as session:
        async for _ in (await session.agent()).run("Start.", provider="anthropic", base_url=url, model=model):
            pass

asyncio.run(main(*sys.argv[1:]))
"""


class Shop:
    """Each `session` stands for another process: they share only the store."""

    def __init__(self, project):
        self.project, self.done, self.keys = project, [], []

    def session(self, **options):
        def refund(order: str, context: ToolContext) -> str:
            self.done.append(order)
            self.keys.append(context.idempotency_key)
            return f"refunded {order}"

        def note(text: str) -> str:
            self.done.append(text)
            return "noted"

        policy = Policy(allow=["note"]) | options.pop("policy", Policy())
        return Session.from_project(
            self.project, trust=True, tools=[tool(refund), tool(note)], policy=policy, **options
        )

    async def pause(self, model, format="anthropic", **options):
        async with self.session(on_ask="pause", **options) as session:
            run = Run(session, await session.agent(), model, format)
            finished = await run()
        assert finished.outcome == "paused"
        assert [each for event in run.of(CallPaused) for each in event.approvals]
        return finished.approvals

    async def answer(self, approval, allowed=True, *, store=None, **options):
        async with self.session(store=store) as session:
            await (session.approvals.allow if allowed else session.approvals.deny)(approval.id, **options)

    async def resume(self, model, prompt=None, format="anthropic", **options):
        async with self.session(**options) as session:
            return await Run(session, await session.resume("last"), model, format)(prompt)

    async def waiting(self):
        async with self.session() as session:
            return await session.approvals.pending()


@pytest.fixture
def shop(project):
    return Shop(project)


def refund(order):
    return call("refund", order=order)


def audited(home):
    [log] = home.rglob("audit.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("format", FORMATS)
async def test_one_pause_collects_every_ask_and_the_calls_keep_their_order(shop, home, format):
    calls = [call("note", text="first"), refund("A"), call("note", text="then"), refund("B")]
    with MockModel([calls, "Over."]) as model:
        a, b = await shop.pause(model, format)
        assert (a.tool, a.input, b.input, shop.done) == ("refund", {"order": "A"}, {"order": "B"}, ["first"])
        await shop.answer(b, False, by="bo", message="too late")
        still = await shop.resume(model, format=format)
        assert (still.outcome, still.approvals, shop.done) == ("paused", (a,), ["first"])
        await shop.answer(a, by="al")
        assert (await shop.resume(model, format=format)).text == "Over."
    assert shop.done == ["first", "A", "then"] and await shop.waiting() == []
    assert "not approved by bo: too late" in model.requests[-1].results[-1].text
    lines = audited(home)
    assert [line["approved_by"] for line in lines if "approved_by" in line] == ["al"]
    assert {line["approval"] for line in lines if line["outcome"] == "pending"} == {a.id, b.id}


async def test_an_approval_is_good_once_and_the_first_answer_stands(shop):
    with MockModel([refund("A"), refund("A")]) as model:
        [first] = await shop.pause(model)
        await shop.answer(first)
        with pytest.raises(CapgraphError, match="answered or expired"):
            await shop.answer(first, False)
        [second] = (await shop.resume(model)).approvals
    assert second.id != first.id and shop.done == ["A"]


@pytest.mark.parametrize(
    ("allowed", "since"), [(True, Policy(deny="refund(order:A)")), (False, Policy(allow="refund"))]
)
async def test_the_stricter_of_the_answer_and_the_policy_wins(shop, allowed, since):
    with MockModel([refund("A"), "Over."]) as model:
        [approval] = await shop.pause(model)
        await shop.answer(approval, allowed)
        assert (await shop.resume(model, policy=since)).outcome == "done"
    assert shop.done == [] and model.requests[-1].result.is_error


@pytest.mark.parametrize("change", ["another reason", "expiry"])
async def test_an_approval_that_no_longer_covers_the_call_is_asked_again(shop, monkeypatch, change):
    with MockModel([refund("A")]) as model:
        [approval] = await shop.pause(model)
        await shop.answer(approval)
        if change == "expiry":
            monkeypatch.setattr(time, "time", lambda: approval.expires + 1)
        [again] = (await shop.resume(model, policy=Policy(ask=[] if change == "expiry" else "refund"))).approvals
    assert again.id != approval.id and shop.done == []


async def test_a_new_prompt_refuses_what_is_still_unanswered(shop):
    with MockModel([[refund("A"), refund("B")], "Over."]) as model:
        a, _ = await shop.pause(model)
        await shop.answer(a)
        assert (await shop.resume(model, "Never mind.")).outcome == "done"
    assert shop.done == ["A"] and await shop.waiting() == []
    assert "did not run" in model.requests[-1].all_results[-1].text


@pytest.mark.parametrize("kind", [None, "fork"])
async def test_a_subagent_pauses_its_ancestors_and_goes_on_where_it_was(shop, kind):
    script = {
        "": [[delegate("Pay.", kind), delegate("Idle.")], "Over."],
        "Pay.": [call("note", text="before"), refund("A"), "Paid."],
        "Idle.": ["Nothing."],
    }
    with MockModel(script) as model:
        asking = Policy(ask="Agent(fork)")
        [approval] = await shop.pause(model, policy=asking)
        if kind:
            await shop.answer(approval)
            [approval] = (await shop.resume(model, policy=asking)).approvals
        assert (approval.tool, shop.done) == ("refund", ["before"])
        await shop.answer(approval)
        assert (await shop.resume(model, policy=asking)).text == "Over."
    assert shop.done == ["before", "A"]
    assert [result.text for result in model.requests[-1].results] == ["Paid.", "Nothing."]


async def test_a_paused_agent_holds_nothing_and_can_itself_go_on(shop):
    with MockModel([refund("A"), "Over."]) as model:
        async with shop.session() as session:
            run = Run(session, await session.agent(), model, "anthropic")
            [approval] = (await run(on_ask="pause")).approvals
            await (await session.resume(approval.conversation)).aclose()
            await session.approvals.allow(approval.id)
            assert (await run(None)).text == "Over."
            with pytest.raises(CapgraphError, match="Another capgraph process"):
                await session.resume(approval.conversation)
    assert shop.done == ["A"]


async def test_a_loop_of_ones_own_pauses_and_repeats_no_call(shop):
    messages = [{"role": "user", "content": "Go."}]
    async with shop.session() as session:
        agent = await session.agent()
        body = agent.request("anthropic", messages, model=MODELS["anthropic"]) | {"max_tokens": 99}
        reply = MockModel().answer("anthropic", json.dumps(body).encode(), [call("note", text="first"), refund("A")])
        with pytest.raises(Paused) as paused:
            await agent.execute(reply, on_ask="pause")
    await shop.answer(*paused.value.approvals)
    for _ in range(2):  # as when a queue delivers the job twice
        async with shop.session() as session:
            results = await (await session.resume(agent.conversation_id)).execute(reply)
        assert "noted" in str(results) and "refunded A" in str(results) and shop.done == ["first", "A"]
    assert shop.keys == [f"{agent.conversation_id}:{agent.id}:{reply['content'][-1]['id']}"]
    async with shop.session() as session:
        agent = await session.resume(agent.conversation_id)
        for _ in range(2):  # the second is a new turn, from a model that numbers its calls afresh
            await agent.execute(reply)
    assert shop.done == ["first", "A", "first"]


async def test_a_direct_call_goes_through_once_and_only_in_its_own_conversation(shop):
    async with shop.session(on_ask="pause") as session:
        agent, other = await session.agent(), await session.agent()

        async def asks(who, order):
            with pytest.raises(Paused) as paused:
                await who.call("refund", order)
            return paused.value.approvals[0].id

        await session.approvals.allow(await asks(agent, "A"))
        await asks(other, "A")
        await asks(agent, "B")
        assert (await agent.call("refund", "A")).text == "refunded A"
        await asks(agent, "A")


async def test_no_tool_and_no_script_answers_the_agents_own_approval(shop, project):
    with MockModel([refund("A")]) as model:
        [approval] = await shop.pause(model)

    async def approve(id: str) -> None:
        await session.approvals.allow(id)

    project.write("yes.sh", shlex.join(project.command("approvals", "allow", approval.id)))
    async with Session(project, tools=[tool(approve)], policy=Policy(allow=["approve", "Bash"])) as session:
        agent = await session.agent()
        for result in (await agent.call("approve", approval.id), await agent.call("Bash", "sh yes.sh")):
            assert result.is_error and "An agent cannot answer" in result.text
    assert await shop.waiting() == [approval]


async def test_workers_share_a_pause_through_redis_and_nothing_runs_while_it_is_down(shop, home):
    with running_redis() as redis, MockModel([refund("A"), "Over."]) as model:
        [approval] = await shop.pause(model, store=redis.url)
        await shop.answer(approval, store=redis.url)
        assert (await shop.resume(model, store=redis.url)).text == "Over."
        async with shop.session(store=redis.url) as session:
            agent = await session.agent()
            redis.stop()
            assert "the store is down" in (await agent.call("refund", "B", on_ask="pause")).text
    assert shop.done == ["A"] and not list(home.rglob("main.jsonl"))


def test_the_command_line_pauses_lists_answers_and_resumes(project):
    with MockModel([call("Write", file_path="out.txt", content="x"), "Over."]) as model:
        paused = project.cli("run", "Start.", "--on-ask", "pause", "--output-format", "json", *model.options())
        result, [listed] = json.loads(paused.stdout), project.json("approvals")["approvals"]
        assert (paused.returncode, result["outcome"], result["approvals"]) == (3, "paused", [listed])
        assert listed.keys() >= {"id", "tool", "input", "agent", "principal", "reasons", "expires"}
        command(project, "approvals", "allow", listed["id"])
        done = project.cli("run", "--resume", result["session_id"])
    assert (done.returncode, done.stdout, (project.root / "out.txt").read_text()) == (0, "Over.\n", "x")


@pytest.mark.parametrize("in_subagent", [False, True])
async def test_a_call_whose_process_died_while_the_approver_thought_is_still_pending(shop, in_subagent):
    calls = [call("Write", file_path="out.txt", content="x"), call("note", text="after")]
    script = {"": [delegate("Pay."), "Over."], "Pay.": [calls, "Paid."]} if in_subagent else [calls, "Over."]
    with MockModel(script) as model:
        worker = [sys.executable, "-c", KILLED_BY_ITS_APPROVER, model.url(), MODELS["anthropic"]]
        assert subprocess.run(worker, cwd=shop.project).returncode == -signal.SIGKILL
        [approval] = (await shop.resume(model)).approvals
        await shop.answer(approval)
        assert (await shop.resume(model)).text == "Over."
    assert (shop.project.root / "out.txt").exists() and shop.done == ["after"]
    assert "may have had" not in model.requests[-1].text


async def test_an_approved_call_that_was_killed_is_not_run_again(project):
    script = [call("Bash", command="echo x >> count; until [ -e over ]; do sleep 0.05; done"), "Over."]
    with MockModel(script) as model:
        async with Session(project) as session:
            [approval] = (await Run(session, await session.agent(), model, "anthropic")(on_ask="pause")).approvals
            await session.approvals.allow(approval.id)
            with subprocess.Popen(project.command("run", "--resume", "last"), stdin=subprocess.DEVNULL) as process:
                await until((project.root / "count").exists)
                process.kill()
            project.write("over")
            assert (await Run(session, await session.resume("last"), model, "anthropic")(None)).text == "Over."
    assert (project.root / "count").read_text() == "x\n" and "may have had" in model.requests[-1].result.text


async def test_a_slow_approver_holds_up_only_its_own_conversation(shop):
    release = asyncio.Event()

    async def approve(request):
        if request.arguments["order"] == "slow":
            await release.wait()
        return Approval(True)

    async with shop.session(approver=approve) as session:
        slow = [asyncio.create_task((await session.agent()).call("refund", "slow")) for _ in range(2)]
        await asyncio.sleep(0)
        await asyncio.wait_for((await session.agent()).call("refund", "quick"), 30)
        release.set()
        await asyncio.gather(*slow)
    assert shop.done == ["quick", "slow", "slow"]


@pytest.mark.parametrize("since", [Policy(deny="refund"), Policy(allow="refund"), Policy(deny="Agent")])
async def test_an_approval_that_a_new_rule_makes_needless_is_withdrawn(shop, since):
    with MockModel({"": [delegate("Pay."), "Over."], "Pay.": [refund("A"), "Ended."]}) as model:
        await shop.pause(model)
        assert (await shop.resume(model, policy=since)).outcome == "done"
    assert await shop.waiting() == []


@pytest.mark.parametrize("seed", range(5))
async def test_each_approved_call_runs_once_and_in_order_whatever_the_order_of_the_answers(shop, seed):
    chooser, script, plans = random.Random(seed), {}, {}

    def step(name, depth):
        label = f"{name}{len(plans[name])}"
        plans[name].append(label)
        kind = chooser.choice(["note", "refund", "refund", *["agent"] * (depth < 2)])
        if kind == "agent":
            plan(label, depth + 1)
            return delegate(f"<{label}>")
        kinds[label] = kind
        return call("note", text=label) if kind == "note" else refund(label)

    def plan(name, depth):
        plans[name] = []
        script[f"<{name}>" if depth else ""] = [
            *([step(name, depth) for _ in range(chooser.randint(1, 3))] for _ in range(2)),
            "Over.",
        ]

    kinds, denied = {}, set()
    shop.project.write("capgraph.toml", "[roles]\nsubagent_banned = []")
    plan("m", 0)
    with MockModel(script) as model:
        async with shop.session(on_ask="pause") as session:
            finished = await Run(session, await session.agent(), model, "anthropic")()
        while finished.outcome == "paused":
            approval, allowed = chooser.choice(finished.approvals), chooser.random() < 0.7
            denied |= set() if allowed else {approval.input["order"]}
            await shop.answer(approval, allowed)
            finished = await shop.resume(model, on_ask="pause")
    assert finished.text == "Over." and sorted(shop.done) == sorted(kinds.keys() - denied)
    for labels in plans.values():
        ran = [label for label in shop.done if label in labels]
        assert ran == sorted(ran)


def test_the_terminal_takes_up_a_paused_run_and_asks(project):
    with MockModel([call("Write", file_path="out.txt", content="x"), "All written."]) as model:
        project.cli("run", "Start.", "--on-ask", "pause", *model.options())
        with Terminal(project.command("run", "--resume", "last"), cwd=project) as terminal:
            terminal.wait("Going on from the pause.", "out.txt", "yes")
            terminal.enter("y")
            terminal.wait("All written.")
    assert (project.root / "out.txt").exists() and project.json("approvals") == {"approvals": []}


async def test_cancelling_a_run_withdraws_its_questions(shop):
    @tool(read_only=True)
    async def look(key: str) -> None:
        if key == "slow":
            started.set()
            await asyncio.Event().wait()

    started = asyncio.Event()
    with MockModel([[call("look", key="private"), call("look", key="slow")]]) as model:
        async with Session(shop.project, tools=[look], policy=Policy(ask="look(key:private)")) as session:
            work = asyncio.create_task(Run(session, await session.agent(), model, "anthropic")(on_ask="pause"))
            await started.wait()
            assert len(await session.approvals.pending()) == 1
            work.cancel()
            await asyncio.wait([work])
            assert await session.approvals.pending() == []
