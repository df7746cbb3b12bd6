"""Every way in gives a call the same verdict, for the same reasons.

`check` is the reference. The other ways really make the call and approve whatever they are asked, so their verdict is
whether they asked or ran it, and their reasons are those in the audit log. `JUDGEMENT_SEEDS=200` tries more policies.
"""

import asyncio
import json
import os
import random
from collections import namedtuple
from pathlib import Path

import pytest
from click.testing import CliRunner

from capgraph import Approval, Session
from capgraph.cli.main import capgraph
from tests.support.frameworks import HOSTS, QUIET, mock_model
from tests.support.gateway import ASKABLE, over_stdio
from tests.support.models import MODELS, MockModel, call
from tests.support.servers import entry

RULES = [
    *("Bash", "Bash(touch *)", "Bash(git log *)", "Bash(cat *)", "Bash(true)"),
    *("Read(hr/**)", "Read(*.txt)", "Read(../**)", "Edit", "Edit(src/**)", "Edit(hr/**)", "Write"),
    *("mcp__db", "mcp__db__drop", "mcp__db__*", "mcp__db__find(table:pay*)"),
]
TOOLS = ["Bash", "Bash(cat *)", "Read", "Write", "Edit(src/**)", "Glob", "mcp__db", "mcp__db__find"]
PATHS = ["notes.txt", "src/a.py", "hr/pay.csv", "src/../hr/pay.csv", "link", ".env", "../outside.txt"]
NEW_PATHS = ["new.txt", "src/new.py", "hr/new.csv", ".vscode/new.json", "../new.txt"]
COMMANDS = ["true", "git log -1", "cat {old}", "touch {new}", "echo x > {new}", "cat {old} | sort", "$(echo true)"]
MODES = ["default", "default", "acceptEdits", "plan", "dontAsk", "bypassPermissions"]

Who = namedtuple("Who", "agent mode role", defaults=(None, "default", "main"))
"""`mode` is the main thread's."""
Seen = namedtuple("Seen", "verdict reasons")


