"""Scripted MCP servers for tests.

    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["find", "purge"], log=log)}})
    pool = ServerPool([config("wiki", ["find", "purge"], log=log)])

`tools` is a list of names or whole definitions (see `definition`), or a count. A call is answered with
`{"server": label, "tool", "arguments"}` as JSON text, except by tools of these names:

    echo(text)     sleep(seconds)   hang      die          fail (isError)      refuse (a JSON-RPC error)
    big(size)      flood(count)     image     environment  structured(**any)   progress(steps)
    change(tools)  reply(result)    elicit    write(path)  meta                touch(uri)
    raw(output, cuts) prints that Latin-1 text in pieces, with the request's id in place of "@ID"

The rest of the script:

    protocol       "legacy" (the default), "modern", or a legacy server that on server/discover is "silent" or
                   exits ("brittle")
    delay          seconds to sleep before serving        wait_for   a path that must exist before it serves
    exit           a status to exit with at once          exit_if    a path; if it exists, exit at once
    mute           never answer                           stderr     text to print at the start
    junk           text put before every message, with or without a newline of its own
    page           tools to a page                        endless    always name a next page
    child          leave a sleeping orphan in a session of its own
    stubborn       ignore SIGTERM and the end of input
    unwelcoming    a reason with which to refuse the handshake
    tools_file     a JSON file to take `tools` from, at each start
    resources, templates, prompts: lists of URIs, URI templates, and names or definitions. `change` takes them too
    ttl            the `ttlMs` of its list of tools
    log            a `ServerLog`                          label, instructions, capabilities, version
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import psutil

from capgraph.core.settings import ServerConfig

SCRIPT = str(Path(__file__).with_name("scripted_server.py"))


def definition(name, description=None, schema=None, **more):
    """A tool in wire form. `more` is such as `annotations={"readOnlyHint": True}`."""
    schema = {"type": "object"} if schema is None else schema
    return {"name": name, "description": description or f"The {name} tool.", "inputSchema": schema, **more}


def command(tools=("echo",), **script):
    return (sys.executable, "-I", "-S", SCRIPT, json.dumps({"tools": tools, **script}, default=os.fspath))


def entry(tools=("echo",), **script):
    """What goes under a server's name in `.mcp.json`."""
    program, *arguments = command(tools, **script)
    return {"command": program, "args": arguments}


def config(name, tools=("echo",), **options):
    """A `ServerConfig`. Each option is one of its fields, or else part of the script."""
    fields = {key: options.pop(key) for key in ServerConfig.__struct_fields__ if key in options}
    return ServerConfig(name=name, command=command(tools, **{"label": name, **options}), **fields)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until(condition, seconds=30):
    """Wait for something that happens in another process."""
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


class ServerLog:
    """What the servers that were given it have seen: `start`, `child`, `call`, `cancelled` and `eof` events."""

    def __init__(self, path):
        self.path = Path(path)

    def __fspath__(self):
        return str(self.path)

    def events(self, *kinds):
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] in kinds]

    @property
    def starts(self):
        return len(self.events("start"))

    @property
    def calls(self):
        """The name of each tool that was called, in order."""
        return [event["tool"] for event in self.events("call")]

    @property
    def alive(self):
        """The servers, and children of theirs, that are still running."""
        return [event["pid"] for event in self.events("start", "child") if is_alive(event["pid"])]
