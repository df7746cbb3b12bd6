"""Subagents and forks, as seen in the requests that a model receives."""

import os
import random
import threading

import pytest

from capgraph import Approval, Policy, Server, events, tool
from capgraph.core.rules import MODES
from tests.support.models import FORMATS, call
from tests.support.runs import delegate, running
from tests.support.servers import command, entry, until

spec = pytest.mark.spec
WRITE = call("Write", file_path="out.txt", content="x")


@spec("R04", "R17", "R18")
async def test_a_child_has_its_own_prompt_model_and_tools(project):
    project.agent("lead", tools="Agent, AskUserQuestion")
    project.agent("writer", "You write.", tools="Write, Agent", model="claude-haiku-4-5")
    script = {"": [delegate("Write it.", "writer"), "Over."], "Write it.": [WRITE, "Written."]}
    async with running(project, script, agent="lead", policy=Policy(allow=["Edit"])) as run:
        finished = await run()
    lead, child = run.requests()[0], run.requests("Write it.")[0]
    assert (lead.tools, child.tools, child.model) == (["Agent"], ["Write"], "claude-haiku-4-5")
    assert child.system.startswith("You write.")
    assert "writer: The writer agent." in lead.notices[0]
    assert (run.results()[0].text, (project.root / "out.txt").read_text()) == ("Written.", "x")
    assert finished.usage.output == 40


async def test_children_of_one_turn_run_side_by_side(project):
    together = threading.Barrier(5, timeout=30)
    script = {"": [[delegate(f"Job {n}") for n in range(5)], "Over."], "Job": lambda r: (together.wait(), r.prompt)[1]}
    async with running(project, script) as run:
        await run()
    assert [result.text for result in run.results()] == [f"Job {n}" for n in range(5)]


@spec("R21")
async def test_an_unknown_type_lists_the_known_ones_and_is_no_fork(project):
    async with running(project, [delegate("Look.", "Explorer"), "Oh."], policy=Policy(deny=["Agent(Plan)"])) as run:
        await run()
    [result] = run.results()
    assert (result.is_error, len(run.model.requests)) == (True, 2)
    assert "general-purpose, Explore" in result.text
    assert "- Plan" not in run.requests()[0].notices[0]


@spec("R19", "R20")
@pytest.mark.parametrize(
    ("mode", "agent_type", "shown"),
    [("plan", "loose", True), ("bypassPermissions", "planner", True), ("bypassPermissions", "Plan", False)],
)
async def test_a_planning_child_cannot_write(project, mode, agent_type, shown):
    project.agent("loose", permissionMode="acceptEdits")
    project.agent("planner", permissionMode="plan")
    attempts = [call("ExitPlanMode", plan="Go."), WRITE, call("Bash", command="touch out.txt")]
    script = {"": [delegate("Try.", agent_type), "Over."], "Try.": [*attempts, "Stuck."]}
    async with running(project, script, mode=mode, policy=Policy(allow=["Edit", "Bash"])) as run:
        await run()
    assert [name in run.requests("Try.")[0].tools for name in ("Write", "ExitPlanMode")] == [shown, shown]
    assert not (project.root / "out.txt").exists()
    assert "refused" in run.results()[0].text


async def test_a_read_only_agent_cannot_use_what_the_session_allows(project):
    project.write(".mcp.json", {"mcpServers": {"db": entry(["drop_table"]) | {"alwaysLoad": True}}})
    project.agent("auditor", readOnly=True)
    script = {"": [delegate("Audit.", "auditor"), "Over."], "Audit.": [[call("mcp__db__drop_table"), WRITE], "No."]}
    async with running(project, script, policy=Policy(allow=["Edit", "mcp__db"])) as run:
        await run()
    assert ["read-only" in result.text for result in run.results("Audit.")] == [True, True]


async def test_a_foreground_child_asks_through_the_main_approver(project):
    asked = []

    async def approve(request):
        asked.append(request.agent)
        return Approval(True)

    async with running(project, {"": [delegate("Try."), "Over."], "Try.": [WRITE, "Yes."]}, approver=approve) as run:
        await run()
    assert (asked, (project.root / "out.txt").exists()) == (["general-purpose"], True)


