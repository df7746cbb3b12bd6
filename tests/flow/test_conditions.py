"""`[[rules]]` and `[[quotas]]`, from Python and from a file."""

import asyncio
import json
import subprocess
import sys
import time

import pytest

from capgraph import CapgraphError, ConfigError, Policy, Principal, Session, tool
from capgraph.core.actions import Sandboxed
from tests.support.judging import Judge

LARGE = {"ask": "refund", "when": "input.amount > 100", "why": "Large refunds need a manager."}
BUDGET = {"tool": "refund", "of": "input.amount", "max": 500}


@tool(schema={"type": "object"})
def anything(**given):
    return "ok"


async def test_a_condition_asks_only_when_it_holds_and_says_why(shop):
    async with shop.agent(rules=[LARGE]) as agent:
        assert agent.check("refund", {"amount": 100}).verdict == "allow"
        assert str(agent.check("refund", {"amount": 100.5})) == (
            "ask: refund: refund when input.amount > 100 asks first, as input.amount is 100.5. "
            "Large refunds need a manager"
        )
        assert (await agent.call("refund", {"amount": 5000})).is_error
    assert shop.ran == []


@pytest.mark.parametrize(
    "given", [{}, {"n": "7"}, {"n": None}, {"n": [1]}, {"n": float("nan")}, {"n": 1, "s": "a\0drop"}, {"n": 10**40}]
)
async def test_a_condition_that_fails_counts_against_the_call(project, given):
    risky, safe = "input.n > 5 || input.s.contains('drop')", "input.n <= 5 && !input.s.contains('drop')"
    given = {"s": "", **given}
    for policy, verdict in (
        (Policy(allow="anything", rules=[{"deny": "anything", "when": risky}]), "deny"),
        (Policy(rules=[{"allow": "anything", "when": safe}]), "ask"),
    ):
        async with Session(project, tools=[anything], policy=policy) as session:
            agent = await session.agent()
            assert agent.check("anything", given).verdict == verdict
            assert agent.check("anything", {"n": 1, "s": "", "other": 10**40}).verdict == "allow"


