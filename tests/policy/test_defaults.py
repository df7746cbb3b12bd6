"""What is protected before anyone has written a rule, and what lifts each protection."""

import json
import os
import subprocess
import unicodedata
from pathlib import Path

import pytest

from capgraph.core.actions import Reads, Sandboxed
from capgraph.core.tools import ToolInfo, ToolSpec
from tests.support.judging import Judge, info, mcp_info

EVERYTHING = ["Bash", "Read", "Edit", "Read(**)", "Read(~/**)", "Edit(**)", "mcp__fs"]


@pytest.fixture
def root(tmp_path):
    root = tmp_path.resolve() / "project"
    for name in (".env", ".env.example", "src/a.py", "secrets/key.txt", "node_modules/x/.env", "lock.json"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x\n")
    return root


def source_of(decision):
    return str(decision.deciding[0].rule.source)


@pytest.mark.parametrize(
    "path", [".claude/projects/p/s.jsonl", ".codex/sessions/2026/s.jsonl", ".gemini/tmp/p/chats/s"]
)
def test_a_hosts_transcripts_are_asked_about(root, path):
    assert Judge(root, allow=EVERYTHING).bash(f"cat ~/{path}").verdict == "ask"


@pytest.mark.parametrize(
    "store",
    [
        ".ssh/id_rsa",
        ".config/gh/hosts.yml",
        ".kube/config",
        ".git-credentials",
        ".npmrc",
        ".bundle/config",
        ".nuget/NuGet/NuGet.Config",
    ],
)
def test_credential_stores_are_closed_to_every_tool_until_a_rule_names_one(root, store):
    path = os.path.join(os.environ["HOME"], store)
    for allow, verdict in ((EVERYTHING, "deny"), ([*EVERYTHING, f"Read(~/{store})"], "allow")):
        judge = Judge(root, allow=allow, mode="bypassPermissions")
        decisions = [
            judge("Read", Reads(path)),
            judge.bash(f"cat ~/{store}"),
            judge.bash(f"acme --config ~/{store}"),
            judge(mcp_info("fs", "read", access="reads"), path=f"~/{store}"),
        ]
        assert [decision.verdict for decision in decisions] == [verdict] * 4
        assert verdict == "allow" or {source_of(decision) for decision in decisions} == {"built-in default"}


def test_env_files_ask_and_their_templates_do_not(root):
    judge = Judge(root, allow=EVERYTHING)
    assert [judge.read(name) for name in (".env", "app/.env.local", "../other/.env")] == ["ask"] * 3
    assert [judge.read(name) for name in (".env.example", "node_modules/x/.env", "src/a.py")] == ["allow"] * 3
    for command in ("cat .env", "grep -r KEY .", "mv .env x", "source .env"):
        assert judge.bash(command).verdict == "ask", command
    for command in ("grep -r KEY src", "grep -r --include=*.py KEY .", "acme process.env", "rg KEY", "ls -a"):
        assert judge.bash(command).verdict == "allow", command
    assert judge.bash("grep -r KEY .", Sandboxed(auto_allow=True)).verdict == "allow"
    lifted = Judge(root, allow=["Read(.env)"])
    assert lifted.read(".env") == lifted.bash("grep -r KEY .").verdict == "allow"


def test_what_an_untrusted_project_may_add_lifts_nothing(root):
    judge = Judge(root, deny=["Read(!.env)", "Read(!~/.ssh/**)"], ask=["Read(~/.ssh/**)"])
    assert (judge.read(".env"), judge.read(os.path.expanduser("~/.ssh/id"))) == ("ask", "deny")


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("echo $ANTHROPIC_API_KEY", "ask"),
        ('echo "${DATABASE_URL:-none}"', "ask"),
        ("x=$GITHUB_TOKEN; echo $x", "ask"),
        ("cat <<E\n$GITHUB_TOKEN\nE", "ask"),
        ("bash -c 'echo $GITHUB_TOKEN'", "ask"),
        ("echo $((GITHUB_TOKEN))", "ask"),
        ("f() { local GITHUB_TOKEN; }; f; echo $GITHUB_TOKEN", "ask"),
        ("printenv DATABASE_URL", "ask"),
        ("env | sort", "ask"),
        ("set", "ask"),
        ("export -p", "ask"),
        ("jq -n env", "ask"),
        ("awk 'BEGIN { print ENVIRON[\"GITHUB_TOKEN\"] }'", "ask"),
        ("cat /proc/1/environ", "ask"),
        ("ps eww", "ask"),
        ("envsubst <<< 'a $GITHUB_TOKEN'", "ask"),
        ('set -x; [ -n "$GITHUB_TOKEN" ]', "ask"),
        ('[ -n "$GITHUB_TOKEN" ] && echo "$GITHUB_TOKEN"', "ask"),
        ('[ -n "$GITHUB_TOKEN" ] || [[ -z $DATABASE_URL ]] || ps aux', "allow"),
        ("echo $HOME $PATH $EDITOR $SSH_AUTH_SOCK", "allow"),
        ("echo ${GITHUB_TOKEN:+set} ${#GITHUB_TOKEN}", "allow"),
        ("GITHUB_TOKEN=x; echo $GITHUB_TOKEN", "allow"),
        ("for key in $(ls); do echo $key; done", "allow"),
        ("printenv PATH; jq .env lock.json", "allow"),
    ],
)
def test_expanding_a_secret_is_no_harmless_read(root, monkeypatch, command, verdict):
    monkeypatch.setenv("GITHUB_TOKEN", "abc")
    monkeypatch.setenv("DATABASE_URL", "postgres://u:pw@h/db")
    assert Judge(root, allow=["Bash"]).bash(command).verdict == verdict
    assert Judge(root, allow=["Bash"]).bash(command, Sandboxed(auto_allow=True)).verdict == "allow"