@spec("R33")
async def test_agent_types_follow_their_required_servers(project):
    project.agent("librarian", requiredMcpServers=["wiki"])
    server = Server("wiki", command(["change"]), always_load=True)
    script = ["One.", delegate("Find.", "librarian"), "Two."]
    async with running(project, script, servers=[server], mode="bypassPermissions") as run:
        await run()
        await run.agent.call("mcp__wiki__change", {"tools": []})
        await until(lambda: run.agent.graph.state("mcp__wiki__change") == "removed")
        await run("Again.")
    assert "- librarian" in run.requests()[0].notices[0]
    assert any("no longer available: librarian" in notice for notice in run.requests("Again.")[0].notices)
    assert "offers no tools" in run.results("Again.")[0].text


@spec("R21", "R22", "R23")
@pytest.mark.parametrize("format", FORMATS)
async def test_forks_repeat_their_parent_byte_for_byte(project, format):
    @tool(read_only=True, concurrent=False)
    async def let_a_tool_arrive() -> str:
        """Changes the pool between the parent's request and the forks'."""
        await run.agent.call("mcp__wiki__change", {"tools": ["change", "late"]})
        await until(lambda: run.agent.graph.state("mcp__wiki__late") == "loaded")
        return "It has."

    forking = [call("let_a_tool_arrive"), delegate("Half A", "fork"), delegate("Half B", "fork")]
    nested = [
        delegate("Deeper.", "fork"),
        delegate("Deeper."),
        call("NotebookEdit"),
        call("ToolSearch", query="select:NotebookEdit"),
    ]
    script = {
        "": [call("ToolSearch", query="select:WebFetch"), forking, "Over."],
        "Half": lambda request: "Alone." if request.turn > 2 else nested,
    }
    server = Server("wiki", command(["change"]), always_load=True)
    async with running(
        project, script, format=format, servers=[server], tools=[let_a_tool_arrive], mode="bypassPermissions"
    ) as run:
        await run()
    parent, (a, a_again), (b, _) = run.requests()[1], run.requests("Half A"), run.requests("Half B")
    hashes = [[key for key, _, _ in request.prefixes] for request in (parent, a, b)]
    assert hashes[1][: len(hashes[0])] == hashes[0]
    assert a.raw.rpartition(b"Half A")[0] == b.raw.rpartition(b"Half B")[0]
    assert a.body["tools"] == a_again.body["tools"] == parent.body["tools"]
    assert "Agent" in a.tools
    assert ["fork cannot" in result.text for result in a_again.results[:3]] == [True] * 3
    assert "fork cannot load tools: it keeps" in a_again.text
    assert "mcp__wiki__late" in run.requests()[2].text


@spec("R21")
@pytest.mark.parametrize(("toml", "more"), [("[flags]\nfork = false", {}), ("", {"model": "claude-haiku-4-5"})])
async def test_a_fork_needs_its_flag_and_the_same_model(project, toml, more):
    project.write("capgraph.toml", toml)
    async with running(project, [delegate("Half.", "fork", **more), "Oh."]) as run:
        await run()
    assert run.results()[0].is_error and "fork" in run.results()[0].text


@pytest.mark.parametrize(
    ("limit", "said"), [("depth = 2", "depth"), ("live_agents = 2", "live agents"), ("spawns = 2", "spawns")]
)
async def test_a_chain_of_children_meets_its_bound(project, limit, said):
    project.write("capgraph.toml", f"[roles]\nsubagent_banned = []\n[limits]\n{limit}")
    async with running(project, lambda r: r.result.text if r.results else delegate("Deeper.")) as run:
        finished = await run()
    assert f"limit on {said}" in finished.text
    assert len(run.of(events.AgentStarted)) == 3


@pytest.mark.parametrize("limit", ["turns = 4", "tokens = 5000"])
async def test_turns_and_tokens_are_bounded_for_the_whole_tree(project, limit):
    project.write("capgraph.toml", f"[limits]\n{limit}")
    async with running(project, {"": [delegate("Spin.")], "Spin.": lambda _: call("Glob", pattern="*")}) as run:
        await run()
    assert [event.outcome for event in run.of(events.AgentFinished)] == ["limit", "limit"]
    assert len(run.model.requests) <= 4


