"""A decision under 100 conditions, a quota and `[flow]`, early and late in a conversation, against spawning `true`."""

import subprocess
from functools import partial

from benchmarks.measure import Row, in_turn, milliseconds, need, new_folder
from capgraph import Policy, Session, tool

ROUNDS = 300
CALLS = 5_000
PAYMENT = {"to": "customer0@example.com", "amount": 5}


@tool(read_only=True, returns=["untrusted"])
def read_ticket() -> str:
    return "Where is my refund?"


@tool(sends_to=["to"], returns=[])
def pay(to: str, amount: int) -> dict:
    return {"receipt": f"R-{amount}"}


@tool(read_only=True, returns=[])
def customer(number: int) -> dict:
    return {"email": f"customer{number}@example.com"}


async def conversation(session, calls):
    agent = await session.agent(principal="sam")
    await agent.call("read_ticket", {})
    for number in range(calls // 2):
        for name, given in (("customer", {"number": number}), ("pay", PAYMENT)):
            assert not (await agent.call(name, given)).is_error
    assert agent.check("pay", PAYMENT).verdict == "allow"
    return partial(milliseconds, agent.check, "pay", PAYMENT)


async def rows():
    rules = [{"ask": "pay", "when": f"input.amount > {1000 + n} && principal.name != 'boss{n}'"} for n in range(100)]
    policy = Policy(allow="pay", rules=rules, quotas=[{"tool": "pay", "of": "input.amount", "max": 10**9}], flow=True)
    async with Session(new_folder(), tools=[read_ticket, pay, customer], policy=policy) as session:
        checks = [await conversation(session, calls) for calls in (2, CALLS)]
        spawning = partial(milliseconds, subprocess.run, [need("true")])
        early, late, spawn = (each * 1e3 for each in in_turn(ROUNDS, *checks, spawning))
    yield Row("Deciding under 100 conditions, a quota and flow", "µs", late, "spawning `true`", spawn, at_most=1)
    yield Row(f"The same after {CALLS:,} calls", "µs", late, "after 2 calls", early, at_most=1.2)
