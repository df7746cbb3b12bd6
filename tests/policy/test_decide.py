"""Decisions on described actions. Nothing here runs or connects."""

import random

import pytest

from capgraph.core.actions import Connects, Filter, LeavesSandbox, Reads, Sandboxed, Spawns, Unknown, Writes
from capgraph.core.rules import MODES, VERDICTS
from tests.support.judging import ROUNDS, Judge, info, mcp_info, rules

QUERY = mcp_info("db", "query")


@pytest.fixture
def judge(project):
    return lambda **settings: Judge(project.root, **settings)


@pytest.mark.parametrize(
    ("mode", "verdicts"),
    [
        # read inside, read outside, write inside, write outside, protected write, MCP tool
        ("default", "allow ask ask ask ask ask"),
        ("acceptEdits", "allow ask allow ask ask ask"),
        ("plan", "allow ask deny deny deny deny"),
        ("dontAsk", "allow deny deny deny deny deny"),
        ("bypassPermissions", "allow allow allow allow allow allow"),
    ],
)
def test_modes(judge, mode, verdicts):
    j = judge(mode=mode)
    found = [j.read("a"), j.read("../a"), j.write("a"), j.write("../a"), j.write(".git/config"), j(QUERY).verdict]
    assert found == verdicts.split()


@pytest.mark.parametrize("mode", MODES)
def test_deny_and_ask_rules_beat_every_allow_and_mode(judge, mode):
    j = judge(mode=mode, allow=["Read", "Read(./a)", "Read(./b)"], ask=["Read(./a)", "Read(./b)"], deny=["Read(a)"])
    assert (j.read("a"), j.read("b")) == ("deny", "deny" if mode == "dontAsk" else "ask")


def test_no_allow_rule_opens_a_protected_path(judge):
    j = judge(allow=["Write", "Edit", "Edit(.claude/**)"])
    assert (j.write(".claude/settings.json"), j.write("../elsewhere")) == ("ask", "allow")


def test_flags(judge):
    assert judge(mode="bypassPermissions", disable_bypass=True).write("a") == "ask"
    assert judge(never_prompt=True).write("a") == "deny"
    blocked = judge(
        mode="bypassPermissions", allow=["Read", "Edit"], block_reads_outside=True, block_writes_outside=True
    )
    assert [blocked.read("../a"), blocked.write("../a"), blocked.write("a")] == ["deny", "deny", "allow"]


def test_more_folders(judge, tmp_path):
    j = judge(mode="acceptEdits", folders={"extra": (f"{tmp_path}/lib",), "readable": (f"{tmp_path}/results",)})
    assert [j.write("../lib/a"), j.read("../results/a"), j.write("../results/a")] == ["allow", "allow", "ask"]
    assert j.read("../project-2/a") == "ask"


def test_a_link_out_of_the_workspace_is_outside(judge, project, tmp_path):
    (project.root / "out").symlink_to(tmp_path)
    j = judge(mode="acceptEdits")
    assert j.read("out/x") == j.write("out/x") == "ask"
    assert f"a link to {tmp_path}/x" in str(j("Read", Reads(j.path("out/x"))))


@pytest.mark.parametrize("rule", ["Read", "Read(./a)", "Grep(./a)", "Read(file_path:a)"])
def test_a_read_deny_holds_for_every_tool(judge, rule):
    j = judge(mode="bypassPermissions", deny=[rule])
    assert {j.read("a", "Grep"), j.read("a", "Glob"), j.read("a", "Bash"), j.write("a", "Edit")} == {"deny"}


@pytest.mark.parametrize("rule", ["Edit", "Edit(./a)", "Write(./a)", "MultiEdit(a)"])
def test_an_edit_deny_holds_for_every_tool(judge, rule):
    j = judge(mode="bypassPermissions", deny=[rule])
    assert {j.write("a", "Write"), j.write("a", "NotebookEdit"), j.write("a", "Bash")} == {"deny"}
    assert j.read("a") == "allow"


@pytest.mark.spec("R36")
@pytest.mark.parametrize("limit", [{"deny": ["mcp__db"]}, {"deny": ["mcp__*"]}, {"disallowed": ["mcp__db__query"]}])
def test_blanket_denies_are_enforced_again_at_call_time(judge, limit):
    own = mcp_info("db", "query", origin="agent-mcp", access="reads")
    assert judge(mode="bypassPermissions", allow=["mcp__db"], **limit)(own).verdict == "deny"


@pytest.mark.spec("R16")
def test_being_in_tools_grants_nothing(judge):
    assert judge(tools=["mcp__db__query"])(QUERY).verdict == "ask"
    assert judge(tools=["Write(docs/**)"]).write("docs/a") == "ask"


def test_arguments_in_tools_confine(judge):
    tools = ["Edit(docs/**)", "Agent(a, b)", "WebFetch(domain:x.test)", "mcp__db__query(table:logs)"]
    j = judge(mode="bypassPermissions", tools=tools)
    assert [j.write("docs/a", "Edit"), j.write("src/a", "Edit")] == ["allow", "deny"]
    assert [j("Agent", Spawns(name)).verdict for name in "bc"] == ["allow", "deny"]
    assert [j("WebFetch", Connects(host)).verdict for host in ("x.test", "y.test")] == ["allow", "deny"]
    assert [j(QUERY, table=table).verdict for table in ("logs", "users")] == ["allow", "deny"]


