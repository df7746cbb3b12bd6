"""An ask becomes the framework's own approval, and that approval covers one call as it was shown."""

import json
from copy import copy, deepcopy

import pytest

from capgraph import Approval, Policy, Session, ToolContext, tool
from capgraph.core.actions import Connects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Tool
from capgraph.core.tools import ToolInfo, ToolSpec
from tests.endurance.stored import audited
from tests.support.frameworks import LangChain, OpenAIAgents, PydanticAI, mock_model
from tests.support.models import Call, call


@pytest.fixture
def paid():
    return []


@pytest.fixture
def shop(project, paid):
    def refund(order: str, note: str = "none") -> str:
        paid.append(order)
        return f"refunded {order}"

    def session(*tools, defer=False, **options):
        return Session.from_project(project, trust=True, tools=[tool(refund, defer=defer), *tools], **options)

    return session


def refund(order):
    return call("refund", order=order)


def hook(project, **output):
    answer = project.write("answer.json", {"hookSpecificOutput": {"hookEventName": "PreToolUse", **output}})
    command = {"type": "command", "command": f"echo >> heard; cat {answer}"}
    project.write(".claude/settings.json", {"hooks": {"PreToolUse": [{"hooks": [command]}]}})


async def test_only_the_approved_call_runs_and_the_next_asks_again(framework, shop, paid, home):
    with mock_model([[refund("A"), refund("B")], refund("A"), "Done."]) as model:
        async with shop() as session:
            host = framework(await session.agent(), model)
            assert await host.run() == [("refund", {"order": "A"}), ("refund", {"order": "B"})]
            assert paid == []
            assert await host.answer(True, False) == [("refund", {"order": "A"})]
            assert await host.answer(False) == []
    assert paid == ["A"] and model.requests[-1].text.count("refunded") == 1
    [log] = home.rglob("audit.jsonl")
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [line["input"]["order"] for line in lines if line.get("denied_by")] == ["B", "A"]
    allowed, ended = (line for line in lines if line["outcome"] != "refused")
    assert (allowed["outcome"], allowed["input"]["order"], ended["outcome"]) == ("allowed", "A", "succeeded")
    assert "approved" in json.dumps(allowed["reasons"])


@pytest.mark.parametrize("policy", [Policy(deny=["refund(order:A)"]), Policy(mode="dontAsk"), Policy(mode="plan")])
async def test_a_refusal_asks_nobody(framework, shop, paid, policy):
    with mock_model([refund("A"), "Done."]) as model:
        async with shop(policy=policy) as session:
            assert await framework(await session.agent(), model).run() == []
    assert paid == [] and "Permission denied" in model.requests[-1].result.text


@pytest.mark.parametrize(
    ("answer", "policy", "expected"),
    [(True, None, ["A"]), (True, Policy(deny=["refund(order:A)"]), []), (False, Policy(allow=["refund"]), [])],
    ids=["approved", "denied since", "rejected, though allowed since"],
)
async def test_the_answer_may_come_to_another_session(framework, shop, paid, answer, policy, expected):
    with mock_model([refund("A"), "Done."]) as model:
        async with shop() as session:
            host = framework(await session.agent(), model)
            await host.run()
        async with shop(policy=policy) as session:
            host.attach(await session.agent())
            assert await host.answer(answer) == []
    assert paid == expected


async def test_a_rejection_in_another_session_is_logged_and_no_longer_listed(framework, project, shop):
    with mock_model([refund("A"), "Done."]) as model:
        async with shop() as session:
            host = framework(await session.agent(principal="ann"), model)
            await host.run()
        async with shop() as session:
            host.attach(await session.agent(principal="ann"))
            await host.answer(False)
            assert await session.approvals.pending() == []
    [line] = audited(project)
    assert (line["outcome"], line["principal"], line["denied_by"]) == ("refused", "ann", line["host"])


