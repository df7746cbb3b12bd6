import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.components import need
from tests.support.servers import ServerLog, entry


def results(project, text):
    project.write("t.toml", text)
    return [SimpleNamespace(**result) for result in project.json("test", "t.toml")["results"]]


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("# nothing\n", 1, "no expectations"),
        ('[[expects]]\nsees = "Read"', 1, "[[expect]]"),
        ('[[expect]]\nsees = "Read"\nagnet = "a"', 3, "did you mean `agent`?"),
        ('[[expect]]\nsees = "Read"\nas = "main"', 3, "write `role`"),
        ('[[expect]]\ntool = "Bash"\ninput = "ls"\nverdict = "deny"', 3, "list inputs by verdict"),
        ('[[expect]]\nagent = "a"', 1, "expects nothing"),
        ("[[expect]]\nsees = []", 2, "checks nothing"),
        ('[[expect]]\ndeny = ["ls"]', 1, "for no tool"),
        ('[[expect]]\nsees = "Read"\ntool = "Bash"', 1, "no inputs"),
        ('[[expect]]\nsees = "Read"\nmode = "pln"', 3, "did you mean plan?"),
        ('[[expect]]\nsees = "Read"\nflags = { team = true }', 3, "did you mean teams?"),
        ('[[expect]]\ntool = "Bash"\ndeny = [1]', 3, "an input"),
        ("[[expect]]\nsees = Read", 2, "not valid TOML"),
    ],
)
def test_a_file_that_would_check_less_than_it_seems_to_is_refused(project, text, line, said):
    project.write("t.toml", text)
    done = project.cli("test", "t.toml")
    assert done.returncode == 2 and f"t.toml:{line}: " in done.stderr and said in done.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('does_not_see = "Wrte"', "did you mean Write?"),
        ('tool = "Bsh"\ndeny = "rm x"', "did you mean Bash?"),
        ('does_not_see = "mcp__down__x"', "server down has failed"),
        ('does_not_see = "*Write"', "server down has failed"),
        ('does_not_see = "Nothing*"', "no such tool"),
        ('agent = "Explor"\ndoes_not_see = "Write"', "Did you mean Explore?"),
        ('tool = "Bash"\ndeny = { comand = "ls" }', "did you mean command?"),
        ('tool = "Bash"\ndeny = { command = 5 }', "Invalid input"),
        ('tool = "Bash"\ndeny = {}', "Invalid input"),
    ],
)
def test_a_slip_never_passes_for_a_refusal(project, text, said):
    project.write(".mcp.json", {"mcpServers": {"down": entry(exit=1)}})
    [result] = results(project, f"[[expect]]\n{text}")
    assert (result.passed, result.actual) == (False, None) and said in result.why


def test_each_table_has_its_own_scenario(project):
    project.agent("a", mcpServers=[{"own": entry(["x"])}])
    tables = [
        'sees = "Agent"\ndoes_not_see = ["PowerShell", "mcp__own__x", "SendMessage"]\ndeferred = "WebFetch"',
        'does_not_see = "mcp__own"',
        'agent = "a"\nsees = "mcp__own__x"\ndoes_not_see = "Agent"',
        'agent = "a"\nrole = "fork"\nsees = ["mcp__own__x", "Agent"]',
        'platform = "windows"\nloaded = "PowerShell"',
        'headless = true\nflags = { teams = true }\nsees = "SendMessage"\ndoes_not_see = "AskUserQuestion"',
        'mode = "acceptEdits"\ntool = "Write"\nallow = "a.txt"\nask = { file_path = ".git/config" }',
    ]
    tried = results(project, "".join(f"[[expect]]\n{table}\n" for table in tables))
    assert len(tried) == 15 and [result for result in tried if not result.passed] == []


def test_a_server_or_a_glob_stands_for_each_of_its_tools(project):
    project.write(".mcp.json", {"mcpServers": {"db": entry(["drop_a", "drop_b", "get.row"])}})
    project.permissions(deny=["mcp__db__drop_*"])
    names = 'does_not_see = ["mcp__db__drop*", "mcp__db"]\nsees = "mcp__db__get.row"'
    tried = results(project, f'[[expect]]\nagent = "main"\n{names}')
    assert [result.passed for result in tried] == [True, False, True] and "mcp__db__get_row" in tried[1].why


def test_the_right_verdict_by_another_rule_fails(project):
    project.permissions(deny=["Bash(rm *)", "Bash(curl *)"])
    tried = results(project, '[[expect]]\ntool = "Bash"\nrule = "Bash(rm *)"\ndeny = ["rm x", "curl x"]')
    assert [result.passed for result in tried] == [True, False]


def test_a_failure_says_where_what_and_why(project):
    project.permissions(deny=["Bash(git push *)"])
    project.write("capgraph.test.toml", '[[expect]]\nname = "CI"\ntool = "Bash"\nallow = [\n"ls",\n"git push",\n]')
    done = project.cli("test")
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "capgraph.test.toml:6: CI",
        '    expected allow for Bash "git push"',
        "    got deny: git push: denied by Bash(git push *) (.claude/settings.json:4)",
        "",
        "1 passed, 1 failed",
    ]
    assert project.cli("test", "absent.toml").returncode == 2


def test_offline_it_goes_by_the_snapshot(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"db": entry(["query"], log=log)}})
    project.write("capgraph.test.toml", '[[expect]]\nsees = "mcp__db__query"\ntool = "mcp__db__query"\nask = {}')
    project.cli("snapshot")
    report = project.json("test", "--offline")
    assert (report["passed"], report["failed"], log.starts) == (2, 0, 1)


def test_the_example_holds(project):
    need("mcp-server-git")
    shutil.copytree(Path(__file__).parents[2] / "examples/team", project.root, dirs_exist_ok=True)
    done = project.cli("test")
    assert done.returncode == 0, done.stdout
