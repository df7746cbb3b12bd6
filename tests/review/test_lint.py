import itertools
import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest

from capgraph.config.load import load_config
from capgraph.policy.comparison import Covering
from capgraph.policy.policy import Policy
from tests.support import crowds
from tests.support.components import shared
from tests.support.servers import ServerLog, definition, entry
from tests.support.shell import decision

TEAM = Path(__file__).parents[2] / "examples/team"
QUERY = definition("query", schema={"type": "object", "properties": {"sql": {"type": "string"}}})
DB = ["drop_table", "list_tables", QUERY, definition("peek", annotations={"readOnlyHint": True})]


def diagnostics(project, *options, trust=True):
    return project.json("lint", *options, trust=trust)["diagnostics"]


def findings(project, *levels):
    found = diagnostics(project)
    assert all(each["remedy"] and each["source"] for each in found), found
    wanted = levels or ("error", "warning")
    return ["{source}: {message} ({remedy})".format(**each) for each in found if each["level"] in wanted]


def delegations(project, agent):
    """From the report's data: the path to each agent that this one can reach, and the tools gained there."""
    project.cli("report", "--offline", "-o", project.root / "report.html")
    data = json.loads(re.search(r'\{"project".*\}', (project.root / "report.html").read_text())[0])
    agents, tools = data["agents"], [tool["name"] for tool in data["tools"]]
    [reached] = [each["delegates"]["to"] for each in agents if each["name"] == agent]
    return {
        (*each["through"], agents[each["agent"]]["name"]): [
            tool for start, end in data["gains"][each["gains"]] for tool in tools[start:end]
        ]
        for each in reached
    }


@pytest.mark.parametrize(
    ("deny", "allow", "dead"),
    [
        ("Bash(helm:*)", "Bash(helm list:*)", True),
        ("Bash(rm -rf *)", "Bash(rm -f -r build)", True),
        ("Bash(git push *)", "Bash(git -C lib push origin *)", True),
        ("Bash(rm *)", "Bash(timeout 5 rm x)", True),
        ("Bash", "Bash(ls)", True),
        ("Bash(git * main)", "Bash(git push origin main)", True),
        ("Bash(git push *)", "Bash(git *)", False),
        ("Bash(git push)", "Bash(git push *)", False),
        ("Bash(git tag *)", "Bash(git log --grep tag)", False),
        ("Bash(ls *)", "Bash(ls*)", False),
        ("Read(secrets/**)", "Read(secrets/a/*.pem)", True),
        ("Read(secrets/**)", "Edit(./secrets/a)", True),
        ("Edit(*.lock)", "Edit(sub/*.lock)", True),
        ("Edit(secrets/**)", "Read(secrets/a)", False),
        ("Edit(src/*.py)", "Edit(src/**/*.py)", False),
        (["Read(conf/**)", "Read(!conf/public.txt)"], "Read(conf/**)", False),
        ("WebFetch(domain:*.a.test)", "WebFetch(domain:x.a.test)", True),
        ("WebFetch(domain:*.a.test)", "WebFetch(domain:a.test)", False),
        ("mcp__db", "mcp__db__query", True),
        ("mcp__db__*", "mcp__db", True),
        ("mcp__db__query", "mcp__db", False),
        ("mcp__git", "mcp__github__x", False),
        ("mcp__db__query(sql:DROP*)", "mcp__db__query(sql:DROP TABLE *)", True),
        ("mcp__db__query(sql:DROP*)", "mcp__db__query", False),
        ("Agent(Explore)", "Agent(Explore, Plan)", False),
    ],
)
def test_an_allow_is_dead_only_if_a_deny_catches_all_of_it(project, deny, allow, dead):
    project.permissions(deny=deny, allow=[allow])
    assert [f"allow rule {allow} is dead" in each for each in findings(project)] == [True] * dead


def test_a_server_that_an_agent_declares_must_exist(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["find"])}})
    project.agent("a", mcpServers=["wiki", "wikki", "tracker"])
    [warning], [note] = findings(project), findings(project, "note")
    assert "did you mean wiki?" in warning and "declares server tracker" in note


def test_an_ask_shadows_an_allow(project):
    project.permissions(ask=["Bash(npm *)"], allow=["Bash(npm test)"])
    [found] = findings(project)
    assert "is shadowed: ask rule Bash(npm *) (.claude/settings.json:4)" in found