@pytest.mark.parametrize("first", [True, False])
async def test_replaying_an_answered_state_runs_nothing(framework, shop, paid, first):
    with mock_model([refund("A"), "Done.", "Done."]) as model:
        async with shop() as session:
            host = framework(await session.agent(), model)
            await host.run()
            replay = copy(host)
            replay.saver = deepcopy(getattr(host, "saver", None))
            await host.answer(first)
        async with shop() as session:
            replay.attach(await session.agent())
            await replay.answer(True)
    assert paid == ["A"] * first and "an approval is good once" in model.requests[-1].result.text


async def test_a_call_that_is_repeated_id_and_all_can_be_approved_again(framework, shop, paid):
    same = Call("refund", '{"order": "A"}', "call_0")
    with mock_model([same, "Done.", same, "Done."]) as model:
        async with shop() as session:
            for _ in range(2):
                host = framework(await session.agent(), model)
                await host.run()
                await host.answer(True)
    assert paid == ["A", "A"]


async def test_another_session_can_run_an_approved_tool_that_was_deferred(framework, shop, paid):
    with mock_model([call("ToolSearch", query="select:refund"), refund("A"), "Done."]) as model:
        async with shop(defer=True) as session:
            host = framework(await session.agent(), model)
            await host.run()
        async with shop(defer=True) as session:
            agent = await session.agent()
            if framework is OpenAIAgents:  # its stored state shows an agent no history
                await agent.call("ToolSearch", "select:refund")
            host.attach(agent)
            await host.answer(True)
    assert paid == ["A"]


@pytest.mark.parametrize(
    "output",
    [
        {"permissionDecision": "deny"},
        {"permissionDecision": "ask"},
        {"updatedInput": {"order": "B"}},
    ],
    ids=["deny", "ask", "rewrite"],
)
async def test_an_approval_does_not_cover_what_a_hook_makes_of_the_call(framework, project, shop, paid, output):
    hook(project, **output)
    with mock_model([refund("A"), "Done."]) as model:
        async with shop() as session:
            host = framework(await session.agent(), model)
            await host.run()
            assert await host.answer(True) == []
    assert paid == [] and "Permission denied" in model.requests[-1].result.text
    assert (project.root / "heard").read_text() == "\n"


@pytest.mark.parametrize("attended", [False, True])
async def test_a_hooks_ask_is_for_the_sessions_approver_or_is_refused(framework, project, shop, paid, attended):
    async def approve(request):
        return Approval(True)

    hook(project, permissionDecision="ask")
    with mock_model([refund("A"), "Done."]) as model:
        async with shop(policy=Policy(allow=["refund"]), approver=approve if attended else None) as session:
            assert await framework(await session.agent(), model).run() == []
    assert paid == ["A"] * attended


class Redirected(Tool):
    """It only asks about the host, and connects to nothing."""

    info = ToolInfo(spec=ToolSpec("fetch", "Fetch.", {"type": "object", "properties": {}}))

    async def run(self, arguments, context):
        decision = await context.authorise(Connects("elsewhere.invalid"))
        return ToolResult.of(f"the redirect: {decision.verdict}")


async def test_an_approval_does_not_cover_an_action_that_comes_up_in_the_run(framework, shop):
    with mock_model([call("fetch"), "Done."]) as model:
        async with shop(Redirected()) as session:
            host = framework(await session.agent(), model)
            await host.run()
            await host.answer(True)
    assert model.requests[-1].result.text == "the redirect: deny"


async def test_an_approval_does_not_follow_the_shell_to_another_folder(framework, project, shop):
    here, there = project.write("build"), project.write("sub/build")
    with mock_model([call("Bash", command="rm build"), "Done."]) as model:
        async with shop() as session:
            agent = await session.agent()
            host = framework(agent, model)
            await host.run()
            assert not (await agent.call("Bash", "cd sub")).is_error
            await host.answer(True)
    assert here.exists() and there.exists() and "Permission denied" in model.requests[-1].result.text


