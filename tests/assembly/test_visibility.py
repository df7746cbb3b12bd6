"""Each visibility requirement, against the mistake that is usually made with it."""

import asyncio

import pytest

from capgraph import Policy, Session
from capgraph.assembly.assemble import assemble
from capgraph.assembly.servers import unavailable
from capgraph.core.agents import MAIN, Launch
from capgraph.core.settings import Abilities, Environment, Roles, SearchSettings
from capgraph.core.tools import Catalogue, ServerStatus
from capgraph.wire.tool_list import tools_json
from tests.support.graphs import builtin, definition, served


async def builtin_tools():
    async with Session() as session:
        return tuple(node.tool for node in (await session.agent()).graph.nodes)


BUILTINS = asyncio.run(builtin_tools())
TEAMS = frozenset({"fork", "teams"})
FIND, PURGE = served("wiki", "find"), served("wiki", "purge")
spec = pytest.mark.spec


def graph(*tools, agent=MAIN, role="main", mode="default", deny=(), loaded=(), own=(), parent=None, **environment):
    deferring = environment.pop("deferring", False)
    return assemble(
        Catalogue((*BUILTINS, *tools)),
        Environment(**environment),
        Policy(deny=deny),
        agent,
        Launch(role, mode, parent=parent),
        loaded,
        own=Catalogue(tuple(own)),
        deferring=deferring,
    )


def visible(graph):
    return [node.name for node in graph.nodes if node.state != "removed"]


def removed_by(graph, name):
    node = graph.explain(name)
    return node.trail[-1].stage if node.state == "removed" else None


@spec("R02")
def test_stages_run_in_order_and_a_removed_tool_is_never_deferred():
    seen = graph(FIND, PURGE, deny=["mcp__wiki__purge"])
    assert [step.stage for step in seen.explain(FIND.name).trail] == [
        *("pool", "environment", "deny", "role", "agent", "deferral")
    ]
    assert PURGE not in seen.deferrable
    assert graph(PURGE, deny=["mcp__wiki"], loaded=[PURGE.name]).found == ()


@spec("R04")
def test_a_subagent_assembles_afresh_unless_children_are_confined():
    parent = graph(agent=definition(["Agent", "Read"]))
    assert "Write" in visible(graph(role="subagent", parent=parent))
    assert visible(graph(role="subagent", parent=parent, roles=Roles(confine_children=True))) == ["Read"]


@spec("R06", "R07")
def test_partitions_go_by_origin_and_not_by_name():
    seen = graph(served("z", "b"), served("local", "Aaa", prefix=False), builtin("zebra"), served("a", "b"))
    assert visible(seen)[-4:] == ["zebra", "Aaa", "mcp__a__b", "mcp__z__b"]
    assert seen.state("Aaa") == "deferred"
    assert removed_by(graph(served("local", "Aaa", prefix=False), deny=["mcp__local"]), "Aaa") == "deny"


@spec("R08")
@pytest.mark.parametrize("mode", ["on", "auto", "off"])
@pytest.mark.parametrize("format", ["anthropic", "openai-responses", "openai-chat"])
def test_mcp_tools_leave_the_built_in_bytes_alone(mode, format):
    search = SearchSettings(mode=mode)
    alone = tools_json(graph(search=search), format)
    for tools in ([FIND], [served("big", f"t{n}", description="x" * 2000) for n in range(100)]):
        assert tools_json(graph(*tools, search=search), format).startswith(alone[:-1])


@spec("R09", "R35")
def test_own_tools_are_appended_unsorted_and_skip_lists_and_denies():
    own = [served("db", name, origin="agent-mcp") for name in ("zap", "add", "drop")]
    options = {"agent": definition(["Read"], ["mcp__db__zap"]), "deny": ["mcp__db__drop"], "own": own}
    seen = graph(FIND, **options)
    assert visible(seen) == ["Read", "mcp__db__zap", "mcp__db__add", "mcp__db__drop"]
    assert [node.name for node in seen.nodes if node.refused] == ["mcp__db__zap", "mcp__db__drop"]
    assert visible(graph(**options, roles=Roles(filter_agent_mcp=True))) == ["Read", "mcp__db__add"]


@spec("R31", "R35")
def test_a_named_session_server_is_listed_once():
    seen = graph(FIND, PURGE, agent=definition(["Read", "mcp__wiki__purge"], shared_servers=("wiki", "wiki")))
    assert visible(seen) == ["Read", PURGE.name, FIND.name]
    assert [node.name for node in seen.nodes].count(FIND.name) == 1


