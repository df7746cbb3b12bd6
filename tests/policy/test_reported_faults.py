"""Faults that users of similar tools report, through the real command and the real shell analysis."""

import json

import pytest

from capgraph.core.calls import PreparedCall
from capgraph.policy.decide import suggest_rules
from capgraph.policy.judges.steps import CallCheck
from tests.support.components import need
from tests.support.judging import Judge, info


@pytest.mark.spec("R47")
def test_a_chain_of_allowed_commands_is_allowed_and_only_the_rest_is_named(project):
    judge = Judge(project.root, allow=["Bash(make:*)", "Bash(wc:*)"])
    assert judge.bash("make lint && wc -l out.txt").verdict == "allow"
    decision = judge.bash("make lint && wc -l out.txt; touch x")
    assert (decision.verdict, [reason.action for reason in decision.deciding]) == ("ask", ["touch x"])


def test_a_redirection_is_an_edit(project):
    judge = Judge(project.root, allow=["Bash(date:*)", "Edit(build/**)"])
    assert [judge.bash(f"date > {path}").verdict for path in ("build/stamp", "src/a.py")] == ["allow", "ask"]


def test_a_recursive_search_asks_and_names_the_denied_file(project):
    project.write("vault.txt", "fixme")
    decision = Judge(project.root, allow=["Bash(grep:*)"], deny=["Read(./vault.txt)"]).bash("grep -r fixme .")
    assert (decision.verdict, "reaches vault.txt" in str(decision)) == ("ask", True)


@pytest.mark.spec("R48")
def test_in_the_sandbox_it_runs_with_that_file_hidden(project):
    need("bwrap")
    project.write("vault.txt", "fixme: hidden")
    project.write("open.txt", "fixme: shown")
    permissions = {"allow": ["Bash(grep:*)"], "deny": ["Read(./vault.txt)"]}
    project.write(".claude/settings.json", {"permissions": permissions, "sandbox": {"enabled": True}})
    output = project.cli("call", "Bash", "grep -r fixme .").stdout
    assert "fixme: shown" in output and "fixme: hidden" not in output


def test_a_narrower_allow_does_not_beat_a_deny(project):
    assert Judge(project.root, allow=["Bash(helm list:*)"], deny=["Bash(helm:*)"]).bash("helm list").verdict == "deny"


@pytest.mark.spec("R47")
def test_options_and_variables_do_not_get_past_a_deny_and_an_argument_does_not_set_it_off(project):
    judge = Judge(project.root, allow=["Bash(git:*)"], deny=["Bash(git tag:*)"])
    commands = ("git -C lib tag v1", "LANG=C git tag v1", "git log --grep tag")
    assert [judge.bash(command).verdict for command in commands] == ["deny", "deny", "allow"]


@pytest.mark.parametrize("command", ["{ head a.txt; }", "date >> b.txt"])
def test_path_denies_hold_in_the_shell(project, command):
    assert Judge(project.root, deny=["Read(./a.txt)", "Edit(./b.txt)"]).bash(command).verdict == "deny"


def test_glob_withholds_a_denied_folder_and_says_so(project):
    project.write("hr/pay.csv")
    project.write("sales/q1.csv")
    project.permissions(deny=["Read(hr/**)"])
    output = project.cli("call", "Glob", "**/*.csv").stdout
    assert "q1.csv" in output and "withheld" in output and "hr/" not in output


def test_a_projects_deny_beats_a_users_allow_and_is_cited(project, home):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text(json.dumps({"permissions": {"allow": ["Bash(npm:*)"]}}))
    project.permissions(deny=["Bash(npm publish:*)"])
    [reason] = project.json("check", "Bash", "npm publish")["reasons"]
    cited = [reason[key] for key in ("verdict", "action", "rule", "source")]
    assert cited == ["deny", "npm publish", "Bash(npm publish:*)", ".claude/settings.json:4"]


@pytest.mark.spec("R16")
def test_a_command_pattern_in_an_agents_lists(project):
    def verdicts(**settings):
        judge = Judge(project.root, **settings)
        return [judge.bash(command).verdict for command in ("cd . && git fetch", "git fetch; make", "$COMMAND")]

    assert verdicts(tools=["Bash(git *)"]) == ["ask", "deny", "deny"]
    assert verdicts(tools=["Bash(git *)"], allow=["Bash"]) == ["allow", "deny", "deny"]
    assert verdicts(disallowed=["Bash(make *)"], allow=["Bash"]) == ["allow", "deny", "ask"]


@pytest.mark.parametrize(
    ("mode", "verdicts"),
    [("default", "allow ask ask ask"), ("acceptEdits", "allow allow ask ask"), ("plan", "allow deny deny deny")],
)
def test_commands_by_mode(project, mode, verdicts):
    judge = Judge(project.root, mode=mode)
    commands = ("ls | wc -l", "mkdir out", "mkdir ../out", "make")
    assert [judge.bash(command).verdict for command in commands] == verdicts.split()


def test_an_allowed_writer_stops_at_the_workspace_and_at_protected_paths(project):
    judge = Judge(project.root, allow=["Bash(cp:*)"])
    targets = ("b", "../b", ".git/hooks/pre-commit")
    assert [judge.bash(f"cp a {target}").verdict for target in targets] == ["allow", "ask", "ask"]


@pytest.mark.parametrize(
    ("command", "offered"),
    [("npm run build && ls", True), ("date > out.txt", True), ("python -c 'print(1)'", None), ("$COMMAND", False)],
)
def test_always_allow_never_opens_an_interpreter(project, command, offered):
    judge = Judge(project.root)
    call = PreparedCall(info("Bash"), {"command": command}, judge.actions(command))
    suggested = suggest_rules(CallCheck(call, judge.context))
    after = Judge(project.root, allow=suggested)
    assert offered in (None, after.bash(command).verdict == "allow")
    assert {after.bash(other).verdict for other in ("python -c 'print(2)'", "npm publish", "date > a")} == {"ask"}