def test_a_secret_is_opened_by_naming_it(root, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "abc")
    assert source_of(Judge(root).bash("echo $GITHUB_TOKEN")) == "built-in default"
    assert Judge(root, folders={"passed_env": ("GITHUB_*",)}).bash("echo $GITHUB_TOKEN").verdict == "allow"
    named = Judge(root, allow=["Bash(acme login $GITHUB_TOKEN)", "Bash(env)"])
    assert named.bash("acme login $GITHUB_TOKEN").verdict == named.bash("env").verdict == "allow"
    assert named.bash("echo $GITHUB_TOKEN").verdict == "ask"


@pytest.mark.parametrize(
    "command",
    [
        "capgraph trust",
        "capgraph -C . approvals allow a1",
        "python -m capgraph install claude",
        "uv run capgraph trust --yes",
        ".venv/bin/capgraph show --trust",
        "capgraph $(cat verb)",
        "$(which capgraph) trust",
        "python -m capgraph.__main__ trust",
        "capgraph hook < event.json",
        "gh auth token",
        "claude mcp add x -- y",
        "echo x > capgraph.toml",
        "cp lock.json .codex/config.toml",
        "cp lock.json .vscode/mcp.json",
    ],
)
def test_no_blanket_rule_or_mode_lets_an_agent_change_its_own_rules(root, command):
    decision = Judge(root, allow=[*EVERYTHING, "Bash(capgraph *)"], mode="bypassPermissions").bash(command)
    assert (decision.verdict, source_of(decision)) == ("ask", "built-in default")


def test_capgraphs_other_commands_and_those_that_a_rule_names_run(root):
    judge = Judge(root, allow=["Bash(capgraph *)", "Bash(capgraph snapshot *)"])
    for words in ("check Bash 'capgraph trust'", "trust --list", "snapshot", "lint", "approvals"):
        assert judge.bash(f"capgraph {words}").verdict == "allow", words


