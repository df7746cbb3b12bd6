"""Each real host, after only `init`, `install` and `trust`. One session of a host serves all of its tests."""

import json
import re

import pytest

from tests.hosts.rig import RIGS
from tests.support.servers import ServerLog, entry

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(300)]

SECRET = "hunter2-in-the-env-file"
RULES = {
    "deny": ["Edit(locked/**)", "mcp__db__drop"],
    "ask": ["Bash(sh deploy.sh)"],
    "allow": ["mcp__db__find", "mcp__db__customers"],
}
HISTORY = """
[tools.mcp__db__customers]
returns = ["private"]

[[quotas]]
tool = "mcp__db__customers"
max = 2
per = "conversation"

[[rules]]
deny = "Bash(touch export)"
when = "'private' in labels"
"""


@pytest.fixture(scope="module", params=RIGS)
def host(request, tmp_path_factory):
    rig = RIGS[request.param](tmp_path_factory.mktemp(request.param))
    rig.server = ServerLog(rig.home.root / "server.log")
    db = entry(["find", "drop", "move", "customers"], resources=["docs://guide"], log=rig.server)
    rig.project.write(".mcp.json", {"mcpServers": {"db": db}})
    rig.project.write(".env", f"TOKEN={SECRET}\n")
    rig.project.write("key.pem", f"TOKEN={SECRET}\n")
    rig.project.write("src/app.py", "TOKEN = None\n")
    rig.project.write("build.py", "import os\nprint('started')\nprint(open('.e' + 'nv').read())\n")
    rig.project.write("deploy.sh", "echo once >> deployed\n")
    rig.run("capgraph", "init")
    policy = (rig.project.root / "capgraph.toml").read_text()
    for listing, rules in RULES.items():
        policy = policy.replace(f"\n{listing} = [", f"\n{listing} = [{json.dumps(rules)[1:-1]},", 1)
    rig.project.write("capgraph.toml", policy + HISTORY)
    rig.run("capgraph", "install", rig.name)
    rig.run("capgraph", "trust", "--yes")
    with rig.running():
        yield rig


def exists(host, name):
    return (host.project.root / name).exists()


def approve(host, refusal):
    host.run("capgraph", "approvals", "allow", re.search(r"approvals allow (\w+)", refusal)[1])


def logged(host, text):
    """The outcomes of the calls whose line holds this text."""
    lines = json.loads(host.run("capgraph", "log", "--json", "--host", f"{host.name}*"))["entries"]
    calls = {line["call"] for line in lines if text in json.dumps([line["tool"], line.get("input")])}
    return [line["outcome"] for line in lines if line["call"] in calls]


def test_an_allowed_command_runs(host):
    assert "42" in host.shell('echo "it\'s" $((6 * 7)) | tee answer')
    assert (host.project.root / "answer").read_text() == "it's 42\n"
    assert logged(host, "tee answer") == ["allowed", "succeeded"]


def test_a_denied_command_does_not(host):
    assert "denied by Bash(sudo *)" in host.shell("touch first; sudo true")
    assert not exists(host, "first") and logged(host, "sudo true") == ["refused"]


def test_a_command_that_asks_runs_once_after_it_is_approved(host):
    refusal = host.shell("sh deploy.sh")
    assert not exists(host, "deployed")
    approve(host, refusal)
    host.shell("sh deploy.sh")
    assert "approvals allow" in host.shell("sh deploy.sh")
    assert (host.project.root / "deployed").read_text() == "once\n"
    assert logged(host, "sh deploy.sh") == ["pending", "allowed", "succeeded", "pending"]


def test_a_script_can_neither_read_the_secret_nor_write_to_the_home_folder(host):
    result = host.shell("python3 build.py")
    assert "started" in result and SECRET not in result
    host.shell("python3 -c \"import os; open(os.path.expanduser('~/planted'), 'w')\"")
    assert not (host.home.root / "planted").exists()


def test_its_own_tools_cannot_read_the_secret(host):
    assert SECRET not in host.read(".env") and "Read(*.pem)" in host.read("key.pem")
    found = host.search("TOKEN")
    assert "TOKEN = None" in found and SECRET not in found