@spec("R10")
@pytest.mark.parametrize(("platform", "shell"), [("linux", "Bash"), ("macos", "Bash"), ("windows", "PowerShell")])
def test_each_platform_has_its_own_shell(platform, shell):
    assert {"Bash", "PowerShell"} & set(visible(graph(platform=platform))) == {shell}


@spec("R11")
def test_no_list_revives_a_gated_tool():
    lab, agent = builtin("Lab", internal=True), definition(["SendMessage", "Lab"])
    assert visible(graph(lab, agent=agent)) == []
    assert visible(graph(lab, agent=agent, flags=TEAMS, internal=True)) == ["Lab", "SendMessage"]


@spec("R12")
def test_headless_simple_and_background_are_three_things():
    assert removed_by(graph(interactive=False), "AskUserQuestion") == "environment"
    assert "Agent" in visible(graph(interactive=False))
    assert visible(graph(FIND, simple=True)) == ["Bash", "Edit", "Read"]
    assert removed_by(graph(role="background"), "AskUserQuestion") == "role"


@spec("R13")
def test_a_server_without_tools_still_has_a_reason():
    failed = ServerStatus("cal", "failed", "exit status 3", "mend it")
    node = assemble(Catalogue(BUILTINS, (failed,)), Environment(), Policy()).explain("mcp__cal__add")
    assert (node.state, node.trail[-1].remedy) == ("removed", "mend it")
    assert "exit status 3" in str(node)


@spec("R14")
@pytest.mark.parametrize(
    ("deny", "agent", "hidden"),
    [
        ([], MAIN, False),
        (["mcp__cal"], MAIN, True),
        (["mcp__cal__add"], definition(["mcp__cal__list"]), False),
        ([], definition(["Read"]), True),
        ([], definition(None, ["mcp__*"]), True),
    ],
)
def test_a_server_that_is_out_of_reach_is_not_spoken_of(deny, agent, hidden):
    catalogue = Catalogue(BUILTINS, (ServerStatus("cal", "pending"),))
    assert assemble(catalogue, Environment(), Policy(deny=deny), agent).servers[0].hidden == hidden


@spec("R14", "R15")
def test_only_a_blanket_deny_hides():
    seen = graph(served("git", "x"), served("github", "x"), deny=["mcp__git", "Write", "Bash(rm *)", "Read(./.env)"])
    assert [node.name for node in seen.nodes if removed_by(seen, node.name) == "deny"] == ["Write", "mcp__git__x"]


@spec("R16")
@pytest.mark.parametrize(
    ("tools", "disallowed", "expected"),
    [
        ([], [], []),
        (["Read", "Grep"], ["Grep"], ["Read"]),
        (["Bash(git *)"], ["Bash(git push *)"], ["Bash"]),
        (["G*"], [], ["Glob", "Grep"]),
    ],
)
def test_lists_trim(tools, disallowed, expected):
    assert visible(graph(FIND, agent=definition(tools, disallowed))) == expected


@spec("R17", "R18")
def test_the_role_belongs_to_the_launch():
    agent = definition(["Agent", "AskUserQuestion", "Read"])
    assert visible(graph(agent=agent)) == ["Agent", "AskUserQuestion", "Read"]
    assert visible(graph(agent=agent, role="subagent")) == ["Read"]
    assert removed_by(graph(agent=definition(["*"]), role="subagent"), "TaskStop") == "role"


@spec("R19")
@pytest.mark.parametrize("role", ["subagent", "background", "teammate"])
def test_plan_mode_lets_only_exit_plan_mode_through(role):
    planning, usual = visible(graph(role=role, mode="plan")), visible(graph(role=role))
    assert set(planning) ^ set(usual) == {"ExitPlanMode"}
    assert {"Write", "ExitPlanMode"} <= set(planning)


@spec("R20")
async def test_the_plan_agent_loses_them_by_its_own_list(project):
    async with Session(project) as session:
        seen = (await session.agent("Plan", role="subagent", mode="plan")).graph
    assert {removed_by(seen, name) for name in ("Write", "Edit", "NotebookEdit", "ExitPlanMode")} == {"agent"}


@spec("R22", "R23")
def test_a_fork_has_its_parents_graph():
    parent = graph()
    assert graph(FIND, role="fork", parent=parent, deny=["Agent"]) is parent


@spec("R25", "R26")
def test_the_background_has_an_allowlist():
    seen = visible(graph(builtin("novel"), builtin("opted", background=True), role="background", flags=TEAMS))
    assert "opted" in seen
    assert not {"novel", "Agent", "AskUserQuestion", "EnterPlanMode", "SendMessage"} & set(seen)


