"""Has the product write one of each stored file. Run it when a format gets a new version, into a new folder:

    python -m tests.compatibility.record tests/compatibility/v2

It works in a mount namespace, at /mnt/project with the home /mnt/home, so that no path of this machine is recorded.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from capgraph.config.load import load_config
from tests.endurance.stored import command, state, typed_history, vector_cache
from tests.support.http_servers import GuardedServer, log_in
from tests.support.models import FORMATS, MockModel, Say, call
from tests.support.project import Project
from tests.support.runs import delegate, running, then_idle
from tests.support.servers import SCRIPT, definition

TOOLS = [definition("find", "Find a page, 页面.", annotations={"readOnlyHint": True}), "image", "structured", "fail"]
TYPED = ["first prompt", "two\nlines, 两行"]
VECTOR = bytes(range(32))


def configure(project):
    """The project that the samples belong to. Its digests are in trust.json, so nothing that needs trust may change."""
    shutil.copy(SCRIPT, project.root / "server")
    project.write("check.sh", "exit 0\n")
    project.write(
        ".mcp.json", {"mcpServers": {"wiki": {"command": "python3", "args": ["server", json.dumps({"tools": TOOLS})]}}}
    )
    hook = {"matcher": "Write", "hooks": [{"type": "command", "command": "sh check.sh"}]}
    permissions = {"allow": ["mcp__wiki"], "deny": ["Bash(rm *)"]}
    project.write(".claude/settings.json", {"permissions": permissions, "hooks": {"PreToolUse": [hook]}})
    project.agent("lead", disallowedTools="NotebookEdit")


async def converse(project, format):
    """Every kind of record: a compaction, loaded tools, an image, an error, a refusal, a background task."""
    found = call("ToolSearch", query="select:mcp__wiki__image,mcp__wiki__structured,mcp__wiki__fail")
    calls = [call("mcp__wiki__image"), call("mcp__wiki__structured", pages=2), call("mcp__wiki__fail")]
    script = {
        "": then_idle(
            Say(calls=[call("ToolSearch", query="select:WebFetch")], input_tokens=5_000_000),
            found,
            ["Let me look.", *calls, call("Bash", command="rm -r ."), call("Read", '{"file_pa')],
            delegate("Look around.", run_in_background=True),
        ),
        "no longer fits": ["NOTES"],
        "Look around.": ["Seen."],
    }
    async with running(project, script, format=format, agent="lead") as run:
        assert (await run("Start.")).outcome == "done"
    return state(project, "conversations", run.agent.conversation_id, "main.jsonl")


def connect(project):
    """A sandboxed command fetches from a server on loopback, which the network log records."""
    settings = project.root.parent / "sandbox.json"
    settings.write_text(json.dumps({"sandbox": {"enabled": True, "network": {"allowedDomains": ["127.0.0.1"]}}}))
    with MockModel() as server:
        fetch = f"curl --silent {server.url()}"
        command(project, "call", "Bash", fetch, "--allow", "Bash", "--settings", str(settings))
    return settings


def interrupt(project, settings):
    """Kill capgraph while a sandboxed command runs, which leaves that command's record."""
    words = project.command("call", "Bash", "touch begun; sleep 60", "--allow", "Bash", "--settings", settings)
    with subprocess.Popen(words) as process:
        while not (project.root / "begun").exists():
            with suppress(subprocess.TimeoutExpired):
                sys.exit(process.wait(0.05))
        process.kill()
    return next(Path.home().glob(".local/state/capgraph/sandbox/running/*"))


def record(project):
    configure(project)
    project.cli("trust", "--yes", trust=False)
    load_config(project.root).trust.remember(["Bash(make *)", "Edit(docs/**)"])
    command(project, "snapshot")
    files = {f"{format}.jsonl": asyncio.run(converse(project, format)) for format in FORMATS}
    with GuardedServer() as server:
        project.write("capgraph.toml", f'[mcp.crm]\nurl = "{server.url}"')
        if error := asyncio.run(log_in(project, "crm")):
            sys.exit(error)
    (project.root / "capgraph.toml").unlink()
    files["running-command.json"] = interrupt(project, connect(project))
    for text in TYPED:
        typed_history(project).store_string(text)
    with vector_cache() as cache:
        cache.put("a tool's text", VECTOR)
    return files | {
        "capgraph.snapshot.json": project.root / "capgraph.snapshot.json",
        "tokens.json": next(Path.home().glob(".local/state/capgraph/oauth/*.json")),
        "embeddings.txt": next(Path.home().glob(".cache/capgraph/embeddings/*/model.log")),
        **{path.name: path for path in state(project).iterdir() if path.suffix in (".json", ".jsonl")},
    }


if __name__ == "__main__":
    if os.environ["HOME"] == "/mnt/home":
        for name, path in record(Project(Path("/mnt/project"))).items():
            shutil.copyfile(path, Path(sys.argv[1], name))
    else:
        os.mkdir(sys.argv[1])
        mounts = ["--dev-bind", "/", "/", "--tmpfs", "/mnt", "--dir", "/mnt/project", "--dir", "/mnt/home"]
        inside = [sys.executable, "-m", "tests.compatibility.record", sys.argv[1]]
        os.execvpe("bwrap", ["bwrap", *mounts, *inside], {"HOME": "/mnt/home", "PATH": "/usr/bin:/bin"})