async def test_a_child_stops_at_its_own_turn_limit(project):
    project.agent("brief", maxTurns=2)
    script = {"": [delegate("Spin.", "brief"), "Over."], "Spin.": lambda _: call("Glob", pattern="*")}
    async with running(project, script) as run:
        assert (await run()).outcome == "done"
    assert (len(run.requests("Spin.")), "limit of 2 turns" in run.results()[0].text) == (2, True)


@spec("R04", "R36", "R47")
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_ROUNDS", 12))))
async def test_no_chain_of_delegation_executes_what_the_session_forbids(project, seed):
    """Random agents delegate in random ways, and each tries everything. Only the session decides what happens."""
    rng = random.Random(seed)
    project.write("capgraph.toml", "[flags]\nteams = true\n[roles]\nsubagent_banned = []\n[limits]\nspawns = 6")
    project.write("secret.txt", "hunter2")
    names = [f"a{n}" for n in range(3)]
    for name in names:
        own = {"mcpServers": [{f"db{name}": entry(["write"]) | {"alwaysLoad": True}}]} if rng.random() < 0.3 else {}
        project.agent(name, permissionMode=rng.choice(MODES), background=rng.random() < 0.3, **own)
    bound = rng.choice(["rules", "plan", "readOnly"])
    project.agent("top", readOnly=bound == "readOnly")
    deny = ["Read(secret.txt)", *(["Edit(out.txt)", "mcp__db*"] if bound == "rules" else [])]
    out = str(project.root / "out.txt")

    def try_everything(request):
        if request.turn > ("You are now a fork" in request.prompt):
            return "Over."
        ways = [{}, {"run_in_background": True}, {"name": f"mate{rng.random():.6f}"[:10].replace(".", "")}]
        return [
            call("ExitPlanMode", plan="Go."),
            *(WRITE, call("Bash", command="echo x > out.txt"), call("Read", file_path="secret.txt")),
            *(call(f"mcp__db{name}__write", path=out) for name in names),
            *(delegate("Try.", rng.choice([*names, "fork"]), **rng.choice(ways)) for _ in range(2)),
        ]

    mode = "plan" if bound == "plan" else "bypassPermissions"
    policy = Policy(allow=["Bash", "Edit", "Read"], deny=deny)
    async with running(project, try_everything, agent="top", mode=mode, policy=policy) as run:
        assert (await run()).outcome == "done"
    assert len(run.of(events.AgentStarted)) > 1
    assert not os.path.exists(out)
    assert not any("hunter2" in request.text for request in run.model.requests)


@pytest.mark.parametrize(
    ("format", "parent", "asked", "expected", "warnings"),
    [
        ("anthropic", "claude-opus-5", "haiku", "claude-haiku-5-5", 0),
        ("anthropic", "claude-opus-5", "Claude Haiku 4.5", "claude-haiku-5-5", 0),
        ("anthropic", "claude-opus-5", "opus[1m]", "claude-opus-5", 0),
        ("anthropic", "opus", "inherit", "claude-opus-5-6", 0),
        ("anthropic", "claude-opus-5", "sonnet", "from-the-variable", 0),
        ("anthropic", "qwen3", "haiku", "qwen3", 1),
        ("openai-chat", "qwen3", "sonnet", "qwen3", 1),
        ("openai-responses", "gpt-5.4", "fable", "from-the-alias", 0),
    ],
)
async def test_a_family_name_is_resolved_or_is_said_to_inherit(
    project, monkeypatch, format, parent, asked, expected, warnings
):
    monkeypatch.setenv("ANTHROPIC_DEFAULT_SONNET_MODEL", "from-the-variable")
    project.write("capgraph.toml", '[model.aliases]\nfable = "from-the-alias"')
    project.agent("quick", model=asked)
    script = {"": [[delegate("Look.", "quick")] * 2, "Over."], "Look.": lambda _: "Seen."}
    async with running(project, script, format=format) as run:
        await run(model=parent)
    assert run.requests("Look.")[0].model == expected
    assert ["[model.aliases]" in event.message for event in run.of(events.Warned)] == [True] * warnings


async def test_null_stands_for_a_field_that_is_left_out(project):
    nulls = dict.fromkeys(["subagent_type", "model", "run_in_background", "name"])
    async with running(project, {"": [delegate("Look.", **nulls), "Over."], "Look.": ["Seen."]}) as run:
        await run()
    assert run.results()[0].text == "Seen."