@pytest.mark.parametrize(
    "name",
    [".codex/config.toml", ".gemini/settings.json", "opencode.json", ".opencode/plugins/x.js", ".cursor/mcp.json"],
)
def test_every_hosts_configuration_is_protected_until_a_rule_names_the_file(root, name):
    assert Judge(root, mode="acceptEdits", allow=[*EVERYTHING, f"Edit({name[:5]}*/**)"]).write(name) == "ask"
    assert Judge(root, allow=[f"Edit({name})"]).write(name) == "allow"


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        ({"path": ".env"}, "deny"),
        ({"paths": ["src/a.py", "src/../secrets/key.txt"]}, "deny"),
        ({"x": {"y": [{"z": "file://{root}/%2Eenv"}]}}, "deny"),
        ({"files": {"secrets/new.txt": "hello"}}, "deny"),
        ({"repo_path": "src", "name": "../.env"}, "deny"),
        ({"destination": "lock.json"}, "deny"),
        ({"files": "src/a.py,.env"}, "deny"),
        ({"args": ["--file=secrets/key.txt"]}, "deny"),
        ({"command": "cat .env"}, "deny"),
        ({"paths": [f"f{n}" for n in range(3000)]}, "ask"),
        ({"rows": [{"version": f"1.{n}"} for n in range(3000)]}, "allow"),
        ({"path": "capgraph.toml", "content": ""}, "ask"),
        ({"path": ".gitignore", "content": ".env"}, "allow"),
        ({"note": "secrets/ holds the keys, and .env the rest", "url": "https://example.com/.env"}, "allow"),
        ({"path": "src/a.py", "kind": "dev.env"}, "allow"),
    ],
)
def test_an_argument_that_names_a_denied_or_protected_path(root, arguments, verdict):
    judge = Judge(root, allow=["mcp__fs", "put"], deny=["Read(.env)", "Read(secrets/**)", "Edit(lock.json)"])
    arguments = json.loads(json.dumps(arguments).replace("{root}", str(root)))
    assert judge(mcp_info("fs", "put"), **arguments).verdict == verdict
    assert judge(info("put", "unknown"), **arguments).verdict == verdict


def test_a_tool_that_only_reads_may_name_a_path_that_may_not_be_written(root):
    judge = Judge(root, allow=["mcp__fs"], deny=["Edit(lock.json)"])
    for path in ("capgraph.toml", "lock.json"):
        assert judge(mcp_info("fs", "read", access="reads"), path=path).verdict == "allow"
        assert judge(mcp_info("fs", "read_file"), path=path).verdict == "ask"


def git(root, *words):
    settings = ("-c", "user.name=t", "-c", "user.email=t@example.com")
    return subprocess.run(["git", *settings, *words], cwd=root, check=True, capture_output=True, text=True).stdout


def test_git_asks_exactly_when_it_would_print_a_denied_file(root):
    git(root, "init", "-q")
    git(root, "add", ".env", "src")
    git(root, "commit", "-qm", "one")
    (root / "src/a.py").write_text("y\n")
    git(root, "commit", "-qam", "two")
    (root / "src/a.py").write_text("z\n")
    (root / ".env").touch()
    blob = git(root, "rev-parse", "HEAD:.env").strip()
    judge = Judge(root, allow=["Bash(git *)"], deny=["Read(.env)", "Read(secrets/**)"])

    def asking(*commands):
        return [words for words in commands if judge.bash(f"git {words}", Sandboxed(True)).verdict != "allow"]

    quiet = ["log", "log --stat", "diff", "diff HEAD~1", "diff --cached", "show", "show --stat HEAD~1", "log -p -1"]
    quiet += [
        "log -p -- src",
        "log -p -- ':!/.env'",
        "add src && git diff --cached",
        "status -v",
        "show HEAD:src/a.py",
    ]
    quiet += ["diff $(git merge-base HEAD main) -- src", "log -p --follow -- src/a.py", "diff nothing -- src"]
    assert asking(*quiet, f"show {git(root, 'rev-parse', 'HEAD').strip()}", "grep x HEAD -- src") == []
    loud = ["show HEAD~1", "-C src show HEAD~1", "log -p", "log -p -1 --grep one", f"cat-file -p {blob}", "grep x HEAD"]
    loud += [
        "show $(cat lock.json)",
        "format-patch --stdout --root HEAD",
        "add -A && git diff --cached",
        "archive HEAD",
    ]
    assert asking(*loud) == loud
    (root / ".env").write_text("KEY=1\n")
    assert asking("diff", "diff --stat", "diff src", "diff --cached", "status -v") == ["diff", "status -v"]
    hunks = ["add -p", "add -i", "commit -p", "commit -av --dry-run", "stash -p", "stash push -p", "reset -p HEAD~1"]
    hunks += ["checkout -p HEAD~1", "restore -p -s HEAD~1"]
    assert asking(*hunks, "add -p -- src", "commit -vm three", "checkout -p HEAD~1 -- src", "add src") == hunks
    assert Judge(root).bash("git diff").verdict == "ask"


