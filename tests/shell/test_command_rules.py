import pytest

from capgraph.core.actions import Runs, Unknown, Writes
from capgraph.policy.rules.commands import CommandRules, is_everything, suggest_command_rule
from capgraph.policy.rules.parse import parse_rule
from capgraph.shell.analysis import analyse
from capgraph.shell.powershell import analyse_powershell
from tests.support.shell import furnish

pytestmark = pytest.mark.spec("R47")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("rules"))


def runs(command, workspace, analyser=analyse):
    return [run for run in analyser(command, cwd=workspace.root, workspace=workspace) if isinstance(run, Runs)]


def rules(argument, shell="Bash"):
    return CommandRules([parse_rule(f"{shell}({argument})")])


@pytest.mark.parametrize(
    ("argument", "allowed", "refused"),
    [
        ("ls *", ["ls", "ls -l", "/bin/ls x"], ["lsof", "./ls", "'ls -l'"]),
        ("ls:*", ["ls", "ls -l"], ["lsof"]),
        ("ls*", ["ls", "ls -l", "lsof"], ["als"]),
        (
            "make test",
            ["make test", "make 'test'", "make -C sub test"],
            ["make test x", "make test $X", "make -C / test"],
        ),
        ("git * main", ["git checkout main", "git push origin main"], ["git main", "git checkout $X"]),
        ("* --help *", ["x --help y"], ["x --help"]),
        ("npm run *", ["npm run $X", "CI=1 npm run a"], ["npm $X", "NODE_PATH=x npm run a"]),
        ('git commit -m "wip: *"', ["git commit -m 'wip: a'"], ["git commit -m done"]),
        ("git commit -m ' *", ["git commit -m 'a b'"], ["git commit"]),
        ("PYTHONPATH=src pytest *", ["PYTHONPATH=src pytest -q"], ["PYTHONPATH=x pytest", "pytest"]),
        ("timeout 60 npm test", ["timeout 60 npm test"], ["timeout 60 npm i"]),
        ("timeout *", [], ["timeout 60 npm test"]),
        ("~/bin/tool *", ["~/bin/tool a"], ["tool a"]),
        ("git *", ["git -c color.ui=never log"], ["git -c core.pager=x log", "git --exec-path=x log"]),
    ],
)
def test_the_strict_reading(argument, allowed, refused, workspace):
    def allows(command):
        return all(rules(argument).allowing(run) for run in runs(command, workspace) if not run.wrapper)

    assert [command for command in allowed + refused if allows(command)] == allowed


@pytest.mark.parametrize(
    ("argument", "caught", "passed"),
    [
        (
            "helm uninstall *",
            ["helm -n a --debug uninstall x", "helm --kube-context=a uninstall"],
            ["helm list uninstall"],
        ),
        ("aws s3 rm *", ["aws --profile p s3 --region r rm x"], ["aws s3 ls rm"]),
        ("cargo publish *", ["cargo +nightly publish"], ["cargo test publish"]),
        ("rm -rf *", ["rm -fr x", "rm x -r -f", "rm -vRf x", "rm --recursive --force x"], ["rm -f x", "rm -- -rf"]),
        ("rm -rf /", ["rm -fr /", "rm -rf / --no-preserve-root"], ["rm -rf /tmp/x"]),
        ("rm -rf ~", ["rm -r -f ~"], ["rm -rf ~/x"]),
        (
            "git push --force *",
            ["git push a b --force", "git push -uf a", "git push a +b", "git push --forc"],
            ["git push a", "git push --force-with-lease", "git fetch --force"],
        ),
        ("git push", ["git push", "git -C sub push"], ["git push origin", "git push --dry-run"]),
        ("git push * main", ["git -P push -u origin main"], ["git push origin dev"]),
        ("git commit --no-verify *", ["git commit -nm x"], ["git commit -m x"]),
        ("git checkout -- *", ["git checkout -q -- a"], ["git checkout main"]),
        ("kubectl delete -n prod *", ["kubectl -n prod delete pod"], ["kubectl -n dev delete pod"]),
        ("curl -X POST *", ["curl url -X POST", "curl -XPOST url"], ["curl -X GET url"]),
        ("find * -delete", ["find . -delete -print"], ["find . -depth -ls"]),
        ("psql *DROP TABLE*", ["psql -c 'DROP TABLE x'"], ["psql -c 'SELECT 1'"]),
        ("pip install *", ["pip3 install x", "python3.12 -m pip -q install x"], ["pip show install"]),
        ("npm install *", ["npm i x", "npm --global add x"], ["npm run install"]),
        ("make deploy", ["make test deploy", "make -j4 deploy"], ["make deploy-docs"]),
        ("./deploy.sh *", ["bash deploy.sh", "cd sub && ../deploy.sh x"], ["cat deploy.sh"]),
    ],
)
def test_the_wide_reading(argument, caught, passed, workspace):
    def catches(command):
        return any(map(rules(argument).catching, runs(command, workspace)))

    assert [command for command in caught + passed if catches(command)] == caught