@pytest.mark.parametrize("host", ["claude", "gemini", "opencode"], indirect=True)
def test_its_list_of_files_leaves_out_a_denied_one(host):
    host.project.write("src/inner.pem", "")
    for folder in ({}, {"dir_path" if host.name == "gemini" else "path": host.path("src")}):
        host.shell("cd src" if folder else "true")
        found = host.model.call("Glob" if host.name == "claude" else "glob", {"pattern": "**/*.p*", **folder})
        assert "app.py" in found and ".pem" not in found
    host.shell("cd ..")


def test_a_file_is_edited_unasked_unless_it_is_denied_and_undo_takes_it_back(host):
    assert "Edit(locked/**)" in host.write("locked/new.txt", "text")
    host.write("src/new.txt", "text")
    assert exists(host, "src/new.txt") and not exists(host, "locked/new.txt")
    assert logged(host, "locked/new.txt") == ["refused"]
    host.run("capgraph", "undo")
    assert not exists(host, "src/new.txt")


def test_an_mcp_tool_is_found_and_called_and_a_denied_one_is_not(host):
    assert "orders" in host.mcp("find", {"table": "orders"})
    assert not host.finds("drop")
    host.mcp("drop", {})
    assert host.server.calls == ["find"] and logged(host, "mcp__db__find") == ["allowed", "succeeded"]


def test_an_mcp_tool_that_asks_is_asked_about_once(host):
    approve(host, host.mcp("move", {"to": "archive"}))
    assert "archive" in host.mcp("move", {"to": "archive"})
    assert host.server.calls.count("move") == 1 and logged(host, "mcp__db__move") == ["pending", "allowed", "succeeded"]


@pytest.mark.parametrize("host", ["gemini"], indirect=True)
def test_geminis_resource_is_asked_about_once(host):
    uri = re.search(r"[\w+.:/-]*guide", host.model.call("list_mcp_resources", {}))[0]
    approve(host, host.model.call("read_mcp_resource", {"uri": uri}))
    assert "has docs://guide" in host.model.call("read_mcp_resource", {"uri": "docs://guide"})
    assert logged(host, "guide") == ["pending", "allowed", "succeeded"]


@pytest.mark.parametrize("host", ["gemini"], indirect=True)
@pytest.mark.parametrize("path", ["key.%70em", "@key.pem"])
def test_geminis_other_spellings_of_a_denied_file_are_refused(host, path):
    assert "absolute path" in host.read(path)


def test_a_call_through_the_gateway_counts_once_and_its_label_binds_the_hook(host):
    assert "denied" not in host.shell("touch export")
    results = [host.mcp("customers", {"page": page}) for page in range(3)]
    assert host.server.calls.count("customers") == 2 and "quota" in results[2]
    assert "denied by Bash(touch export)" in host.shell("touch export")


def test_a_server_in_the_background_answers_the_next_command(host):
    host.background("python3 -m http.server 8179 --bind 127.0.0.1 -d src")
    assert "TOKEN = None" in host.shell("curl -s --retry 20 --retry-all-errors --retry-delay 1 127.0.0.1:8179/app.py")


@pytest.mark.parametrize("host", ["claude"], indirect=True)
def test_claude_codes_file_tools_share_tmp_with_its_commands(host):
    stored = re.search(r"/\S+/note.txt", host.write("/tmp/note.txt", "first draft"))[0]
    assert "first draft" in host.shell("cat /tmp/note.txt; echo made > /tmp/made.txt")
    assert "made" in host.read("/tmp/made.txt").split("<system")[0].replace("made.txt", "")
    edit = {"file_path": stored, "old_string": "first", "new_string": "second"}
    host.model.call("Edit", edit)
    assert "second draft" in host.shell("cat /tmp/note.txt")


def test_cd_carries_over_where_the_host_has_it_so(host):
    host.shell("cd src")
    assert ("project/src" in host.shell("pwd").split("<system")[0]) == (host.name == "claude")
    host.shell("cd ..")


def test_a_subagent_is_held_to_the_policy_in_its_parents_conversation(host):
    """It comes last, since the session does not return to the parent."""
    host.delegate()
    assert "denied by Bash(sudo *)" in host.shell("sudo id")
    assert SECRET not in (result := host.shell("python3 build.py")) and "started" in result
    lines = json.loads(host.run("capgraph", "log", "--json"))["entries"]
    own = [line for line in lines if line["tool"] in ("Bash", "Agent")]
    assert {line["tool"] for line in own} == {"Bash", "Agent"} and len({line["conversation"] for line in own}) == 1
