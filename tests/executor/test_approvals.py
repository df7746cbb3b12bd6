import asyncio

import pytest

from capgraph import Approval, ApprovalQueue, Policy
from capgraph.events import Warned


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
    assert (bench.audit()[-1]["outcome"], outcome.decision.verdict) == ("unanswered", "deny")
    assert "nobody to ask" in outcome.result.text and "Edit(./docs/a.md)" in outcome.result.text
    assert not (bench.root / "docs").exists()


async def test_dont_ask_never_asks(bench):
    bench.mode, bench.approver = "dontAsk", Approver(Approval(True))
    outcome = await bench.call("Write", file_path="a", content="x")
    assert (bench.audit()[-1]["outcome"], outcome.decision.verdict, bench.approver.requests) == ("refused", "deny", [])


async def test_a_request_shows_the_change_and_the_answer_reaches_the_model(bench):
    bench.approver = Approver(Approval(False, message="use b instead"))
    assert "use b instead" in (await bench.call("Write", file_path="a", content="hello\n")).result.text
    [request] = bench.approver.requests
    assert (request.agent, request.tool, "+hello" in request.preview) == ("main", "Write", True)


async def test_prompts_come_one_at_a_time_and_always_allow_spares_the_rest(bench):
    bench.add("deploy", read_only=False)
    for remember, prompts in ((False, 4), (True, 1)):
        bench.approver = Approver(Approval(True, remember))
        async with bench.agent() as agent:
            results = await asyncio.gather(*(agent.call("deploy", {}) for _ in range(4)))
        assert [result.text for result in results] == ["ok"] * 4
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
    async with bench.agent() as agent:
        await agent.call(tool, arguments)
    assert [rule.text for rule in bench.approver.requests[0].suggested] == suggested


async def test_a_deny_that_arrives_during_the_prompt_wins(bench):
    async def approve(request):
        await agent.call("EnterPlanMode", {})
        return Approval(True)

    received = bench.add("deploy", read_only=False)
    async with bench.agent(approver=approve, user=object()) as agent:
        assert "plan mode refuses" in (await agent.call("deploy", {})).text
    assert not received


@pytest.mark.spec("R45")
async def test_an_approver_cannot_change_what_runs(bench):
    received = bench.add("deploy", read_only=False)
    bench.approver = Approver(Approval(True), lambda request: request.arguments["to"].append("prod"))
    await bench.call("deploy", to=["test"])
    assert received == [{"to": ["test"]}]


@pytest.mark.parametrize("approver", [Approver("yes"), Approver(Approval("no")), Approver(None, lambda _: 1 / 0)])
async def test_a_broken_approver_denies(bench, approver):
    received, bench.approver = bench.add("deploy", read_only=False), approver
    assert "the approver" in (await bench.call("deploy")).result.text
    assert not received


async def test_an_approval_that_cannot_be_saved_still_holds_once(bench):
    bench.add("build", read_only=False)
    bench.add("deploy", read_only=False)
    bench.approver = Approver(Approval(True, remember=True))
    async with bench.agent() as agent:
        await agent.call("build", {})
        (path := bench.stored("approvals.json")).unlink()
        path.mkdir()
        assert (await agent.call("deploy", {})).text == "ok"
    assert any("could not be saved" in event.message for event in bench.of(Warned))


async def test_an_action_that_comes_up_while_running_is_judged_and_asked_about_once(bench):
    hops = ["localhost", "127.0.0.1", "localhost", "bad.localhost"]

    async def redirect(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        location = f"http://{hops.pop(0)}:{port}/{len(hops)}"
        writer.write(f"HTTP/1.1 302 Found\r\nLocation: {location}\r\nConnection: close\r\n\r\n".encode())
        writer.close()

    allow, ask, deny = (f"WebFetch(domain:{host})" for host in ("127.0.0.1", "localhost", "bad.localhost"))
    bench.policy, bench.approver = Policy(allow=allow, ask=ask, deny=deny), Approver(Approval(True))
    async with await asyncio.start_server(redirect, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with bench.agent() as agent:
            result = await agent.call("WebFetch", f"http://127.0.0.1:{port}/")
    assert not hops and deny in result.text
    assert [request.late for request in bench.approver.requests] == [True]


async def test_a_queue_holds_labelled_requests_side_by_side(bench):
    bench.add("deploy", read_only=False)
    queue = ApprovalQueue()
    async with bench.agent(approver=queue) as agent:
        calls = [asyncio.create_task(agent.call("deploy", {"n": n})) for n in range(3)]
        first, second, third = [await anext(queue) for _ in calls]
        assert (first.request.agent, queue.pending) == ("main", (first, second, third))
        called = [calls[each.request.arguments["n"]] for each in queue.pending]
        assert second.allow() and first.deny("not now") and called[2].cancel()
        await asyncio.wait(calls)
    assert "not now" in called[0].result().text and called[1].result().text == "ok"
    assert not third.allow() and not queue.pending


async def test_a_queue_denies_at_its_timeout(bench):
    bench.add("deploy", read_only=False)
    bench.approver = ApprovalQueue(timeout=0.01)
    assert "timed out" in (await bench.call("deploy")).result.text
    assert not bench.approver.pending


async def test_an_approved_search_shows_what_it_was_asked_about(bench, project):
    project.write("hr/pay.csv", "needle")
    project.write("hr/id.pem", "needle")
    bench.policy, bench.approver = Policy(ask=["Read(hr/**)", "Read(*.pem)"]), Approver(Approval(True))
    text = (await bench.call("Grep", pattern="needle", path="hr")).result.text
    assert "pay.csv" in text and "id.pem" not in text