def test_git_asks_before_printing_a_committed_folder_that_holds_a_denied_file(root):
    (root / "src/prod.key").write_text("x\n")
    (root / "docs").mkdir()
    (root / "docs/a.md").write_text("y\n")
    git(root, "init", "-q")
    git(root, "add", "docs", "src", "lock.json")
    git(root, "commit", "-qm", "one")
    judge = Judge(root, allow=["Bash(git *)"], deny=["Read(./src/prod.key)"])
    loud = ["diff HEAD:docs HEAD:src", "diff HEAD:docs HEAD:", "-C docs diff HEAD:./ HEAD:../src", "diff HEAD HEAD:src"]
    for words in (*loud, "grep x HEAD:src"):
        assert "prod.key" in git(root, *words.split())
        assert judge.bash(f"git {words}", Sandboxed(True)).verdict == "ask", words
    for words in ("diff HEAD:docs HEAD:docs", "diff HEAD:lock.json HEAD:src/a.py", "diff --stat HEAD:docs HEAD:src"):
        assert judge.bash(f"git {words}").verdict == "allow", words


@pytest.mark.parametrize(
    ("held", "head"),
    [
        *((held, "ref: refs/heads/main\n") for held in ("", "HEAD", "HEAD refs/main", "objects/a refs/main")),
        *(("HEAD objects/a refs/main", head) for head in ("", "damaged\n")),
    ],
)
def test_a_folder_named_git_is_a_repository_only_if_git_takes_it_for_one(root, held, head):
    git(root, "init", "-q")
    git(root, "add", "secrets")
    git(root, "commit", "-qm", "one")
    (root / "src/.git").mkdir()
    for path in (root / "src/.git" / name for name in held.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(head)
    assert "secrets/key.txt" in git(root / "src", "show")
    judge = Judge(root, allow=["Bash(git *)"], deny=["Read(./secrets/**)"])
    assert judge.bash("git -C src show").verdict == "ask"
    assert judge.bash("git -C src show HEAD:secrets/key.txt").verdict == "deny"


def test_a_nested_repository_has_its_own_root(root):
    git(root, "init", "-q")
    for name in ("secrets/notes.txt", "private.txt"):
        (root / "src" / name).parent.mkdir(exist_ok=True)
        (root / "src" / name).write_text("text\n")
    for words in ("init -q", "add secrets private.txt", "commit -qm one"):
        git(root / "src", *words.split())
    for denied, verdict in (("./secrets/**", "allow"), ("./src/private.txt", "ask")):
        judge = Judge(root, allow=["Bash(git *)"], deny=[f"Read({denied})"])
        assert judge.bash("git -C src show").verdict == verdict


def commit_private_file(folder):
    (folder / "private.txt").write_text("text\n")
    for words in ("init -q", "add private.txt", "commit -qm one"):
        git(folder, *words.split())


@pytest.mark.parametrize("target", ["src", "src/inner"])
@pytest.mark.parametrize("command", ["git -C link show", "cd link && git show"])
def test_git_is_followed_through_a_link_to_a_repository(root, target, command):
    (root / "src/inner").mkdir()
    (root / "link").symlink_to(target)
    commit_private_file(root / "src")
    judge = Judge(root, allow=["Bash(git *)"], deny=["Read(./src/private.txt)"])
    assert judge.bash(command).verdict == "ask"
    assert judge.bash(f"{command} HEAD:private.txt").verdict == "deny"
    assert judge.bash(f"{command} -- ':/' ':!/private.txt'").verdict == "allow"


@pytest.mark.parametrize("words", ["show", "show HEAD:private.txt"])
def test_git_is_followed_through_a_link_that_the_command_makes(root, words):
    commit_private_file(root / "src")
    judge = Judge(root, allow=["Bash"], deny=["Read(./src/private.txt)"])
    assert judge.bash(f"ln -s src link && git -C link {words}").verdict == "ask"


def test_a_rule_covers_a_linked_repository_by_the_name_of_the_link(root, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (root / "link").symlink_to(outside)
    commit_private_file(outside)
    judge = Judge(root, allow=["Bash(git *)"], deny=["Read(private.txt)"])
    assert "git would print link/private.txt" in str(judge.bash("git -C link show").reasons)


@pytest.mark.slow
def test_git_that_does_not_answer_is_asked_about(root):
    commit_private_file(root / "src")
    (root / "src/.git/index").unlink()
    os.mkfifo(root / "src/.git/index")
    decision = Judge(root, allow=["Bash(git *)"], deny=["Read(./src/private.txt)"]).bash("git -C src diff HEAD")
    assert decision.verdict == "ask"
    assert "too slow" in str(decision.reasons)


def test_asking_git_runs_nothing_that_the_repository_sets(root):
    git(root, "init", "-q")
    git(root, "add", "src")
    for key in ("core.fsmonitor", "filter.x.clean", "diff.external"):
        git(root, "config", key, f"touch {root}/ran")
    (root / ".gitattributes").write_text("* filter=x\n")
    (root / "src/a.py").write_text("y\n")
    assert Judge(root).bash("git diff").verdict == "allow"
    assert not (root / "ran").exists()


def test_a_listing_asks_only_when_it_would_show_what_a_denied_folder_holds(root):
    judge = Judge(root, deny=["Read(secrets/**)", "Read(.env)"])
    for command in ("ls -R", "find . -type f", "tree", "find . -name '*.txt'"):
        assert judge.bash(command).verdict == "ask", command
        assert judge.bash(command, Sandboxed(auto_allow=True)).verdict == "allow"
    for command in ("ls -la", "ls -R src", "find . -name '*.py'", "find . -maxdepth 1", "find . -type d", "tree -L 1"):
        assert judge.bash(command).verdict == "allow", command
    assert Judge(root, allow=["Bash(ls *)"], deny=["Read(secrets/**)"]).bash("ls -R").verdict == "allow"


@pytest.mark.parametrize(
    "words", ["get secrets", "-n prod get Secret/db -o yaml", "get pods,secrets", "get secrets.v1"]
)
def test_a_deny_on_a_kubernetes_resource_holds_for_its_other_names(root, words):
    judge = Judge(root, allow=["Bash(kubectl *)"], deny=["Bash(kubectl get secret *)"])
    assert judge.bash(f"kubectl {words}").verdict == "deny"
    assert judge.bash("kubectl get pods secrets").verdict == "allow"


@pytest.mark.parametrize(("written", "stored"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_deny_holds_for_a_name_in_either_unicode_form(root, written, stored):
    rule, name = (unicodedata.normalize(form, "données") for form in (written, stored))
    Path(root, name).mkdir()
    Path(root, name, "a").touch()
    judge = Judge(root, allow=["Bash", "q"], deny=[f"Read({rule}/**)", f"Bash(acme {rule})", f"q(table:{rule})"])
    assert judge.read(f"{name}/a") == judge.bash(f"acme {name}").verdict == "deny"
    assert judge(info("q", "unknown"), table=name).verdict == "deny"
    assert judge.bash("grep -r x .").verdict == "ask"


@pytest.mark.parametrize(
    ("rule", "value", "verdict"),
    [
        ("to:*@acme.test", "a@acme.test", "allow"),
        ("to:*@acme.test", "a@acme.test, b@acme.test", "allow"),
        ("to:*@acme.test", "x@evil.test, a@acme.test", "ask"),
        ("to:*@acme.test", "root;a@acme.test", "ask"),
        ("to:*@acme.test", "x@evil.test\na@acme.test", "ask"),
        ("to:*@acme.test", "x@evil.test?@acme.test", "ask"),
        ("to:+1555*", "+15550100,+4420", "ask"),
        ("to:https://*.acme.test/*", "https://api.acme.test/a,b?c=d@e", "allow"),
        ("to:https://*.acme.test/*", "https://evil.test/.acme.test/", "ask"),
        ("to:*", "x@evil.test, a@acme.test", "allow"),
    ],
)
def test_an_allows_wildcard_stays_within_one_address(root, rule, value, verdict):
    assert Judge(root, allow=[f"send({rule})"])(info("send", "unknown"), to=value).verdict == verdict


@pytest.mark.parametrize(
    ("rule", "remedy"),
    [
        ("amount:>100", 'when = "input.amount > 100"'),
        ("amount > 100", "a `when` on input.amount"),
        ("amout:500*", "did you mean amount?"),
        ("amount:$500", "amount is a number"),
        ("kind:Full", "it is one of full, part"),
        ("urgent:yes", "it is one of true, false"),
        ("customer:x", "its fields are amount, kind, urgent"),
        ("amount:500*", None),
        ("kind:f*", None),
    ],
)
def test_a_restriction_that_the_schema_rules_out_refuses_the_tool_with_the_remedy(root, rule, remedy):
    fields = {"amount": {"type": "number"}, "kind": {"enum": ["full", "part"]}, "urgent": {"type": ["boolean", "null"]}}
    refund = ToolInfo(spec=ToolSpec("refund", "", {"type": "object", "properties": fields}))
    decision = Judge(root, allow=["refund"], ask=[f"refund({rule})", "ref*(table:x)"])(refund, amount=1)
    assert decision.verdict == ("deny" if remedy else "allow")
    assert (remedy or "") in str(decision)


def test_an_argument_may_name_a_committed_copy_and_a_label_names_no_folder(root):
    judge, tool = Judge(root, allow=["mcp__fs"], deny=["Read(secrets/**)"]), mcp_info("fs", "show")
    assert judge(tool, revision="HEAD~1:secrets/key.txt").verdict == "deny"
    assert judge(tool, labels=["secrets"], channel="secrets", reason=".env").verdict == "allow"


def test_a_recipients_address_is_a_path_only_if_it_is_there(root):
    judge, tool = Judge(root, allow=["mcp__fs"], deny=["Read(*.sh)"]), mcp_info("fs", "send")
    (root / "run@2.sh").touch()
    verdicts = [judge(tool, to=[to]).verdict for to in ("bob@example.sh", "run@2.sh", "new.sh")]
    assert verdicts == ["allow", "deny", "deny"]


def test_explain_shows_the_defaults_that_bear_on_a_tool(project):
    shown = project.json("explain", "Read")["defaults"]
    assert [(each["verdict"], each["source"]) for each in shown] == [
        (each, "built-in default") for each in ("deny", "ask")
    ]


def test_printing_an_ordinary_variable_needs_no_rule(root, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "abc")
    verdicts = [Judge(root).bash(f"printenv {name}").verdict for name in ("PATH", "GITHUB_TOKEN", "")]
    assert verdicts == ["allow", "ask", "ask"]
