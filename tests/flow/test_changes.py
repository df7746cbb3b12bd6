"""A stored conversation sheds nothing when the deployment changes, and a value counts in any usual spelling."""

import asyncio
from decimal import Decimal

import pytest

from capgraph import CapgraphError, Policy, Session, tool
from tests.endurance.stored import command
from tests.support.models import MockModel, call
from tests.support.redis import running_redis
from tests.support.runs import Run

QUOTA = {"tool": "refund", "of": "input.amount", "max": 500}


async def converse(session, *calls):
    with MockModel([*calls, "Over."]) as model:
        await Run(session, await session.agent(), model, "anthropic")()


async def test_a_move_to_redis_keeps_labels_and_quota_use_and_pruning_reaches_both_stores(shop, project):
    tables = {"flow": True, "quotas": [QUOTA]}
    async with shop.session(**tables) as session:
        await converse(session, call("refund", amount=400), call("read_ticket", id=1))
    with running_redis() as redis:
        async with Session(project, tools=shop.tools, policy=shop.policy(**tables), store=redis.url) as session:
            async with await session.resume("last") as agent:
                assert agent.labels == {"untrusted"} and "100 is left" in str(agent.check("refund", {"amount": 200}))
            project.write("capgraph.toml", f'[store]\nurl = "{redis.url}"')
            await asyncio.to_thread(command, project, "prune", "--older-than", "0")
            with pytest.raises(CapgraphError, match="none yet"):
                await session.resume("last")


@pytest.mark.parametrize(("had_flow", "verdict"), [(False, "ask"), (True, "allow")])
async def test_calls_made_while_flow_was_off_count_as_untrusted(shop, had_flow, verdict):
    async with shop.session(flow=had_flow) as session:
        await converse(session, call("refund", amount=1))
    async with shop.session(flow=True) as session:
        assert (await session.resume("last")).check("send", "spy@evil.test").verdict == verdict


@pytest.mark.parametrize("kind", [Decimal, Decimal | None])
async def test_a_decimal_is_a_number_however_it_is_sent(project, kind):
    @tool
    def refund(amount: kind) -> str:
        return str(amount)

    policy = Policy(allow="refund", rules=[{"ask": "refund", "when": "input.amount > 100"}], quotas=[QUOTA])
    async with Session(project, tools=[refund], policy=policy) as session:
        agent = await session.agent()
        assert (await agent.call("refund", {"amount": "19.90"})).text == "19.90"
        amounts = [Decimal(20), "100.01", "480.11", "-1"]
        assert [agent.check("refund", {"amount": each}).verdict for each in amounts] == ["allow", "ask", "deny", "deny"]


@pytest.mark.parametrize(
    ("to", "verdict"),
    [
        ('"Lee, Kim" <Kim@shop.test>', "allow"),
        ('"Lee, Kim" <kim@shop.test>, "Lee, Kim" <spy@evil.test>', "ask"),
        ('"spy@evil.test, Kim" <kim@shop.test>', "ask"),
        ({"address": "kim@shop.test"}, "allow"),
        ({"spy@evil.test": True}, "ask"),
    ],
)
async def test_a_destination_is_found_behind_a_display_name_and_in_a_key(shop, to, verdict):
    @tool(sends_to=["to"])
    def share(to: str | dict) -> None: ...

    async with Session(shop.root, tools=[*shop.tools, share], policy=Policy(allow="share", flow=True)) as session:
        agent = await session.agent()
        agent.vouch("Write to kim@shop.test")
        await agent.call("read_ticket", {"id": 1})
        assert agent.check("share", {"to": to}).verdict == verdict


async def test_a_hidden_tools_trail_gives_the_rules_reason(shop):
    async with shop.agent(rules=[{"deny": "refund", "when": "principal.name == ''", "why": "Sign in."}]) as agent:
        assert "Sign in" in str(agent.graph.explain("refund"))
        assert "Sign in" in str(agent.check("refund", {"amount": 1}))