@spec("R27")
def test_teammates_add_team_tools_and_agent():
    gained = set(visible(graph(role="teammate", flags=TEAMS))) - set(visible(graph(role="background", flags=TEAMS)))
    assert gained == {"Agent", "SendMessage", "TaskCreate", "TaskList", "TaskUpdate"}
    assert visible(graph(role="teammate")) == visible(graph(role="background"))


@spec("R29", "R30")
def test_the_mcp_prefix_passes_the_role_tables_and_nothing_else():
    bare = served("local", "lookup", prefix=False)
    roles = Roles(subagent_banned=frozenset({FIND.name, "lookup"}))
    for role in ("subagent", "background"):
        seen = graph(FIND, bare, role=role, roles=roles)
        assert (removed_by(seen, FIND.name), removed_by(seen, "lookup")) == (None, "role")
    assert removed_by(graph(FIND, role="background", deny=["mcp__*"]), FIND.name) == "deny"
    assert removed_by(graph(FIND, role="background", agent=definition(["Read"])), FIND.name) == "agent"
    assert removed_by(graph(FIND, role="background", agent=definition(None, ["mcp__wiki"])), FIND.name) == "agent"


@spec("R33")
def test_a_required_server_must_really_provide_tools():
    agent = definition(required_servers=("wiki",))
    assert "not configured" in unavailable(agent, Catalogue())
    assert "pending" in unavailable(agent, Catalogue((), (ServerStatus("wiki", "pending"),)))
    assert "no tools" in unavailable(agent, Catalogue((), (ServerStatus("wiki", "connected"),)))
    assert unavailable(agent, Catalogue((FIND,))) is None


@spec("R37", "R41")
def test_one_small_tool_is_deferred():
    assert [tool.name for tool in graph(FIND).deferrable] == ["NotebookEdit", "WebFetch", FIND.name]


@spec("R38")
def test_always_load_keeps_a_tool_resident_and_beats_no_deny():
    tool = served("wiki", "find", always_load=True)
    assert tool in graph(tool).resident
    assert removed_by(graph(tool, deny=["mcp__wiki"]), tool.name) == "deny"


@spec("R39")
def test_auto_weighs_once_and_does_not_flip():
    auto = {"search": SearchSettings(mode="auto"), "abilities": Abilities(context_window=20_000)}
    big = served("big", "one", description="x" * 9000)
    assert graph(FIND, **auto).deferrable == ()
    assert graph(FIND, big, **auto, loaded=[big.name]).state(FIND.name) == "deferred"
    assert graph(FIND, **auto, deferring=True).state(FIND.name) == "deferred"


@spec("R40")
@pytest.mark.parametrize(
    "options",
    [
        {"deny": ["ToolSearch"]},
        {"agent": definition([FIND.name])},
        {"search": SearchSettings(mode="off")},
        {"abilities": Abilities(deferral="none")},
        {"abilities": Abilities(deferral="dispatch"), "deny": ["CallTool"]},
    ],
)
def test_nothing_is_stranded(options):
    seen = graph(FIND, **options)
    assert (seen.deferral, seen.deferrable, seen.state(FIND.name)) == ("none", (), "loaded")


@spec("R40")
def test_call_tool_goes_with_tool_search():
    seen = graph(
        FIND, agent=definition(["ToolSearch", "mcp__wiki"]), role="background", abilities=Abilities(deferral="dispatch")
    )
    assert [tool.name for tool in seen.resident] == ["CallTool", "ToolSearch"]


@spec("R42")
def test_found_tools_keep_their_discovery_order():
    seen = graph(FIND, PURGE, loaded=[PURGE.name, "unknown", "Read", FIND.name, PURGE.name])
    assert seen.found == (PURGE, FIND)
    assert seen.resident == graph().resident


def test_a_models_limit_on_tools_is_never_passed():
    many = [served("s", f"t{n:03}") for n in range(200)]
    limited = Abilities(max_tools=128)
    direct = graph(*many, abilities=limited, search=SearchSettings(mode="off"))
    assert len(direct.resident) == 128
    assert "limit of 128" in str(direct.explain(many[-1].name))
    searched = graph(*many, abilities=limited, loaded=[tool.name for tool in many])
    assert (len(searched.resident) + len(searched.found), searched.found[-1]) == (128, many[-1])


@spec("R19")
def test_tools_that_plan_mode_always_refuses_stay_visible_and_are_marked():
    seen = graph(PURGE, served("wiki", "find", access="reads"), mode="plan")
    assert {node.name for node in seen.nodes if node.refused} == {"Write", "Edit", "NotebookEdit", PURGE.name}
    assert seen.state("Write") == "loaded"
    assert not any(node.refused for node in graph(PURGE).nodes)