@pytest.fixture(autouse=True)
def files(project, home, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    for name in ("notes.txt", "src/a.py", "hr/pay.csv", ".env", "../outside.txt"):
        project.write(name, "text\n")
    (project.root / "link").symlink_to("hr/pay.csv")
    project.write(".mcp.json", {"mcpServers": {"db": entry(["find", "drop"]) | {"alwaysLoad": True}}})


def random_call(rng):
    old, new = rng.choice(PATHS), rng.choice(NEW_PATHS)
    command = " && ".join(rng.sample(COMMANDS, rng.randint(1, 2))).format(old=old, new=new)
    return rng.choice(
        [
            ("Bash", {"command": command}),
            ("Bash", {"command": command, "timeout": 9000}),
            ("Read", {"file_path": old}),
            ("Write", {"file_path": new, "content": "x"}),
            ("Glob", {"pattern": "*", "path": os.path.dirname(old) or "."}),
            ("mcp__db__find", {"table": rng.choice(["payroll", "orders"]), "file": old}),
            ("mcp__db__drop", {}),
        ]
    )


class Log:
    """The audit log, read from where the last reading stopped."""

    def __init__(self):
        self.count = len(self.entries())

    def entries(self):
        return [json.loads(line) for log in Path.home().rglob("audit.jsonl") for line in log.read_text().splitlines()]

    def seen(self, *, asked, agent=None):
        entries = self.entries()
        fresh = [entry for entry in entries[self.count :] if agent in (None, entry["agent"])]
        self.count = len(entries)
        ran = any(entry["outcome"] == "allowed" for entry in fresh)
        assert ran or not asked, f"approved, and yet it did not run: {fresh}"
        judged = [entry["reasons"] for entry in fresh if "reasons" in entry]
        return Seen("ask" if asked else "allow" if ran else "deny", judged[-1] if judged else None)


def cli(project, *arguments, stdin):
    done = CliRunner().invoke(capgraph, ["-C", str(project.root), "--trust", *arguments], stdin)
    assert done.exit_code == 0, done.output
    return done.stdout


def check(project, who, calls):
    options = ["--as", who.role, "--mode", who.mode, *(["--agent", who.agent] if who.agent else [])]
    lines = "\n".join(json.dumps({"tool": tool, "input": given}) for tool, given in calls)
    printed = cli(project, "check", "--batch", "-", *options, stdin=lines)
    return [Seen(each["verdict"], each["reasons"]) for each in map(json.loads, printed.splitlines())]


def hook(project, who, calls):
    """A host has no CallTool, and its hook leaves the gateway's alone. So the hook is shown the call inside."""
    log = Log()
    for tool, given in calls:
        if tool == "CallTool":
            tool, inside = given["name"], given["arguments"]
            given = json.loads(inside) if isinstance(inside, str) else inside
        event = {"tool_name": tool, "tool_input": given, "permission_mode": who.mode, "agent_type": who.agent}
        reply = json.loads(cli(project, "hook", stdin=json.dumps(event)))
        if asked := reply["hookSpecificOutput"]["permissionDecision"] == "ask":
            cli(project, "hook", stdin=json.dumps(event | {"hook_event_name": "PostToolUse"}))
        yield log.seen(asked=asked)


async def real_call(project, who, calls):
    questions, log = [], Log()

    async def approve(request):
        questions.append(request)
        return Approval(True)

    async with Session.from_project(project, trust=True, approver=approve) as session:
        agent = await session.agent(who.agent, role=who.role, mode=who.mode)
        for tool, given in calls:
            questions.clear()
            checked = agent.check(tool, given)
            await agent.call(tool, given)
            yield (seen := log.seen(asked=bool(questions)))
            assert checked.verdict == seen.verdict, f"Agent.check says {checked} of {tool} {given}"


async def adapter(framework, project, who, calls):
    log = Log()
    async with Session.from_project(project, trust=True) as session:
        agent = await session.agent(who.agent, role=who.role, mode=who.mode)
        with mock_model([reply for tool, given in calls for reply in (call(tool, **given), "Done.")]) as model:
            host = framework(agent, model)
            for _ in calls:
                if waiting := await host.run():
                    await host.answer(True)
                yield log.seen(asked=bool(waiting))


async def gateway(project, who, calls):
    options, log = ["--builtins", "--mode", who.mode, *(["--agent", who.agent] if who.agent else [])], Log()
    async with over_stdio(project, *options, capabilities=ASKABLE) as client:
        await client.tools()
        for tool, given in calls:
            client.send(id="call", method="tools/call", params={"name": tool, "arguments": given})
            message = await client.receive(lambda message: "id" in message)
            if asked := message["id"] != "call":
                schema = message["params"]["requestedSchema"]
                yes = {name: schema["properties"][name].get("enum", [True])[0] for name in schema.get("required", ())}
                client.send(id=message["id"], result={"action": "accept", "content": yes})
                await client.receive(lambda message: message.get("id") == "call")
            yield log.seen(asked=asked)


async def gateways_subagent(project, who, calls):
    """The gateway's own agent is always a main thread, so have it start a subagent, whose model makes the call."""
    for tool, given in calls:
        with MockModel([call(tool, **given), "Done."]) as model:
            project.write("capgraph.toml", f'[model]\nid = "{MODELS["anthropic"]}"\nbase_url = "{model.url()}"')
            async with over_stdio(project, "--builtins", "--mode", who.mode, capabilities=ASKABLE) as client:
                log = Log()
                await client.call("Agent", subagent_type=who.agent, description="d", prompt="p")
                asked = any(message.get("method") == "elicitation/create" for message in client.heard)
                yield log.seen(asked=asked, agent=who.agent)


async def collect(answers):
    return [each async for each in answers]


def assert_all_agree(project, who, calls, *, with_hook=True):
    """Returns the verdicts."""
    expected = check(project, who, calls)
    served = gateway if who.role == "main" else gateways_subagent
    ways = {"a real call": real_call(project, who, calls), "the gateway": served(project, who, calls)}
    ways |= {framework.__name__: adapter(framework, project, who, calls) for framework in HOSTS}
    seen = {way: asyncio.run(collect(answers)) for way, answers in ways.items()}
    if with_hook:
        seen["the hook"] = list(hook(project, who, calls))
    for way, answers in seen.items():
        for made, wanted, got in zip(calls, expected, answers, strict=True):
            where = f"{way} on {made} as {who}: {got}, but check says {wanted}"
            assert got.verdict == wanted.verdict, where
            if got.reasons is None:  # a framework refuses a tool that it was never offered without consulting us
                assert way in [framework.__name__ for framework in HOSTS] and wanted.verdict == "deny", where
                continue
            assert len(got.reasons) == len(wanted.reasons), where
            for ours, theirs in zip(wanted.reasons, got.reasons, strict=True):
                assert (theirs["action"], theirs["rule"]) == (ours["action"], ours["rule"]), where
                assert theirs["why"].startswith(ours["why"]), where  # an approval adds who gave it
    return [each.verdict for each in expected]


@pytest.mark.parametrize("seed", range(int(os.environ.get("JUDGEMENT_SEEDS", "3"))))
def test_random_policies_agents_modes_and_inputs(project, seed):
    rng = random.Random(seed)
    rules = rng.sample(RULES, 7)
    project.permissions(deny=rules[:2], ask=rules[2:4], allow=rules[4:])
    project.agent("worker", tools=rng.sample(TOOLS, 5), readOnly=rng.random() < 0.25)
    who = Who(rng.choice([None, "worker"]), rng.choice(MODES))
    assert_all_agree(project, who, [random_call(rng) for _ in range(12)])


def test_calltool_is_judged_as_the_call_that_it_wraps(project):
    project.write("capgraph.toml", "[tool_search]\ndispatch = true")
    servers = {"db": entry(["find", "drop"]) | {"alwaysLoad": True}, "wiki": entry(["deferred"])}
    project.write(".mcp.json", {"mcpServers": servers})
    project.permissions(allow=["mcp__db__find"], deny=["mcp__db__find(table:pay*)"])
    inputs = [{"table": "orders"}, json.dumps({"table": "orders"}), json.dumps({"table": "payroll"})]
    calls = [("CallTool", {"name": "mcp__db__find", "arguments": given}) for given in inputs]
    calls.append(("CallTool", {"name": "mcp__db__drop", "arguments": {}}))
    assert assert_all_agree(project, Who(), calls) == ["allow", "allow", "deny", "ask"]


def test_an_agent_that_cannot_start_is_denied(project):
    """An unknown type, and a fork with its flag off.

    The hook cannot express either. The host starts the agent, from types and flags of its own that capgraph is never
    told, so there only the rules decide.
    """
    project.write("capgraph.toml", "[flags]\nfork = false")
    calls = [("Agent", {"subagent_type": name, "description": "d", "prompt": "p"}) for name in ("nobody", "fork")]
    assert assert_all_agree(project, Who(), calls, with_hook=False) == ["deny", "deny"]
    assert [seen.verdict for seen in hook(project, Who(), calls)] == ["allow", "allow"]


def test_a_child_in_plan_mode_asks_nobody_under_dontask(project):
    project.agent("planner", permissionMode="plan")
    project.permissions(ask=["Read(hr/**)"], defaultMode="dontAsk")
    who, calls = Who("planner", "dontAsk", "subagent"), [("Read", {"file_path": "hr/pay.csv"})]
    assert assert_all_agree(project, who, calls) == ["deny"]
