import asyncio

import pytest

from capgraph.core.actions import Connects
from capgraph.core.agents import Launch
from capgraph.core.events import Warned
from capgraph.core.ports import Approval
from capgraph.executor.approvers import ApprovalQueue
from capgraph.policy.policy import Policy


class Approver:
    def __init__(self, answer, meanwhile=lambda request: None):
        self.answer, self.meanwhile = answer, meanwhile
        self.requests, self.busy = [], False

    async def __call__(self, request):
        assert not self.busy
        self.busy = True
        self.requests.append(request)
        await asyncio.sleep(0)
        self.meanwhile(request)
        self.busy = False
        return self.answer


@pytest.mark.spec("R24")
async def test_with_nobody_to_ask_the_refusal_names_the_rule_that_would_allow_it(bench):
    outcome = await bench.call("Write", file_path="docs/a.md", content="x")
    assert (outcome.unanswered, outcome.decision.verdict) == (True, "deny")
    assert "nobody to ask" in outcome.result.text and "Edit(./docs/a.md)" in outcome.result.text
    assert not (bench.root / "docs").exists()


async def test_dont_ask_never_asks(bench):
    bench.launch, bench.approver = Launch(mode="dontAsk"), Approver(Approval(True))
    outcome = await bench.call("Write", file_path="a", content="x")
    assert (outcome.unanswered, outcome.decision.verdict, bench.approver.requests) == (False, "deny", [])


async def test_a_request_shows_the_change_and_the_answer_reaches_the_model(bench):
    bench.approver = Approver(Approval(False, message="use b instead"))
    assert "use b instead" in (await bench.call("Write", file_path="a", content="hello\n")).result.text
    [request] = bench.approver.requests
    assert (request.agent, request.tool, "+hello" in request.preview) == ("worker", "Write", True)


async def test_prompts_come_one_at_a_time_and_always_allow_spares_the_rest(bench):
    bench.add("deploy", access="unknown")
    for remember, prompts in ((False, 4), (True, 1)):
        bench.approver = Approver(Approval(True, remember))
        batches = await asyncio.gather(*(bench.run(("deploy", {}), ("deploy", {})) for _ in range(2)))
        assert [outcome.result.text for batch in batches for outcome in batch] == ["ok"] * 4
        assert len(bench.approver.requests) == prompts


@pytest.mark.parametrize(
    ("tool", "arguments", "suggested"),
    [
        ("Write", {"file_path": "a[1]*.md", "content": ""}, [r"Edit(./a\[1\]\*.md)"]),
        ("Write", {"file_path": "~/notes.md", "content": ""}, ["Edit(~/notes.md)"]),
        ("Write", {"file_path": "capgraph.toml", "content": ""}, []),
        ("Write", {"file_path": "asked", "content": ""}, []),
        ("WebFetch", {"url": "https://Docs.Example.test/a", "prompt": "x"}, ["WebFetch(domain:docs.example.test)"]),
    ],
)
async def test_suggestions_are_narrow_and_would_work(bench, tool, arguments, suggested):
    bench.policy, bench.approver = Policy(ask=["Edit(asked)"]), Approver(Approval(False))
    await bench.run((tool, arguments))
    assert [rule.text for rule in bench.approver.requests[0].suggested] == suggested


async def test_a_deny_that_arrives_during_the_prompt_wins(bench):
    tool = bench.add("deploy", access="unknown")
    bench.approver = Approver(Approval(True), lambda request: bench.switch_mode("plan"))
    assert (await bench.call("deploy")).decision.verdict == "deny"
    assert not tool.received


@pytest.mark.spec("R45")
async def test_an_approver_cannot_change_what_runs(bench):
    tool = bench.add("deploy", access="unknown")
    bench.approver = Approver(Approval(True), lambda request: request.arguments["to"].append("prod"))
    await bench.call("deploy", to=["test"])
    assert tool.received == [{"to": ["test"]}]


@pytest.mark.parametrize("approver", [Approver("yes"), Approver(Approval("no")), Approver(None, lambda _: 1 / 0)])
async def test_a_broken_approver_denies(bench, approver):
    tool, bench.approver = bench.add("deploy", access="unknown"), approver
    assert "the approver" in (await bench.call("deploy")).result.text
    assert not tool.received


async def test_an_approval_that_cannot_be_saved_still_holds_once(bench):
    def full(rules):
        raise OSError("disk full")

    bench.add("deploy", access="unknown")
    bench.approver, bench.remember = Approver(Approval(True, remember=True)), full
    assert (await bench.call("deploy")).result.text == "ok"
    assert any(isinstance(event, Warned) and "disk full" in event.message for event in bench.events)


async def test_an_action_that_comes_up_while_running_is_judged_and_asked_about_once(bench):
    async def follow(arguments, context):
        hosts = ("new.test", "new.test", "bad.test")
        return " ".join([(await context.authorise(Connects(host))).verdict for host in hosts])

    bench.add("follow", follow)
    bench.policy, bench.approver = Policy(deny=["WebFetch(domain:bad.test)"]), Approver(Approval(True))
    assert (await bench.call("follow")).result.text == "allow allow deny"
    assert len(bench.approver.requests) == 1


async def test_a_queue_holds_labelled_requests_side_by_side(bench):
    bench.add("deploy", access="unknown")
    queue = bench.approver = ApprovalQueue()
    calls = [asyncio.create_task(bench.call("deploy", n=n)) for n in range(3)]
    first, second, third = [await anext(queue) for _ in calls]
    assert (first.request.agent, queue.pending) == ("worker", (first, second, third))
    assert second.allow() and first.deny("not now") and calls[2].cancel()
    await asyncio.wait(calls)
    assert "not now" in calls[0].result().result.text and calls[1].result().result.text == "ok"
    assert not third.allow() and not queue.pending


async def test_a_queue_denies_at_its_timeout(bench):
    bench.add("deploy", access="unknown")
    bench.approver = ApprovalQueue(timeout=0.01)
    assert "timed out" in (await bench.call("deploy")).result.text
    assert not bench.approver.pending


async def test_an_approved_search_shows_what_it_was_asked_about(bench, project):
    project.write("hr/pay.csv", "needle")
    project.write("hr/id.pem", "needle")
    bench.policy, bench.approver = Policy(ask=["Read(hr/**)", "Read(*.pem)"]), Approver(Approval(True))
    text = (await bench.call("Grep", pattern="needle", path="hr")).result.text
    assert "pay.csv" in text and "id.pem" not in text
