"""The built-ins behind the real policy, executor and sandbox."""

import json
import re

import pytest

from capgraph import Approval, Policy, Session, tool
from tests.support.components import need


async def test_a_read_deny_holds_in_every_search(project):
    project.write("open.csv", "pay")
    (project.root / "alias.csv").symlink_to(project.write("hr/wages.csv", "pay"))
    async with Session(project, policy=Policy(deny=["Read(hr/**)"])) as session:
        agent = await session.agent()
        for result in (await agent.call("Glob", "**/*.csv"), await agent.call("Grep", "pay")):
            found, note = result.text.split("\n")
            assert found == "open.csv" and "withheld" in note
        for name, given in (("Glob", "hr/*"), ("Grep", {"pattern": "pay", "path": "alias.csv"})):
            assert "wages.csv\n" not in (await agent.call(name, given)).text + "\n"
        assert (await agent.call("Read", "alias.csv")).is_error


async def test_a_long_output_can_be_read_and_searched_afterwards(project):
    async with Session(project, policy=Policy(allow=["Bash(seq *)"])) as session:
        agent = await session.agent()
        path = re.search(r"\S+\.txt", (await agent.call("Bash", "seq 200000")).text)[0]
        assert (await agent.call("Read", {"file_path": path, "offset": 200_000})).text == "200000\t200000"
        found = await agent.call("Grep", {"pattern": "^123456$", "path": path, "output_mode": "content"})
        assert found.text.endswith(":123456:123456")


async def test_a_background_command_is_collected(project):
    async with Session(project) as session:
        agent = await session.agent()
        started = await agent.call("Bash", {"command": "echo later", "run_in_background": True})
        assert "later" in (await agent.call("TaskOutput", re.search(r"task (\S+)\.", started.text)[1])).text


async def test_an_approver_sees_the_diff(project):
    project.write("a.txt", "old\n")
    previews = []

    async def approver(request):
        previews.append(request.preview)
        return Approval(True)

    async with Session(project, approver=approver) as session:
        await (await session.agent()).call("Edit", {"file_path": "a.txt", "old_string": "old", "new_string": "new"})
    assert previews == ["--- a/a.txt\n+++ b/a.txt\n@@ -1,1 +1,1 @@\n-old\n+new\n"]


@pytest.mark.spec("R48")
async def test_bash_in_the_sandbox(project, home):
    need("bwrap")
    project.write("sub/file")
    hidden = project.write("vault/key").parent
    sandbox = {"enabled": True, "filesystem": {"denyRead": [str(hidden)]}}
    project.write(".claude/settings.json", {"sandbox": sandbox, "permissions": {"allow": ["Bash"]}})
    async with Session.from_project(project, trust=True) as session:
        agent = await session.agent()
        assert (await agent.call("Bash", "cd sub; echo $CAPGRAPH_SANDBOX")).text == "bubblewrap"
        assert (await agent.call("Bash", "ls")).text == "file"
        assert (await agent.call("Bash", f"touch {home}/x")).is_error
        assert (await agent.call("Bash", {"command": f"touch {home}/x", "dangerouslyDisableSandbox": True})).is_error
        assert not (home / "x").exists()
        await agent.call("Bash", "cd ../vault")
        await agent.call("Bash", "true")
        assert (await agent.call("Bash", "echo usable")).text == "usable"


@pytest.mark.parametrize(("rule", "verdict"), [("WebFetch", "deny"), ("WebFetch(domain:localhost)", "allow")])
async def test_only_a_rule_that_names_a_private_host_allows_it(project, rule, verdict):
    async with Session(project, policy=Policy(allow=[rule])) as session:
        assert (await session.agent()).check("WebFetch", "http://LOCALHOST.:8000").verdict == verdict


async def test_a_rule_on_an_argument_meets_its_default(project):
    @tool
    def deploy(stage: str = "live"):
        return stage

    async with Session(
        project, tools=[deploy], policy=Policy(allow=["deploy"], deny=["deploy(stage:live)"])
    ) as session:
        agent = await session.agent()
        assert (await agent.call("deploy", {})).is_error
        assert (await agent.call("deploy", {"stage": "test"})).text == "test"


def test_a_fresh_process_may_edit(project):
    path = project.write("a.txt", b"one\r\n")
    edit = {"file_path": "a.txt", "old_string": "one", "new_string": "1\n2"}
    assert project.cli("call", "Edit", json.dumps(edit), "--mode", "acceptEdits").returncode == 0
    assert path.read_bytes() == b"1\r\n2\r\n"