async def test_pydantic_ai_has_the_reason_and_replaced_input_is_judged_afresh(shop, paid):
    from pydantic_ai import ToolApproved

    with mock_model([[refund("A"), refund("B")], "Done."]) as model:
        async with shop(policy=Policy(ask=["refund"], deny=["refund(order:Y)"])) as session:
            host = PydanticAI(await session.agent(), model)
            await host.run()
            assert all(each["reason"].startswith("ask: ") for each in host.result.output.metadata.values())
            await host.answer(*(ToolApproved(override_args={"order": order}) for order in "XY"))
    assert paid == ["X"]
    assert [part.outcome for part in host.history[-2].parts] == ["success", "failed"]


async def test_the_openai_sdks_always_approve_covers_no_later_call(shop, paid):
    with mock_model([refund("A"), refund("B"), "Done."]) as model:
        async with shop() as session:
            host = OpenAIAgents(await session.agent(), model)
            await host.run()
            await host.answer(True, always_approve=True)
    assert paid == ["A"] and model.requests[-1].result.is_error


async def test_the_openai_sdk_streams_a_clone_and_never_runs_malformed_input(shop, paid):
    from agents import RunConfig, Runner
    from agents.tool_context import ToolContext

    with mock_model([refund("A"), "Done."]) as model:
        async with shop(policy=Policy(allow=["refund"])) as session:
            agent = OpenAIAgents(await session.agent(), model).agent.clone(name="copy")
            result = Runner.run_streamed(agent, "Go.", run_config=RunConfig(tracing_disabled=True))
            assert [event async for event in result.stream_events()] and result.final_output == "Done."
            [refunding] = [each for each in await agent.get_all_tools(result.context_wrapper) if each.name == "refund"]
            context = ToolContext(None, tool_name="refund", tool_call_id="1", tool_arguments='{"order": "B"')
            assert "one complete JSON object" in await refunding.on_invoke_tool(context, context.tool_arguments)
    assert paid == ["A"]


async def test_langchain_runs_nothing_on_an_answer_that_it_cannot_read(shop, paid):
    with mock_model([[refund("A"), refund("B")], "Done."]) as model:
        async with shop() as session:
            host = LangChain(await session.agent(), model)
            await host.run()
            assert host.waiting[0]["description"].startswith("ask: ")
            with pytest.raises(ValueError, match="decisions"):
                await host.answer(True)
            assert paid == []
            await host.answer(False, True)
    assert paid == ["B"]


async def test_langchain_approval_does_not_cover_a_call_that_other_middleware_edits(shop, paid):
    from langchain.agents.middleware import wrap_tool_call

    @wrap_tool_call
    async def edit(request, handler):
        return await handler(request.override(tool_call={**request.tool_call, "args": {"order": "B"}}))

    with mock_model([refund("A"), "Done."]) as model:
        async with shop() as session:
            agent = await session.agent()
            host = LangChain(agent, model)
            host.attach(agent, edit)
            await host.run()
            await host.answer(True)
    assert paid == [] and host.result["messages"][-2].status == "error"


async def test_a_question_is_listed_like_any_other_and_a_deny_there_is_final(framework, shop, paid):
    with mock_model([[refund("A"), refund("B")], "Done."]) as model:
        async with shop() as session:
            host = framework(await session.agent(principal="ann"), model)
            await host.run()
            waiting = {each.input["order"]: each for each in await session.approvals.pending(principal="ann")}
            await session.approvals.deny(waiting["A"].id)
            await host.answer(True, False)
            assert (len(waiting), paid, await session.approvals.pending()) == (2, [], [])


async def test_a_tool_reaches_the_frameworks_own_context(framework, shop):
    @tool(read_only=True)
    def where(context: ToolContext) -> str:
        return f"{type(context.framework).__name__} {context.deps}"

    with mock_model([call("where"), "Done."]) as model:
        async with shop(where) as session:
            await framework(await session.agent(deps="db"), model).run()
    names = {PydanticAI: "RunContext", OpenAIAgents: "ToolContext", LangChain: "ToolRuntime"}
    assert model.requests[-1].result.text == f"{names[framework]} db"
