"""One session for many tenants, and tools that know who is calling."""

import asyncio
import json
import re
from decimal import Decimal
from functools import partial
from uuid import UUID

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from capgraph import Approval, Busy, CapgraphError, Paused, Policy, Principal, Session, ToolContext, tool
from capgraph.events import CallProgress
from capgraph.integrations.otel import Spans
from tests.endurance.stored import command, state
from tests.support.models import MockModel, call
from tests.support.runs import Run, delegate, running


@tool
def refund(order: str) -> str:
    return f"refunded {order}"


async def talk(session, agent, script, prompt="Start.", **options):
    with MockModel(script) as model:
        await Run(session, agent, model, "anthropic")(prompt, **options)
    return model.requests


async def test_a_conversation_belongs_to_its_principal(project):
    async with Session(project) as session:
        async with await session.agent(principal="a", instructions="Speak French.") as agent:
            await talk(session, agent, ["Bonjour."], "My secret.")
        for principal in ("b", None):
            for wanted in ("last", agent.conversation_id):
                with pytest.raises(CapgraphError, match="It has none yet"):
                    await session.resume(wanted, principal=principal)
        [request] = await talk(session, await session.resume("last", principal="a"), ["Encore."])
    assert "My secret." in request.text and "Speak French." in request.system


async def test_a_remembered_approval_belongs_to_its_principal_and_the_log_names_both(project, home):
    async def approve(request):
        return Approval(request.principal.name == "a", remember=True, by="manager")

    async def refused(session, principal):
        return (await (await session.agent(principal=principal)).call("refund", "A")).is_error

    async with Session(project, tools=[refund], approver=approve) as session:
        assert [await refused(session, principal) for principal in ("a", "b")] == [False, True]
    async with Session.from_project(project, tools=[refund]) as session:
        assert [await refused(session, principal) for principal in ("a", "b", None)] == [False, True, True]
        assert await session.approvals.forget("a") and await refused(session, "a")
    first = json.loads(next(home.rglob("audit.jsonl")).read_text().splitlines()[0])
    assert (first["principal"], first["approved_by"]) == ("a", "manager")


async def test_approvals_are_listed_and_answered_by_principal(project):
    async with Session(project, tools=[refund], on_ask="pause") as session:
        with pytest.raises(Paused):
            await (await session.agent(principal="a")).call("refund", "A")
        [approval] = await session.approvals.pending(principal="a")
        assert await session.approvals.pending(principal="b") == []
        with pytest.raises(CapgraphError, match="No approval"):
            await session.approvals.allow(approval.id, principal="b")


async def test_a_further_policy_binds_one_conversation_its_subagents_and_its_resume(project):
    async with Session(project, tools=[refund], policy=Policy(allow="refund")) as session:
        async with await session.agent(policy=Policy(deny="refund(order:A)")) as agent:
            script = {"": [delegate("Pay."), "Over."], "Pay.": [call("refund", order="A"), "No."]}
            assert "denied by refund(order:A)" in (await talk(session, agent, script))[-1].result.text
        assert (await session.agent()).check("refund", "A").verdict == "allow"
        with pytest.raises(CapgraphError, match="policy of its own"):
            await session.resume(agent.conversation_id)
        assert (await session.resume("last", policy=Policy(deny="refund"))).graph.state("refund") == "removed"


async def test_a_tool_is_told_who_calls_and_the_model_cannot_say(project):
    @tool(read_only=True)
    def whoami(context: ToolContext[dict], greeting: str) -> str:
        context.progress("looking")
        return f"{greeting} {context.principal.name} of {context.principal.groups[0]} at {context.deps['db']}"

    async with Session(project, tools=[whoami]) as session:
        session.listen((events := []).append)
        agent = await session.agent(principal=Principal("ann", ("staff",)), deps={"db": "eu"})
        assert (await agent.call("whoami", "hello")).text == "hello ann of staff at eu"
        assert "Invalid input" in (await agent.call("whoami", {"greeting": "x", "context": {}})).text
        assert list(agent.graph.explain("whoami").tool.spec.input_schema["properties"]) == ["greeting"]
    assert [event.message for event in events if isinstance(event, CallProgress)] == ["looking"]


async def test_a_partial_keeps_its_name_and_a_decimal_takes_a_number(project):
    def pay(tenant: str, amount: Decimal) -> str:
        return f"{tenant} {amount!r}"

    async with Session(project, tools=[tool(partial(pay, tenant="a"), read_only=True)]) as session:
        agent = await session.agent()
        for given in (500, 19.99, "0.10"):
            assert (await agent.call("pay", {"amount": given})).text == f"a Decimal('{given}')"
        for given in ("NaN", "much"):
            assert (await agent.call("pay", {"amount": given})).is_error


async def test_an_exception_is_masked_for_the_model_and_logged_whole(project, caplog):
    @tool(read_only=True)
    def query() -> str:
        raise ConnectionError("postgresql://app:hunter2@db/shop")

    async with Session(project, tools=[query]) as session:
        result = await (await session.agent()).call("query", {})
    assert "ConnectionError" in result.text and "hunter2" not in result.text
    assert "Traceback" in caplog.text and "in query" in caplog.text