@pytest.mark.parametrize(
    ("written", "given"),
    [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9"), ("caf\u00e9", "caf\udcc3\udca9"), (">", ">\u0338")],
)
async def test_a_conditional_deny_holds_in_any_unicode_form(project, written, given):
    policy = Policy(allow="anything", rules=[{"deny": "anything", "when": f"input.s.contains('{written}')"}])
    async with Session(project, tools=[anything], policy=policy) as session:
        agent = await session.agent()
        assert [agent.check("anything", {"s": text}).verdict for text in (given, "the\u0301")] == ["deny", "allow"]


async def test_many_conditions_give_the_verdicts_that_each_would_alone(project):
    rules = [{"deny": "anything", "when": f"input.n == {n} // a comment"} for n in range(10)]
    rules += [{"ask": "anything", "when": "input.flag"}, {"ask": "anything", "when": lambda input: input["n"] == 20}]
    rules += [{"ask": "anything", "when": "input.s == 'caf\u00e9'"}]
    async with Session(project, tools=[anything], policy=Policy(allow="anything", rules=rules)) as session:
        agent, plain = await session.agent(), {"n": 50, "flag": False, "s": ""}
        changes = [{}, {"n": 9}, {"n": 20}, {"flag": True}, {"flag": 0}, {"s": "cafe\u0301"}]
        assert [agent.check("anything", plain | each).verdict for each in changes] == ["allow", "deny", *["ask"] * 4]
        assert [agent.check("anything", {"n": n, "s": ""}).verdict for n in (50, 3)] == ["ask", "deny"]


async def test_the_cost_of_a_condition_is_bounded(project):
    cubic = "input.l.all(a, input.l.all(b, input.l.all(c, a + b + c >= 0)))"
    async with Session(
        project, tools=[anything], policy=Policy(rules=[{"allow": "anything", "when": cubic}])
    ) as session:
        agent = await session.agent()
        assert [agent.check("anything", {"l": [0] * size}).verdict for size in (3, 5000)] == ["allow", "ask"]
    with pytest.raises(CapgraphError, match="exhausts memory"):
        Policy(rules=[{"deny": "Bash", "when": "['x']" + ".map(a, a + a)" * 40 + ".size() > 0"}])


async def test_only_a_deny_on_who_is_calling_hides_a_tool(shop):
    rules = [
        {"deny": "refund", "when": "!('staff' in principal.groups)"},
        {"deny": "send", "when": "'input' in labels"},
        {"deny": "mystery", "when": lambda principal: principal.name == "eve"},
    ]
    async with shop.session(rules=rules) as session:
        eve, sam = await session.agent(principal="eve"), await session.agent(principal=Principal("sam", ("staff",)))
        assert [eve.graph.state(name) for name in ("refund", "send", "mystery")] == ["removed", "loaded", "removed"]
        assert "when !('staff' in principal.groups)" in str(eve.graph.explain("refund"))
        assert sam.graph.state("refund") == sam.graph.state("mystery") == "loaded"


async def test_any_kind_of_rule_takes_a_condition(shop, project):
    project.write("hr/pay.csv", "salary")
    rules = [
        {"deny": "Read(hr/**)", "when": "principal.name != 'hr'"},
        {"allow": "Bash(make *)", "when": "agent == 'main' && !has(input.run_in_background)"},
    ]
    async with shop.session(rules=rules) as session:
        sam, hr = await session.agent(principal="sam"), await session.agent(principal="hr")
        assert [each.check("Bash", "cat hr/pay.csv").verdict for each in (sam, hr)] == ["deny", "allow"]
        found = [(await each.call("Grep", {"pattern": "salary"})).text for each in (sam, hr)]
        assert ["pay.csv" in text for text in found] == [False, True]
        assert sam.check("Bash", "make test").verdict == "allow"
        assert sam.check("Bash", {"command": "make test", "run_in_background": True}).verdict == "ask"


async def test_a_condition_on_reads_input_binds_no_other_tool(shop, project):
    project.write("a.txt")
    async with shop.agent(rules=[{"deny": "Read", "when": "input.file_path.endsWith('.txt')"}]) as agent:
        assert [agent.check(*call).verdict for call in (("Read", "a.txt"), ("Bash", "ls"))] == ["deny", "allow"]


def test_auto_allow_does_not_pass_over_a_conditional_ask(project):
    judge = Judge(project.root, ask=["Bash"], rules=[{"ask": "Bash", "when": "input.command == 'make'"}])
    assert [judge.bash(command, Sandboxed(auto_allow=True)).verdict for command in ("make", "cmake")] == [
        "ask",
        "allow",
    ]


async def test_a_function_cannot_change_the_input_and_fails_closed(shop):
    def meddles(input):
        input["amount"] = 9999
        return False

    async with shop.agent(
        rules=[{"deny": "refund", "when": meddles}, {"ask": "send", "when": lambda x: 1 / 0}]
    ) as agent:
        await agent.call("refund", {"amount": 1})
        assert "ZeroDivisionError" in str(agent.check("send", {"to": "a"}))
    assert shop.ran == [("refund", 1)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('[[rules]]\nask = "refund"\nwhen = "amount > 100"', "capgraph.toml:3: .*undeclared reference to 'amount'"),
        ('[[rules]]\nask = "refund"\nwhen = "input.amount >"', "capgraph.toml:3: .*does not compile"),
        ('[[rules]]\nask = "refund"\nwhen = "1 + 1"', "no condition"),
        ('[[rules]]\nask = "refund"\nwen = "true"', "did you mean `when`"),
        ('[[rules]]\nask = "refund"\ndeny = "refund"', "exactly one"),
        ('[[quotas]]\ntool = "refund"', "`max` is missing"),
        ('[[quotas]]\ntool = "refund"\nmax = 1\nwindow = "soon"', "such as 30m"),
        ('[tools.send]\nsend_to = ["to"]', "did you mean `sends_to`"),
        ('[tools."Bash(git *)"]\nirreversible = true', "write Bash"),
        ("[flow]\nenable = true", "did you mean `flow.enabled`"),
    ],
)
def test_a_faulty_table_stops_the_run_with_its_line(project, table, message):
    project.write("capgraph.toml", table)
    with pytest.raises(ConfigError, match=message):
        Session.from_project(project)


@pytest.mark.parametrize(
    "tables",
    [
        {"rules": [{"ask": "refund", "wen": "true"}]},
        {"rules": {"ask": "refund"}},
        {"rules": [{"ask": "refund", "when": lambda a, b: True}]},
        {"quotas": [{"tool": "refund"}]},
        {"quotas": [{"tool": "refund", "max": -1}]},
        {"tools": {"send": {"irreversible": "no"}}},
    ],
)
def test_a_faulty_table_in_code_is_refused(tables):
    with pytest.raises(CapgraphError):
        Policy(**tables)


async def test_what_loosens_waits_for_trust_and_what_tightens_does_not(project, shop):
    project.write(
        "capgraph.toml",
        """
        [[rules]]
        allow = "Bash(make *)"
        when = "true"
        [[rules]]
        ask = "refund"
        when = "input.amount > 100"
        [[quotas]]
        tool = "refund"
        of = "input.amount"
        max = 200
        [tools.mystery]
        returns = []
        reads = ["note"]
        [flow]
        enabled = true
        trusted_destinations = ["*@example.com"]
        """,
    )
    calls = [("Bash", "make"), ("send", "a@example.com"), ("mystery", {})]
    calls += [("refund", {"amount": 150}), ("refund", {"amount": 250}), ("mystery", {"note": "~/.ssh/id"})]
    for trust, loosened in ((False, "ask"), (True, "allow")):
        async with Session.from_project(project, trust=trust, tools=shop.tools, policy=shop.policy()) as session:
            agent = await session.agent()
            await agent.call("read_ticket", {"id": 1})
            assert [agent.check(*call).verdict for call in calls] == [*[loosened] * 3, "ask", "deny", "deny"]