@pytest.mark.spec("R15")
@pytest.mark.parametrize(
    ("rule", "arguments", "verdict"),
    [
        ("(table:user*)", {"table": "users"}, "deny"),
        ("(table:user*)", {"table": "logs"}, "allow"),
        ("(table:*)", {}, "allow"),
        ("(table:users)", {"table": ["logs", " users"]}, "deny"),
        ("(force:true)", {"force": True}, "deny"),
        ("(limit:0)", {"limit": 0.0}, "deny"),
        ("(path:/srv/*)", {"path": "/data/../srv/x"}, "deny"),
        ("(path:/srv/*)", {"path": "//srv/x"}, "deny"),
        ("(sql:DROP TABLE *)", {"sql": "DROP\n  TABLE t"}, "deny"),
        ("(DROP *)", {"sql": "DROP TABLE t"}, "deny"),
    ],
)
def test_rules_on_arguments_of_mcp_and_python_tools(judge, rule, arguments, verdict):
    for tool in (QUERY, info("query", "unknown")):
        assert judge(allow=[tool.name], deny=[tool.name + rule])(tool, **arguments).verdict == verdict


def test_an_allow_on_an_argument_grants_only_what_it_plainly_says(judge):
    j = judge(allow=["mcp__db__query(path:docs/*)", "mcp__db__query(docs/*)", "Write(content:*)"])
    values = ("docs/a", "docs/../.env", ["docs/a", ".env"])
    assert [j(QUERY, path=path).verdict for path in values] == ["allow", "ask", "ask"]
    assert j(QUERY, other="docs/a").verdict == j("Write", Writes(j.path("a")), content="x").verdict == "ask"


@pytest.mark.spec("R19")
@pytest.mark.parametrize("launch", [{"mode": "plan"}, {"mode": "bypassPermissions", "read_only": True}])
def test_only_what_is_known_to_be_read_only_passes(judge, launch):
    j = judge(allow=["Write", "mcp__db", "WebFetch"], **launch)
    assert j.write("a") == j(QUERY).verdict == j("Bash", Unknown("$X", "computed")).verdict == "deny"
    assert j(mcp_info("db", "look", access="reads")).verdict == j("WebFetch", Connects("x.test")).verdict == "allow"


def test_a_tool_that_always_asks(judge):
    assert judge(mode="bypassPermissions", allow=["mcp__db"])(mcp_info("db", "x", always_ask=True)).verdict == "ask"


def test_agents_by_name(judge):
    j = judge(deny=["Task(Explore)", "Agent(model:opus)"], ask=["Agent(deploy-*)"])
    assert [j("Agent", Spawns(name)).verdict for name in ("Explore", "deploy-eu", "Plan")] == ["deny", "ask", "allow"]
    assert j("Agent", Spawns("Plan"), model="opus").verdict == "deny"


def test_private_addresses_need_a_rule_that_names_them(judge):
    local = Connects("localhost", 3000, private=True)
    for allowed in ("WebFetch", "WebFetch(domain:*)", "WebFetch(domain:localhost:4000)"):
        assert judge(mode="bypassPermissions", allow=[allowed])("WebFetch", local).verdict == "deny"
    assert judge(allow=["WebFetch(domain:localhost)"])("WebFetch", local).verdict == "allow"


@pytest.mark.spec("R48")
def test_allowing_the_shell_opens_neither_the_sandbox_nor_its_network(judge):
    assert judge(allow=["Bash"])("Bash", Sandboxed(True), Connects("x.test")).verdict == "ask"
    j = judge(mode="bypassPermissions", allow=["Bash"])
    assert [j("Bash", LeavesSandbox(permitted)).verdict for permitted in (True, False)] == ["ask", "deny"]


@pytest.mark.parametrize(
    ("kind", "deny", "verdict"),
    [
        ("run", [], "allow"),
        ("run", ["mcp__db"], "allow"),
        ("run", ["Bash(rm *)"], "ask"),
        ("run", ["Edit(./a)"], "ask"),
        ("read", ["Bash(rm *)", "Edit(./a)"], "allow"),
        ("read", ["Read(./a)"], "ask"),
        ("write", ["Read(./a)"], "ask"),
    ],
)
def test_the_unknown_asks_when_a_deny_could_apply(judge, kind, deny, verdict):
    for mode in ("default", "bypassPermissions"):
        assert judge(mode=mode, allow=["Bash"], deny=deny)("Bash", Unknown("$X", "computed", kind)).verdict == verdict