def test_rules_that_a_wider_one_makes_idle_get_one_note_and_the_wider_one_stays(project):
    needless = ["Bash(git log *)", "Bash(git log:*)", "Bash(git log -p)"]
    project.permissions(allow=[*needless, "Bash(git *)"], deny=["Bash(git push --force*)", "Bash(git push -f *)"])
    [note] = findings(project, "note", "warning")
    assert f"Bash(git *) (line 7) shadows {', '.join(needless)}" in note


def test_no_command_that_a_dead_rule_allows_escapes_the_deny(project):
    rng, words = random.Random(5), ["a", "b", "-f", "--all"]
    pairs = {
        f"prog{number}": [
            f"Bash(prog{number} {' '.join(rng.choices([*words, '*', '*'], k=rng.randint(1, 3)))})" for _ in "ad"
        ]
        for number in range(int(os.environ.get("FUZZ_ROUNDS", 120)))
    }
    project.permissions(allow=[allow for allow, _ in pairs.values()], deny=[deny for _, deny in pairs.values()])
    dead = re.findall(r"allow rule Bash\((\w+) [^)]*\) is dead", str(findings(project)))
    workspace = load_config(project).workspace
    for program in dead:
        both = Policy(allow=pairs[program][0], deny=pairs[program][1])
        commands = (" ".join((program, *rest)) for count in range(4) for rest in itertools.product(words, repeat=count))
        assert not [each for each in commands if decision(each, both, workspace).verdict == "allow"], both
    assert dead


def overlaps_and_comparisons(project, monkeypatch):
    """What lint says of rules that cover others, and how many pairs it compared."""
    covers, compared = Covering.covers, itertools.count()
    monkeypatch.setattr(Covering, "covers", lambda *pair: next(compared) >= 0 and covers(*pair))
    said = [each["message"] for each in diagnostics(project)]
    return [message for message in said if re.match("(allow|deny) rule", message)], next(compared)


def test_long_lists_are_not_compared_pair_by_pair(project, monkeypatch):
    shapes = ("Bash(git c{} *)", "Read(src/d{}/**)", "WebFetch(domain:h{}.a.test)", "mcp__db__t{}")
    allow, deny = ([shape.format(n) for shape in shapes for n in range(start, start + 100)] for start in (0, 99))
    project.permissions(allow=allow, deny=deny)
    found, compared = overlaps_and_comparisons(project, monkeypatch)
    assert len(found) == len(shapes) and 0 < compared < 1_000


@pytest.mark.parametrize(
    ("verdict", "rule", "said"),
    [
        ("allow", "Bash(python *)", "amounts to allowing everything"),
        ("allow", "Bash(ls", "no closing parenthesis"),
        ("allow", "Bash(done)", "shell syntax"),
        ("allow", "Bash(git -C :* log:*)", "write Bash(git -C * log:*)"),
        ("deny", "Bash(curl * | sh)", "judged alone"),
        ("deny", "Bash(* > .env)", "a redirection"),
        ("deny", "Read(/etc/passwd)", "Read(//etc/passwd)"),
        ("deny", "Read(//vault/**)", "Read(./vault/**)"),
        ("deny", "Read($HOME/.ssh/**)", "~/"),
        ("deny", "Read(**/*.{pem,key})", "braces"),
        ("deny", "bash(rm *)", "write Bash"),
        ("deny", "Agent(Explor)", "did you mean Explore?"),
    ],
)
def test_a_rule_that_does_not_mean_what_it_seems_to(project, verdict, rule, said):
    project.write("vault/key")
    project.permissions(**{verdict: [rule]})
    [found] = findings(project)
    assert found.startswith(".claude/settings.json:4") and said in found


def test_sound_rules_raise_nothing(project):
    commands = [
        "git commit -m ' *",
        "NODE_ENV=test npm *",
        "npm run test:*",
        'del "D:\\\\x"',
        "cat ~/a",
        "grep 'a|b' *",
    ]
    project.permissions(allow=[*(f"Bash({each})" for each in commands), "WebSearch", "Skill(x)", "mcp__ide__x"])
    assert findings(project) == []


def test_a_users_rule_with_one_slash_is_anchored_at_their_settings(project, home):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('{"permissions": {"deny": ["Read(/secrets/**)"]}}')
    [found] = findings(project)
    assert "anchored at ~/.claude" in found