async def test_without_builtins_the_model_learns_nothing_of_the_machine(project):
    project.write("AGENTS.md", "Use tabs.")
    large = tool(lambda: "x" * 80_000, name="export", read_only=True)
    async with running(project, [call("export"), "Over."], builtins=False, tools=[large]) as run:
        await run()
    request = run.model.requests[-1]
    assert not re.search(rf"software|Use tabs|{project.root}|\.local", request.raw.decode())
    assert "ask for less" in request.result.text


async def test_a_large_result_is_saved_where_no_other_principal_may_read_it(project):
    large = tool(lambda: "x" * 80_000, name="export", read_only=True)
    async with Session(project, tools=[large]) as session:
        a, b = [await session.agent(principal=name) for name in "ab"]
        path = re.search(r"is in (\S+)", (await a.call("export", {})).text)[1]
        assert [each.check("Read", path).verdict == "allow" for each in (a, b)] == [True, False]


async def test_every_event_has_a_plain_json_form(project):
    async with running(project, [[call("Glob", pattern="*"), call("refund", order="A")]], tools=[refund]) as run:
        await run(on_ask="pause")
    plain = {each["type"]: each for each in (event.as_json() for event in run.events)}
    assert json.loads(json.dumps(plain)) == plain
    assert plain["call_finished"]["decision"]["verdict"] == "allow" and not plain["call_finished"]["result"]["is_error"]
    assert plain["call_paused"]["approvals"] == plain["agent_finished"]["approvals"] != []


async def test_pruning_deletes_only_what_is_old_and_waits_for_nothing(project, home):
    async with Session(project, tools=[refund]) as session:
        for name, reply in (("old", "Bye."), ("waiting", call("refund", order="A"))):
            async with await session.agent(principal=name) as agent:
                await talk(session, agent, [call("Glob", pattern="*"), reply], on_ask="pause")
        [log] = home.rglob("audit.jsonl")
        before = log.read_text()
        await asyncio.to_thread(command, project, "prune", "--older-than", "1")
        assert log.read_text() == before and len(list(home.rglob("main.jsonl"))) == 2
        await asyncio.to_thread(command, project, "prune", "--older-than", "0")
        assert log.read_text() == "" and len(list(home.rglob("main.jsonl"))) == 1
        await (await session.resume("last", principal="waiting")).call("Glob", "*")
        assert len(log.read_text().splitlines()) == 2


async def test_a_tools_own_span_is_under_that_of_its_call(project):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @tool(read_only=True)
    def query(name: str) -> None:
        with provider.get_tracer("shop").start_as_current_span(name):
            pass

    async with running(project, [[call("query", name=name) for name in "ab"], "Over."], tools=[query]) as run:
        run.session.listen(Spans(provider))
        await run()
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    parents = [spans[span.parent.span_id] for span in spans.values() if span.name in ("a", "b")]
    assert [span.name for span in parents] == ["execute_tool query"] * 2 and parents[0] is not parents[1]


async def test_of_two_workers_with_one_conversation_id_only_one_begins_it(project):
    async with Session(project) as session:
        first, second, other = [await session.agent(principal=name, conversation_id="t1") for name in "aab"]
        assert first.status == "new"
        await talk(session, first, ["Hello."])
        await first.aclose()
        with pytest.raises(Busy):
            await talk(session, second, [])
        assert ((await session.agent(principal="a", conversation_id="t1")).status, other.status) == ("done", "new")


@pytest.mark.parametrize("id", [7, UUID(int=7), "-x_7"])
async def test_a_conversations_id_may_be_whatever_a_service_has(project, id):
    async with Session(project, tools=[refund], on_ask="pause") as session:
        with pytest.raises(Paused):
            await (await session.agent(conversation_id=id)).call("refund", "A")
        assert (await session.resume(id)).conversation_id == str(id)


@pytest.mark.parametrize(
    "given", [{"principal": Principal("a", "not-admin")}, {"principal": "\udc80"}, {"conversation_id": "last"}]
)
async def test_an_identity_that_would_be_misread_is_refused(project, given):
    async with Session(project) as session:
        with pytest.raises(CapgraphError, match=r"takes a|resume"):
            await session.agent(**given)


async def test_pruning_keeps_an_answered_conversation_and_covers_the_network_log(project):
    async with Session(project, tools=[refund], on_ask="pause") as session:
        with pytest.raises(Paused) as paused:
            await (await session.agent()).call("refund", "A")
        await session.approvals.allow(paused.value.approvals[0].id)
        state(project, "network.jsonl").write_text('{"version": 1, "time": 1}\n')
        await asyncio.to_thread(command, project, "prune", "--older-than", "0")
        assert (await (await session.resume("last")).call("refund", "A")).text == "refunded A"
    assert state(project, "network.jsonl").read_text() == ""