def test_recursion_asks_about_the_file_it_reaches(judge, project):
    project.write("a/b/id.pem")
    project.write("c/x.py")
    (project.root / "c/link").symlink_to("../a")
    j = judge(allow=["Bash"], deny=["Read(*.pem)"])

    def reading(path, *more, **options):
        return j("Bash", Reads(j.path(path), recursive=True, **options), *more)

    assert (reading(".").verdict, "a/b/id.pem" in str(reading("."))) == ("ask", True)
    assert reading("c").verdict == reading(".", filter=Filter(only=("*.py",))).verdict == "allow"
    assert reading("c", filter=Filter(links=True)).verdict == "ask"
    assert reading(".", Sandboxed(False)).verdict == "allow"
    assert reading(".", Sandboxed(True, unenforced=j.policy.deny)).verdict == "ask"
    assert j("Bash", Writes(j.path("a"), recursive=True, removes=True)).verdict == "ask"


def test_nothing_approves_removing_a_critical_folder(judge):
    j = judge(mode="bypassPermissions", allow=["Bash", "Edit"])
    assert [j("Bash", Writes(j.path(path), True, True)).verdict for path in (".", "..", "x")] == ["ask", "ask", "allow"]


def test_an_error_while_deciding_denies(judge):
    decision = judge(mode="bypassPermissions")("Read", Reads(None))
    assert (decision.verdict, "could not be judged" in str(decision)) == ("deny", True)


def test_a_deny_never_loosens_and_an_allow_never_tightens(judge, project):
    project.write("a/b")
    pool = ["Read", "Edit", "Write", "Read(a/**)", "Edit(b)", "Read(../*)", "mcp__db", "mcp__db__query(t:1)", "*"]
    pool += ["WebFetch", "WebFetch(domain:x.test)", "Agent(x)", "Bash"]
    paths = [judge().path(name) for name in ("a", "a/b", "../c", ".git/b", ".")]
    actions = [kind(path, deep) for kind in (Reads, Writes) for path in paths for deep in (False, True)]
    actions += [Connects("x.test"), Spawns("x"), Sandboxed(True), Unknown("$X", "computed")]
    chance = random.Random(5)
    for _ in range(300 * ROUNDS):
        lists = {name: chance.sample(pool, chance.randrange(3)) for name in VERDICTS}
        call = (chance.choice([QUERY, "Write", "Bash", "WebFetch"]), *chance.sample(actions, 2))
        mode, rule = chance.choice(MODES), chance.choice(pool)
        before, denying, allowing = (
            VERDICTS.index(judge(mode=mode, **lists | more)(*call, t=1).verdict)
            for more in ({}, {"deny": [*lists["deny"], rule]}, {"allow": [*lists["allow"], rule]})
        )
        assert denying <= before <= allowing, (lists, call, mode, rule)


def test_a_bare_name_in_disallowed_tools_is_only_that_tool(judge):
    j = judge(mode="acceptEdits", disallowed=["Edit", "Read"])
    assert [j.write("a", "Edit"), j.write("a", "Write"), j.read("a", "Grep")] == ["deny", "allow", "allow"]


@pytest.mark.parametrize(
    ("sandbox", "settings", "verdict"),
    [
        (Sandboxed(True), {}, "allow"),
        (Sandboxed(False), {}, "ask"),
        (Sandboxed(True), {"ask": ["Bash"], "deny": ["Read(./a)"]}, "allow"),
        (Sandboxed(True), {"ask": ["Read(./a)"]}, "allow"),
        (Sandboxed(True, unenforced=rules("Read(./a)")), {"ask": ["Read(./a)"]}, "ask"),
        (Sandboxed(True), {"deny": ["Bash(rm *)"]}, "ask"),
        (Sandboxed(True), {"deny": ["Edit"]}, "ask"),
        (Sandboxed(True, unenforced=rules("Edit(a)")), {}, "ask"),
        (Sandboxed(True), {"mode": "plan"}, "deny"),
        (Sandboxed(True, read_only=True), {"mode": "plan", "deny": ["Edit"]}, "allow"),
    ],
)
def test_auto_allow_goes_only_as_far_as_the_sandbox_enforces(judge, sandbox, settings, verdict):
    assert judge(**settings)("Bash", Unknown("$X", "computed"), sandbox).verdict == verdict


def test_a_denied_folder_cannot_be_moved_into_place(judge):
    j = judge(allow=["Bash"], deny=["Edit(deploy/**)"])
    assert j("Bash", Writes(j.path("deploy"), recursive=True)).verdict == "deny"


def test_a_path_that_depends_on_the_process_is_unknown(judge):
    through_proc = Reads("/proc/self/cwd/key")
    assert [judge(allow=["Bash"], deny=deny)("Bash", through_proc).verdict for deny in ([], ["Read(./key)"])] == [
        "allow",
        "ask",
    ]


def test_a_pattern_for_the_main_field_may_hold_a_colon(judge):
    task = info("task", "reads", main_field="name")
    assert [judge(deny=["task(db:drop*)"])(task, name=name).verdict for name in ("db:drop", "db:seed")] == [
        "deny",
        "allow",
    ]


def test_what_is_past_the_limits_of_the_analysis_is_never_allowed(judge):
    j = judge(mode="bypassPermissions", allow=["Bash"])
    assert j("Bash", Unknown("echo …", "it is too long", past_limits=True), Sandboxed(True)).verdict == "ask"