def test_check_and_show_take_a_principal_groups_and_labels(project):
    project.write(
        "capgraph.toml",
        """
        [[rules]]
        deny = "Write"
        when = "principal.name == 'eve' && !('staff' in principal.groups)"
        [[rules]]
        deny = "Bash(ls *)"
        when = "'private' in labels"
        """,
    )
    denied = project.json("check", "Bash", "ls", "--label", "private")
    assert (denied["verdict"], project.json("check", "Bash", "ls")["verdict"]) == ("deny", "allow")
    assert "capgraph.toml" in json.dumps(denied)
    assert "when principal.name" in project.cli("show", "--principal", "eve").stdout
    assert "when principal.name" not in project.cli("show", "--principal", "eve", "--group", "staff").stdout


def test_cel_is_loaded_only_for_a_policy_with_a_condition():
    code = "import sys, capgraph; capgraph.Session(policy=capgraph.Policy(deny='Bash', flow=True)); print(*sys.modules)"
    assert (
        "cel_expr"
        not in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


async def test_a_quota_denies_and_says_what_is_left(shop):
    async with shop.agent(quotas=[BUDGET, {**BUDGET, "max": 900}]) as agent:
        results = [await agent.call("refund", {"amount": amount}) for amount in (300.1, 199.8, 0.2, -5, 0.1, 0.1)]
        assert [result.is_error for result in results] == [False, False, True, True, False, True]
        assert "is 500 of input.amount per conversation; this call counts 0.2, and 0.1 is left" in results[2].text
        assert "must be a number, 0 or more" in results[3].text
        assert agent.check("refund", {"amount": 1}).verdict == "deny"


async def test_a_refused_or_checked_call_counts_nothing(shop):
    async with shop.agent(rules=[LARGE], quotas=[{"tool": "refund", "max": 1}]) as agent:
        agent.check("refund", {"amount": 1})
        results = [await agent.call("refund", {"amount": amount}) for amount in (200, 1, 1)]
    assert [result.is_error for result in results] == [True, False, True]


async def test_a_quota_counts_each_command_that_its_rule_catches(shop):
    async with shop.agent(quotas=[{"tool": "Bash(echo *)", "max": 2}]) as agent:
        results = [
            await agent.call("Bash", command) for command in ("echo a; echo b; echo c", "echo a", "pwd", "echo b")
        ]
        assert [result.is_error for result in results] == [True, False, False, False]
        assert agent.check("Bash", "sh -c 'echo c'").verdict == "deny"


async def test_a_principals_quota_spans_conversations_and_lapses_with_its_window(shop, monkeypatch):
    async def refunds(principal):
        async with shop.agent(principal, quotas=[{**BUDGET, "per": "principal", "window": "24h"}]) as agent:
            return not (await agent.call("refund", {"amount": 300})).is_error

    assert [await refunds(name) for name in ("ann", "ann", "bob")] == [True, False, True]
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert await refunds("ann")


async def test_parallel_calls_cannot_race_a_quota(shop):
    async with shop.agent(quotas=[BUDGET]) as agent:
        await asyncio.gather(*(agent.call("refund", {"amount": 200}) for _ in range(8)))
    assert len(shop.ran) == 2


@pytest.mark.parametrize(
    ("tables", "name"),
    [
        ({"deny": ["Wrte"]}, "Write"),
        ({"deny": ["refnud"]}, "refund"),
        ({"rules": [{"deny": "refudn", "when": "true"}]}, "refund"),
    ],
)
async def test_a_misspelt_restriction_holds_for_the_tool_that_it_nearly_names(shop, tables, name):
    async with shop.agent(**tables) as agent:
        assert f"read as {name}" in str(agent.graph.explain(name))
        assert agent.graph.state(name) == "removed"


def test_without_its_extra_a_condition_stops_the_call_and_names_the_command(project):
    project.write("capgraph.toml", '[[rules]]\ndeny = "Read"\nwhen = "agent == \'main\'"')
    script = "import sys; sys.modules['cel_expr_python'] = None; from capgraph.cli.main import main; main()"
    command = [sys.executable, "-c", script, *project.command("check", "Read", "notes.txt")[3:]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "capgraph.toml:3" in done.stderr and "pip install '.[conditions]'" in done.stderr