def test_names_are_checked_against_the_servers_that_answer(project):
    servers = {"store": entry(DB), "down": entry(exit=1)}
    project.write(".mcp.json", {"mcpServers": servers})
    slips = ["mcp__store__drop_tabel", "mcp__stoer__drop_table", "drop_table", "mcp__store_drop_table"]
    project.permissions(deny=[*slips, "mcp__store__query(sqll:x)", "mcp__down__x", "mcp__other__x", "mcp__store__p*"])
    project.agent("a", tools="Edit, mcp__store__drop_tble")
    found = findings(project)
    assert [each.rpartition("did you mean ")[2] for each in found] == [*["mcp__store__drop_table?)"] * 5, "sql?)"]


def test_a_misspelt_deny_fails_lint_and_a_run_warns(project):
    project.write(".mcp.json", {"mcpServers": {"db": entry(DB)}})
    project.permissions(deny=["mcp__db__drop_tabel"])
    done = project.cli("lint")
    assert done.returncode == 1 and done.stdout.count("did you mean mcp__db__drop_table?") == 1
    assert "mcp__db__drop_tabel matches no tool" in project.cli("call", "mcp__db__list_tables", "{}").stderr


@pytest.mark.parametrize(
    ("fields", "level", "said"),
    [
        ({"tools": "Read, Bash"}, "note", "through Bash"),
        ({"tools": "Read, Bash", "description": "A read-only auditor."}, "warning", "through Bash"),
        ({"tools": "Read, Bash(git:*)"}, "note", "through Bash"),
        ({"tools": "Read, Bash(rm *)"}, "note", "through Bash"),
        ({"tools": "Read, mcp__db"}, "warning", "through mcp__db__drop_table, mcp__db__query ("),
        ({"tools": "Read", "mcpServers": [{"own": entry(["purge"])}]}, "warning", "mcp__own__purge"),
        ({"tools": "Read, Agent"}, "warning", "delegation as the main thread (general-purpose has Edit)"),
        ({"disallowedTools": "Write, Edit"}, "warning", "NotebookEdit"),
        ({"tools": "Read, Bash(git diff *), mcp__db__list_tables, Agent(Explore)"}, None, ""),
        ({"tools": "Read, Bash, Agent", "readOnly": True}, None, ""),
        ({"tools": "Read, Edit, Bash"}, None, ""),
    ],
)
def test_an_agent_that_looks_read_only(project, fields, level, said):
    project.write(".mcp.json", {"mcpServers": {"db": entry(DB)}})
    project.agent("a", **fields)
    found = findings(project, *([level] if level else ["note", "warning"]))
    assert [said in each for each in found] == [True] * bool(level), found


@pytest.mark.parametrize(
    ("fields", "level", "said"),
    [
        ({"tools": "Read, mcp__db__peek", "readOnly": True}, "warning", "set trust_hints"),
        ({"tools": "Read, Write, Edit", "readOnly": True}, "warning", "lists Edit, Write, which it can never call"),
        ({"tools": "Read", "mcpServers": ["db"], "readOnly": True}, "warning", "lists server db"),
        ({"tools": "Edit, WebFetch"}, "note", "denied by WebFetch"),
        ({"tools": "Edit, Write", "disallowedTools": "Write"}, "note", "in disallowedTools"),
        ({"tools": "Edit, EnterPlanMode", "background": True}, "note", "banned for subagents"),
        ({"tools": "Read, mcp__hinted, PowerShell, Agent", "readOnly": True}, None, ""),
        ({"tools": "Edit, mcp__db"}, None, ""),
    ],
)
@pytest.mark.parametrize("trust", [True, False])
def test_what_an_agent_lists_and_can_never_call(project, fields, level, said, trust):
    crowds.recorded(project, {"db": DB, "hinted": DB})
    project.write(
        ".mcp.json", {"mcpServers": {"db": {"command": "x"}, "hinted": {"command": "x", "trust_hints": True}}}
    )
    project.permissions(deny=["WebFetch"], defaultMode="plan")
    project.agent("a", **fields)
    found = [
        each for each in project.json("lint", "--offline", trust=trust)["diagnostics"] if "never call" in str(each)
    ]
    assert [(each["level"], said in str(each)) for each in found] == [(level, True)] * bool(level), found


@pytest.mark.spec("R04")
def test_delegation_is_followed_through_other_agents(project):
    project.write("capgraph.toml", '[roles]\nsubagent_banned = ["AskUserQuestion"]')
    project.agent("a", tools="Read, Agent(b)")
    project.agent("b", tools="Agent(c)")
    project.agent("c", tools="Write")
    assert delegations(project, "a") == {("b",): [], ("b", "c"): ["Write"]}


