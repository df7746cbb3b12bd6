"""`capgraph.snapshot.json`: the tools that each server offered when it was last recorded."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, Struct, field, json

from capgraph.config.scopes import SNAPSHOT_FILE
from capgraph.config.syntax.jsonc import parse_json
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.syntax.text import MEGABYTE, read_text
from capgraph.core.diagnostics import ConfigError, Diagnostic, Source
from capgraph.core.text import printable
from capgraph.core.tools import Json

VERSION = 1

Records = Mapping[str, Sequence[Json]]
"""Tool definitions in wire form, by server."""

_MAX_BYTES = 256 * MEGABYTE
_RECORD_AGAIN = "restore it from git, or delete it and run `capgraph snapshot`"
_BEYOND_ASCII = re.compile("[^\x00-\x7e]")


class Snapshot(Struct, frozen=True):
    servers: Records = field(default_factory=dict)
    agents: Mapping[str, Records] = field(default_factory=dict)
    """Inline servers, by agent: two agents may use one name for different servers."""

    def of(self, agent: str | None) -> Records:
        """The records of an agent's inline servers, or of the session's."""
        return self.servers if agent is None else self.agents.get(agent, {})

    def encode(self) -> bytes:
        """One value to a line, with every character that a reviewer could not see spelt out."""
        document: Json = {"version": VERSION, **_written(self.servers)}
        if agents := {name: _written(records) for name, records in sorted(self.agents.items()) if records}:
            document["agents"] = agents
        text = json.format(json.encode(document)).decode()
        return _BEYOND_ASCII.sub(lambda found: _visible(found[0]), text).encode() + b"\n"


def _written(records: Records) -> Json:
    return {"servers": {name: {"tools": records[name]} for name in sorted(records)}}


def _visible(character: str) -> str:
    if character.isprintable():
        return character
    units = character.encode("utf-16-be").hex()
    return "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))


def read_snapshot(path: str) -> Snapshot:
    """No file is an empty snapshot. A broken or a newer one raises `ConfigError`."""
    try:
        text = read_text(path, limit=_MAX_BYTES)
        return Snapshot() if text is None else _parse(text)
    except Malformed as fault:
        source = Source(SNAPSHOT_FILE, fault.line, "project")
        raise ConfigError([Diagnostic("error", printable(str(fault)), source, fault.remedy)]) from None


class _Misshapen(Exception):
    def __init__(self, path: tuple[str | int, ...], problem: str, remedy: str = _RECORD_AGAIN) -> None:
        self.path, self.problem, self.remedy = path, problem, remedy


def _parse(text: str) -> Snapshot:
    """The parser that knows lines is slow, so it is kept for files that are not as we wrote them."""
    try:
        document = json.decode(text)
    except (DecodeError, RecursionError):
        document = parse_json(text).plain()
    try:
        return _snapshot(document)
    except _Misshapen as fault:
        raise Malformed(fault.problem, _line(text, fault.path), fault.remedy) from None


def _snapshot(document: Any) -> Snapshot:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise _Misshapen(("version",), 'this is not a snapshot: it has no "version" number')
    if version > VERSION:
        problem = f"a newer capgraph wrote this file (format {version}; this one reads {VERSION})"
        raise _Misshapen(("version",), problem, "upgrade capgraph")
    agents = _table(document.get("agents", {}), "agents")
    return Snapshot(_records(document), {name: _records(holder, "agents", name) for name, holder in agents.items()})


def _records(holder: Any, *path: str) -> Records:
    servers = _table(_table(holder, *path).get("servers"), *path, "servers")
    return {name: _tools(record, *path, "servers", name) for name, record in servers.items()}


def _tools(record: Any, *path: str) -> list[Json]:
    tools = _table(record, *path).get("tools")
    if not isinstance(tools, list):
        raise _Misshapen((*path, "tools"), f'server `{path[-1]}` has no list of "tools"')
    names: set[str] = set()
    for position, tool in enumerate(tools):
        name = tool.get("name") if isinstance(tool, dict) else None
        if not isinstance(name, str) or not name:
            raise _Misshapen((*path, "tools", position), f'a tool of server `{path[-1]}` has no "name"')
        if name in names:
            raise _Misshapen((*path, "tools", position), f"server `{path[-1]}` has two tools named `{name}`")
        names.add(name)
    return tools


def _table(value: Any, *path: str) -> Json:
    if not isinstance(value, dict):
        raise _Misshapen(path, f"`{'.'.join(path)}` must be a JSON object")
    return value


def _line(text: str, path: Sequence[str | int]) -> int | None:
    """That of the value at the path, or of the nearest one above it."""
    node = Node(None, 1)
    with suppress(Malformed):
        node = parse_json(text, lambda keys: keys[-2:-1] != ("",))  # a tool's fields are passed over
    for step in path:
        node = (node.items[step] if isinstance(step, int) and step < len(node.items) else node.get(str(step))) or node
    return node.line
