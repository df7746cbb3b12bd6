"""Conditions, quotas and calls that wait for approval, on a shared Redis. CHAOS_CALLS scales a run."""

import asyncio
import itertools
import os
import random
import re
from collections import Counter
from contextlib import AsyncExitStack, chdir, suppress

import psutil
import pytest

from capgraph import Paused, Policy, Session, tool
from tests.endurance.chaos import CALLS, SEED, Chaos
from tests.endurance.test_chaos import nothing_left, outcome, served_as
from tests.support.gateway import LEGACY, MODERN, Posting, audit_lines, over_http
from tests.support.redis import running_redis
from tests.support.servers import ServerLog, command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600 if "CHAOS_CALLS" in os.environ else 120)]

TOKENS = {name: f"{name}-0123456789abcdef" for name in ("ada", "bo", "lead")}
SETTINGS = """
tool_search.mode = "off"
permissions.allow = ["mcp__bank"]
mcp.bank.command = {bank}
store.url = "{store}"
gateway.approvers = ["lead"]
rules = [
  {{ ask = "mcp__bank__pay", when = "input.amount > 50" }},
  {{ deny = "mcp__bank__pay", when = "input.amount > 90 && principal.name != 'ada'" }},
]
quotas = [{{ tool = "mcp__bank__pay", of = "input.amount", max = {quota}, per = "principal" }}]
"""


class Payments:
    """Ada pays three times as often as Bo, and uses up her quota towards the end."""

    def __init__(self, log, calls):
        self.log, self.quota = log, calls * 6
        self.kinds, self.paid, self.spent = Counter(), set(), Counter()
        self._random, self._ids = random.Random(SEED), itertools.count()

    async def make(self, clients, lead):
        who, amount = self._random.choice(["ada", "ada", "ada", "bo"]), self._random.randint(1, 100)
        arguments = {"id": next(self._ids), "who": who, "amount": amount}
        client = clients[who, self._random.choice([LEGACY, MODERN])]

        async def attempt():
            return outcome(await client.request("tools/call", name="bank__pay", arguments=arguments))

        kind, results = "at once", [await attempt()]
        if waiting := re.search(r"approvals allow (\w+)", results[0][1]):
            kind = self._random.choice(["allow", "allow", "allow", "deny"])
            url = next(lead.urls).replace("/mcp", f"/approvals/{waiting[1]}/{kind}")
            (await lead.http.post(url, json={}, headers=lead.headers)).raise_for_status()
            results = await asyncio.gather(*(attempt() for _ in range(3)))
        successes = sum(not failed for failed, _ in results)
        if amount > 90 and who == "bo":
            assert not waiting and not successes, results
            kind = "denied by condition"
        elif not successes and any("quota" in text for _, text in results):
            kind = "over quota"
        else:
            assert (bool(waiting), successes) == (amount > 50, kind != "deny"), (arguments, results)
        self.kinds[kind] += 1
        if successes:
            self.paid.add(arguments["id"])
            self.spent[who] += amount

    async def settle(self, clients):
        ran = [event["arguments"]["id"] for event in self.log.events("call")]
        assert sorted(ran) == sorted(self.paid), "a payment ran twice, or without a result that says so"
        for who, spent in self.spent.items():
            assert spent <= self.quota
            if who == "ada":  # the store counted what ran, and nothing else
                arguments = {"amount": self.quota + 1}
                said = outcome(await clients[who, MODERN].request("tools/call", name="bank__pay", arguments=arguments))
                assert f"and {self.quota - spent} is left" in said[1]
        print(f"\npayments: {dict(self.kinds)}; spent of {self.quota}: {dict(self.spent)}")


async def test_through_two_replicas(project, home, monkeypatch):
    """Each request goes to the other replica than the one before. An approved payment is sent three times at once."""
    chaos, payments = Chaos(project), Payments(ServerLog(project.root.parent / "bank.log"), CALLS)
    turns = itertools.count()

    async def make(tool, arguments):
        if (turn := next(turns)) % 4 == 0:
            await payments.make(clients, clients["lead", MODERN])
        client = clients["bo", (LEGACY, MODERN)[turn % 2]]
        client.heard.clear()
        return outcome(await client.request("tools/call", name=served_as(tool), arguments=arguments))

    async with AsyncExitStack() as stack:
        store, bank = stack.enter_context(running_redis()).url, list(command(["pay"], log=payments.log))
        settings = SETTINGS.format(bank=bank, store=store, quota=payments.quota)
        for name, token in TOKENS.items():
            monkeypatch.setenv(f"{name}_token", token)
            settings += f'gateway.tokens.{name} = {{ agent = "main", env = "{name}_token" }}\n'
        project.write("capgraph.toml", settings)
        replicas, clients = [await stack.enter_async_context(over_http(project)) for _ in range(2)], {}
        for name, version in itertools.product(TOKENS, (LEGACY, MODERN)):
            client = Posting(*(each.url for each in replicas), version=version, token=TOKENS[name])
            clients[name, version] = await stack.enter_async_context(client)
        for _ in replicas:
            await client.tools()
        await chaos.drive(make, psutil.Process(replicas[0].process.pid))
        await payments.settle(clients)
    assert len(payments.kinds) >= 4
    assert sum(line.get("approved_by") == "lead" for line in audit_lines(project)) >= payments.kinds["allow"]
    await chaos.settle(home)


async def test_calls_that_pause_in_one_session_and_go_on_in_another(project):
    """Eight conversations at once share their principal's quota. Each approved call is made twice."""
    ran, kinds, rng, count = [], Counter(), random.Random(SEED), CALLS // 8
    policy = Policy(
        allow=["pay"],
        rules=[{"ask": "pay", "when": "input.amount > 50"}],
        quotas=[{"tool": "pay", "of": "input.amount", "max": (quota := count * 35), "per": "principal"}],
    )

    @tool
    async def pay(id: int, amount: int) -> str:
        """Pay an invoice."""
        ran.append((id, amount))
        return "paid"

    async def converse(ids):
        for id in ids:
            arguments, (first, second) = {"id": id, "amount": rng.randint(1, 100)}, rng.sample(sessions, 2)
            try:
                async with await first.agent(principal="ada") as agent:
                    kinds["over quota" if (await agent.call("pay", arguments)).is_error else "at once"] += 1
            except Paused as paused:
                [approval] = paused.approvals
                await second.approvals.allow(approval.id, by="lead")
                async with await second.resume(approval.conversation, principal="ada") as agent:
                    kinds["over quota" if (await agent.call("pay", arguments)).is_error else "resumed"] += 1
                    with suppress(Paused):
                        assert (await agent.call("pay", arguments)).is_error

    with running_redis() as redis, nothing_left(), chdir(project):
        options = {"tools": [pay], "builtins": False, "policy": policy, "on_ask": "pause", "store": redis.url}
        async with Session(**options) as one, Session(**options) as other:
            sessions, ids = [one, other], iter(range(count))
            await asyncio.gather(*(converse(ids) for _ in range(8)))
    print(f"\n{count:,} conversations: {dict(kinds)}")
    assert len(ran) == len(dict(ran)) == kinds["at once"] + kinds["resumed"] and len(kinds) == 3
    assert quota - 100 < sum(dict(ran).values()) <= quota
