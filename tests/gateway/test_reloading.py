"""An edit binds the very next request, so nothing here waits for one to be noticed."""

import asyncio
import os
from pathlib import Path

from tests.support.components import need
from tests.support.gateway import over_stdio, text_of
from tests.support.servers import ServerLog, entry, until

PLAIN = ("--tool-search", "off")


def is_list_change(message):
    return message.get("method") == "notifications/tools/list_changed"


async def test_rules_and_a_broken_edit(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "purge"])}})
    project.permissions(allow=["mcp__wiki"])
    async with over_stdio(project, *PLAIN) as client:
        assert len(await client.tools()) == 2
        assert not (await client.call("wiki__purge"))["isError"]

        project.permissions(allow=["mcp__wiki"], deny=["mcp__wiki__purge"])
        assert (await client.call("wiki__purge"))["isError"]
        assert [*filter(is_list_change, client.heard)]

        project.write(".claude/settings.json", '{"permissions": {"deny": [')
        assert list(await client.tools()) == ["wiki__echo"]
        assert not (await client.call("wiki__echo"))["isError"]
        await client.served.says("the last good policy stays in force")
        assert ".claude/settings.json:1" in client.served.said

        project.permissions(defaultMode="plan", allow=["mcp__wiki"])
        await client.receive(is_list_change)  # with no request to prompt it
        assert "plan" in text_of(await client.call("wiki__purge"))
        await client.served.says("no longer denied: mcp__wiki__purge")

        project.permissions(allow=["mcp__wiki"], ask=["mcp__wiki__purge"])
        assert not (await client.call("wiki__echo"))["isError"]
        project.permissions()
        assert "allowing: mcp__wiki__echo" in text_of(await client.call("wiki__echo"))
        await client.served.says("no longer an ask rule: mcp__wiki__purge")


async def test_a_restriction_outlives_a_slow_save(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "purge"], log=log)}})
    head, tail = '[permissions]\nallow = ["mcp__wiki"]\n', 'deny = ["mcp__wiki__purge"]\n'
    path = project.write("capgraph.toml", head + tail)
    async with over_stdio(project, *PLAIN, "--allow", "mcp__wiki") as client:
        await client.tools()
        for state, damage in (("empty", lambda: path.write_text(" \n")), ("gone", path.unlink)):
            damage()
            await client.call("wiki__purge")
            await client.served.says(f"capgraph.toml: the file is {state}")

        project.permissions(deny=["mcp__wiki__echo"])  # a new restriction does not wait for the repair
        await client.call("wiki__echo")

        with open(path, "w") as file:  # the first half is a sound policy, and its writer is still at work
            print(head, file=file, flush=True)
            await client.call("wiki__purge")
            file.write(tail)

        path.write_text(head)  # here the writer closes the file between the halves
        asyncio.get_running_loop().call_later(0.3, path.write_text, head + tail)
        await client.call("wiki__purge")
        assert not log.calls

        path.write_text("# nothing")
        assert not (await client.call("wiki__purge"))["isError"]


async def test_what_needs_a_restart_says_so(project):
    async with over_stdio(project) as client:
        project.write("capgraph.toml", "[gateway]\ndispatch = true")
        assert list(await client.tools()) == ["CallTool", "ToolSearch"]
        await client.served.says("the change to `gateway.dispatch` applies only after a restart")


async def test_the_agent(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "purge"])}})
    file = project.agent("reader", tools="mcp__wiki")
    async with over_stdio(project, *PLAIN, "--agent", "reader") as client:
        assert len(await client.tools()) == 2
        project.agent("reader", tools="mcp__wiki__echo")
        assert list(await client.tools()) == ["wiki__echo"]
        file.unlink()
        assert list(await client.tools()) == ["wiki__echo"]
        await client.served.says("reader.md: the file is gone")


async def test_only_changed_servers_are_restarted(project, tmp_path):
    kept, gone, changed, added = (ServerLog(tmp_path / name) for name in "abcd")
    servers = {"gone": entry(log=gone), "kept": entry(log=kept), "changed": entry(log=changed)}
    project.write(".mcp.json", {"mcpServers": servers})
    async with over_stdio(project, *PLAIN) as client:
        await client.tools()
        servers = {"kept": entry(log=kept), "changed": entry(["other"], log=changed), "added": entry(log=added)}
        project.write(".mcp.json", {"mcpServers": servers})
        while set(await client.tools()) != {"kept__echo", "changed__other", "added__echo"}:
            client.heard.clear() if client.heard else await client.receive(is_list_change)
        await until(lambda: not gone.alive and len(changed.alive) == 1)
        assert (kept.starts, changed.starts) == (1, 2)


async def test_trust(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(log=log)}})
    async with over_stdio(project, *PLAIN, trust=False) as client:
        assert not await client.tools() and not log.starts
        project.cli("trust", "--yes", trust=False)
        await client.receive(is_list_change)
        assert list(await client.tools()) == ["wiki__echo"]
        project.cli("trust", "--revoke", trust=False)
        assert not await client.tools()
        await until(lambda: not log.alive)


def inotify_instances(client):
    descriptors = Path(f"/proc/{client.served.process.pid}/fd").iterdir()
    return sum(os.path.realpath(link).endswith("anon_inode:inotify") for link in descriptors)


async def test_the_sandbox(project):
    need("bwrap")
    project.write("capgraph.toml", 'undo.enabled = false\npermissions.allow = ["Bash"]\n[sandbox]\nenabled = true\n')
    (project.root / "out").mkdir()
    async with over_stdio(project, "--builtins") as client:
        await client.call("Bash", command="touch out/first")
        await client.call("Bash", command="true")  # from its second command on, the sandbox watches the project
        watchers = inotify_instances(client)
        project.write("capgraph.toml", (project.root / "capgraph.toml").read_text() + 'deny_write = ["./out"]\n')
        await client.call("Bash", command="touch out/second")
        await client.call("Bash", command="true")
        assert inotify_instances(client) == watchers > 0
    assert [path.name for path in (project.root / "out").iterdir()] == ["first"]


async def test_a_new_rule_reaches_a_sandboxed_server(project):
    need("bwrap")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["write"]) | {"sandbox": True}}})
    project.permissions(allow=["mcp__wiki"])
    project.write("capgraph.toml", "[sandbox]\nenabled = true\n")
    (project.root / "out").mkdir()
    async with over_stdio(project, *PLAIN) as client:
        await client.call("wiki__write", path="out/first")
        project.write("capgraph.toml", '[sandbox]\nenabled = true\ndeny_write = ["./out"]\n')
        assert "Read-only" in text_of(await client.call("wiki__write", path="out/second"))
    assert [path.name for path in (project.root / "out").iterdir()] == ["first"]
