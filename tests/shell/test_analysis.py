import os

import pytest

from capgraph.core.actions import Runs, Unknown
from capgraph.policy.policy import Policy
from capgraph.shell.analysis import analyse
from capgraph.shell.programs.entries import check_programs
from capgraph.shell.programs.table import TABLE
from tests.support.shell import POLICIES, decision, furnish

pytestmark = pytest.mark.spec("R47")


@pytest.fixture
def workspace(tmp_path):
    return furnish(tmp_path)


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("echo " + "a" * 100_000, "100 KB"),
        ("echo " + "é" * 60_000, "100 KB"),
        ("echo " + "$(echo " * 33 + ")" * 33, "32 levels"),
        ("( " * 5000, "32 levels"),
        ("echo " + "$((" * 5000, "32 levels"),
        ("echo " + "${a:-" * 5000, "32 levels"),
        ("eval " * 40 + "ls", "32 levels"),
        ("env " * 40 + "ls", "32 levels"),
        ("f() { f; f; }; f", "32 levels"),
        ("f() " + "{ :; " * 30 + "f; " + "}; " * 30 + "f", "nest"),
        ("echo " + "{a,b}" * 30, "1024 words"),
        ("for a in 1 2 3 4 5 6 7 8 9; do " * 9 + "ls; " + "done; " * 9, "steps"),
        ("a=x; " + "a=$a$a; " * 60, "steps"),
        ("a=(x); " + 'a=("${a[@]}" "${a[@]}"); ' * 60, "steps"),
        ("touch " + " ".join(map(str, range(15_000))), "steps"),
        ("ln -s a/a a; cat a", "steps"),
    ],
    ids=lambda value: value[:24],
)
def test_past_a_limit_it_asks_and_names_the_limit(command, limit, workspace):
    decided = decision(command, POLICIES["broad"], workspace)
    assert decided.verdict == "ask"
    assert limit in str(decided)


def test_just_within_the_limits_it_is_understood(workspace):
    for command in ("echo " + "$(echo " * 32 + "a" + ")" * 32, "cat <<E\n" + "some text\n" * 9000 + "E"):
        assert decision(command, POLICIES["narrow"], workspace).verdict == "allow"


def test_deny_still_sees_a_command_past_a_limit(workspace):
    assert decision("echo " + "{a,b}" * 30 + "; rm x", POLICIES["broad"], workspace).verdict == "deny"


def test_a_parent_step_after_a_link_goes_where_the_kernel_goes(workspace):
    os.mkdir(f"{workspace.root}/secrets/deep")
    os.symlink("../secrets/deep", f"{workspace.root}/sub/link")
    assert decision("cat sub/link/../key.txt", POLICIES["broad"], workspace).verdict == "deny"


def test_a_link_among_the_files_that_a_producer_names_is_followed(workspace):
    os.symlink("../.env", f"{workspace.root}/src/link.py")
    assert decision("find src -name '*.py' | xargs cat", POLICIES["narrow"], workspace).verdict == "deny"
    assert decision("grep -R --include='*.py' x src", POLICIES["narrow"], workspace).verdict == "ask"
    assert decision("find src -name 'a*' | xargs cat", POLICIES["narrow"], workspace).verdict == "allow"


def test_a_file_named_like_an_option_is_seen_through_a_glob(workspace):
    assert decision("cd src && sort *", POLICIES["narrow"], workspace).verdict == "allow"
    open(f"{workspace.root}/src/-oa.py", "w").close()
    assert decision("cd src && sort *", POLICIES["narrow"], workspace).verdict == "ask"


def test_removing_what_an_unset_variable_would_name_is_critical(workspace):
    assert decision('rm -rf "$DIR"/*', Policy(allow=["Bash"]), workspace).verdict == "ask"
    assert decision('rm -rf "$DIR"/cache', Policy(allow=["Bash"]), workspace).verdict == "allow"


def test_removing_the_folders_that_find_names(workspace):
    policy = Policy(allow=["Bash(rm *)"], deny=["Edit(./sub/**)"])
    assert decision("find . -name build -exec rm -rf {} +", policy, workspace).verdict == "allow"
    assert decision("find . -name 'su*' -exec rm -rf {} +", policy, workspace).verdict != "allow"


def test_a_folder_with_a_computed_number_in_its_name_is_searched_to_the_bottom(workspace):
    os.makedirs(f"{workspace.root}/run-7/deep")
    open(f"{workspace.root}/run-7/deep/key", "w").close()
    policy = Policy(deny=["Read(key)"])
    assert decision("grep -r x run-$RANDOM", policy, workspace).verdict == "ask"
    assert decision("grep -r x other-$RANDOM", policy, workspace).verdict == "allow"


def test_a_writer_runs_on_its_rule_and_a_reader_that_writes_needs_edit_permission(workspace):
    policy = Policy(allow=["Bash(cp *)", "Bash(sort *)", "Edit(build/**)"])
    verdicts = {"cp junk.txt a": "allow", "cp junk.txt ../a": "ask", "cp junk.txt .git/config": "ask"}
    verdicts |= {"sort -o a junk.txt": "ask", "sort -o build/a junk.txt": "allow"}
    assert {command: decision(command, policy, workspace).verdict for command in verdicts} == verdicts


def test_a_computed_word_shows_as_an_ellipsis(workspace):
    [run] = analyse('tool --name="$X" b', cwd=workspace.root, workspace=workspace)[1:2]
    assert run.argv == ("tool", "--name=…", "b")


def test_an_error_while_analysing_is_an_unknown(workspace):
    actions = analyse("ls; cat ~/x", cwd=workspace.root, workspace=None)
    assert [type(action) for action in actions if not isinstance(action, Runs)] == [Unknown]


PROGRAMS = {
    "view": {"nature": "reads", "operands": "read*", "text": "--theme", "write": "--save", "script": "--pager"},
    "retry": {"nature": "wrapper", "operands": "command", "text": "-n"},
    "ggrep": {"like": "grep"},
    "git": {"commands": {"lg": {"nature": "reads", "operands": "text*"}}},
}


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("view --theme .env README.md", "allow"),
        ("view .env", "deny"),
        ("view --save x README.md", "ask"),
        ("view --pager 'rm x'", "deny"),
        ("retry -n 3 npm test", "allow"),
        ("retry -n 3 git push", "deny"),
        ("ggrep .env README.md", "allow"),
        ("ggrep -r x .", "ask"),
        ("git lg", "allow"),
        ("git diff --output=prod.yaml", "deny"),
    ],
)
def test_users_extend_the_table(command, verdict, workspace):
    assert decision(command, POLICIES["narrow"], workspace, programs=PROGRAMS).verdict == verdict


def test_the_built_in_table_has_the_shape_that_users_write():
    assert check_programs(TABLE) == check_programs(PROGRAMS) == []


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({"natur": "reads"}, "the keys are nature"),
        ({"nature": "safe"}, "safe"),
        ({"operands": "files"}, "no operand role"),
        ({"operands": "read* write*"}, "only one"),
        ({"commands": {"a": {"write": "output"}}}, "no option"),
        ({"like": "nothing"}, "no entry"),
        ("reads", "Expected `object`"),
    ],
)
def test_a_faulty_entry_is_reported_and_grants_nothing(entry, problem, workspace):
    [(name, found)] = check_programs({"tool": entry})
    assert name == "tool"
    assert problem in found
    assert decision("tool", POLICIES["narrow"], workspace, programs={"tool": entry}).verdict == "ask"