@pytest.mark.parametrize(
    ("argument", "possible", "impossible"),
    [
        ("git push *", ["git $X", 'git "$X" a', 'git pu"$X"'], ["git log $X", 'git st"$X"', "git $((1))"]),
        ("git push --force *", ['git push "$X"'], ["git push a $(git branch --show-current)", "git log $X"]),
        ("git commit --no-verify *", ["git commit -m $X"], ['git commit -m "$X"']),
        ("*secret*", ["echo $X"], ["echo $?"]),
    ],
)
def test_computed_words(argument, possible, impossible, workspace):
    def might_catch(command):
        return any(map(rules(argument).might_catch, runs(command, workspace)))

    assert [command for command in possible + impossible if might_catch(command)] == possible


@pytest.mark.parametrize(
    ("command", "suggested"),
    [
        ("git -C sub commit -m 'a b'", "git commit *"),
        ("npm run build -- --watch", "npm run build *"),
        ("pytest tests/test_a.py -q", "pytest *"),
        ("gh pr view 12", "gh pr view *"),
        ("uv run pytest -q", "uv run pytest *"),
        ("python3 -m pytest -q", "python3 -m pytest *"),
        ("make test", "make test *"),
        ("PYTHONPATH=src pytest", "PYTHONPATH=src pytest *"),
        ("python3 -c 'print(1)'", "python3 -c 'print(1)'"),
        ("uv run python -V", "uv run python -V"),
        ("bash deploy.sh", "bash deploy.sh"),
        ("rm -rf build", "rm -rf build"),
        ("sudo rm x", "sudo rm x"),
        ("java -jar app.jar", "java -jar app.jar"),
        ("go run .", "go run ."),
        ("docker exec web ls", "docker exec web ls"),
        ("psql -c 'select 1'", "psql -c 'select 1'"),
        ("make", "make"),
        ("acme -v list", "acme -v list"),
        ("tsc --noEmit", "tsc *"),
        ("python3 -c 'print(2 * 3)'", None),
        ("node $X", None),
    ],
)
def test_suggestions(command, suggested, workspace):
    assert suggest_command_rule(runs(command, workspace)[0]) == (suggested and f"Bash({suggested})")


def test_rules_that_amount_to_everything():
    everything = ["python *", "python3.12:*", "python*", "node -e *", "sh -c *", "sudo *", "uv run *", "npx:*", "env *"]
    narrow = ["python -m pytest *", "python app.py", "uv run pytest *", "npm run *", "bash deploy.sh *", "* --version"]
    assert [each for each in everything + narrow if is_everything(parse_rule(f"Bash({each})"))] == everything


def test_one_plain_powershell_command_can_be_allowed(workspace):
    actions = analyse_powershell("Get-ChildItem -Path 'a b'", cwd=workspace.root, workspace=workspace)
    assert rules("get-childitem *", "PowerShell").allowing(actions[0])
    assert not any(isinstance(action, Unknown) for action in actions)


@pytest.mark.parametrize(
    "command",
    ["dir; del x", "dir | ri x", "dir $(RM x)", 'dir "$(rm x)"', "& 'Remove-Item' x", "iex 'r`m x'", "dir\nrd x"],
)
def test_any_other_powershell_is_unknown_and_still_denied(command, workspace):
    actions = analyse_powershell(command, cwd=workspace.root, workspace=workspace)
    assert any(isinstance(action, Unknown) for action in actions)
    assert any(map(rules("Remove-Item *", "PowerShell").catching, runs(command, workspace, analyse_powershell)))


def test_powershell_shows_the_files_that_it_writes(workspace):
    actions = analyse_powershell(r"Set-Content -Path:.\prod.yaml", cwd=workspace.root, workspace=workspace)
    assert [action.path for action in actions if isinstance(action, Writes)] == [f"{workspace.root}/prod.yaml"]