@pytest.mark.parametrize(
    ("shape", "dead"),
    [
        ('Bash(git commit -m "fix {}")', 'Bash(git commit -m "fix 77")'),
        ("Bash(curl -s https://h/{} -o x)", "Bash(curl -s https://h/77 -o x)"),
        ("Bash(git log --grep=a{}z*)", "Bash(git log --grep=a77zz)"),
        ("Edit(**/*.x{})", "Edit(src/a.x77)"),
        ("mcp__db__query(id:{})", "mcp__db__query(id:77)"),
        ("Agent(a{}z*)", "Agent(a77zz)"),
    ],
)
def test_similar_rules_are_not_compared_pair_by_pair(project, monkeypatch, shape, dead):
    rules = [shape.format(number) for number in range(1000, 1300)]
    project.permissions(allow=[*rules[:150], dead], deny=[*rules[150:], shape.format(77)])
    [found], compared = overlaps_and_comparisons(project, monkeypatch)
    assert f"allow rule {dead} is dead" in found and 0 < compared < 3 * len(rules)


@pytest.mark.parametrize(
    ("lead", "worker", "gained"),
    [
        ({"tools": "Bash(git diff *), Agent(worker)"}, {"tools": "Bash"}, ["Bash"]),
        ({"tools": "Bash(git diff *), Agent(worker)"}, {"tools": "Bash(git *)"}, ["Bash"]),
        ({"tools": "Bash(git *), Agent(worker)"}, {"tools": "Bash(git diff *)"}, []),
        ({"tools": "Edit(docs/**), Read, Agent"}, {"tools": "Edit(src/**), Read(src/**)"}, ["Edit"]),
        ({"disallowedTools": "Bash(rm *)"}, {"tools": "Bash, Read"}, ["Bash"]),
        ({"disallowedTools": "Bash(rm -r *)"}, {"tools": "Bash", "disallowedTools": "Bash(rm *)"}, []),
    ],
)
def test_delegating_gains_a_tool_whose_limits_are_wider(project, lead, worker, gained):
    project.agent("lead", **lead)
    project.agent("worker", **worker)
    assert delegations(project, "lead")["worker",] == gained


def test_an_untrusted_project_is_judged_and_none_of_its_servers_starts(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"db": entry(DB, log=log)}})
    project.agent("a", mcpServers=[{"own": entry(log=log)}])
    project.permissions(allow=["Bash(python *)"], deny=["mcp__db__drop_tabel"])
    found = project.json("lint", trust=False)["diagnostics"]
    assert [each["message"].split()[0] for each in found if each["level"] != "note"] == ["Bash(python"]
    assert log.starts == 0


def test_a_broken_configuration_is_a_finding_like_any_other(project):
    project.write("capgraph.toml", "[permissions")
    project.permissions(write={"deny": ["*.db"]}, allow=["Bash(node *)"])
    done = project.cli("lint")
    assert done.returncode == 1 and done.stdout.endswith("2 errors, 1 warning\n") and "Edit(*.db)" in done.stdout


def test_notes_do_not_fail_it_and_the_example_is_clean(project):
    shutil.copytree(TEAM, project.root, dirs_exist_ok=True)
    done = project.cli("lint", trust=False)
    assert done.returncode == 0 and done.stdout.endswith("3 notes\n")


def test_no_real_settings_file_breaks_it(project):
    for path in sorted(Path(shared("data", "real-configs", "settings")).iterdir()):
        project.write(".claude/settings.json", path.read_bytes())
        assert all(each["remedy"] for each in diagnostics(project, "--offline", trust=False)), path.name


@pytest.mark.parametrize(
    "rule", ["mcp__store_drop_table", "mcp_store", "MCP__store__*", "mcp__stoer__drop_tabel", "mcp__store__DROP_TABLE_"]
)
def test_a_deny_holds_for_the_name_that_lint_suggests(project, rule):
    project.write(".mcp.json", {"mcpServers": {"store": {"command": "never-started"}}})
    tools = [definition("drop_table")]
    project.write("capgraph.snapshot.json", {"version": 1, "servers": {"store": {"tools": tools}}})
    project.permissions(allow=["mcp__store"], deny=[rule])
    assert "did you mean mcp__store" in project.cli("lint", "--offline").stdout
    assert project.json("check", "--offline", "mcp__store__drop_table", "{}")["verdict"] == "deny"
