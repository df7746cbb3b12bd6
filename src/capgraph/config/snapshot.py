"""`capgraph.snapshot.json`: the tools, resources and prompts that each server offered when it was last recorded."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from json import dumps
from typing import Any

from msgspec import DecodeError, Struct, json

from capgraph.config.files import MEGABYTE, read_text
from capgraph.config.scopes import SNAPSHOT_FILE
from capgraph.config.syntax.jsonc import parse_json
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.diagnostics import ConfigError, Diagnostic, Source
from capgraph.core.text import printable
from capgraph.core.tools import Json, ServerItem
from capgraph.mcp.protocol import ITEM_LISTS, TOOL_LIST, ListMethod

VERSION = 1

Records = Mapping[str, Sequence[Json]]
"""Tool definitions in wire form, by server."""
Items = Mapping[str, Sequence[ServerItem]]
"""Resources, templates and prompts, by server."""

_MAX_BYTES = 256 * MEGABYTE
_RECORD_AGAIN = "restore it from git, or delete it and run `capgraph snapshot`"
_BEYOND_ASCII = re.compile("[^\x00-\x7e]")


class Snapshot(Struct, frozen=True):
    """Both maps go by the agent whose inline servers they hold, or None: agents may use one name for two servers."""

    tools: Mapping[str | None, Records] = {}
    items: Mapping[str | None, Items] = {}

    @property
    def agents(self) -> list[str]:
        return sorted(name for name, records in self.tools.items() if name is not None and records)

    def items_of(self, agent: str | None) -> Items:
        return self.items.get(agent, {})

    def of(self, agent: str | None) -> Records:
        """The records of an agent's inline servers, or of the session's."""
        return self.tools.get(agent, {})

    def encode(self) -> bytes:
        """One value to a line, with every invisible character escaped, so that a reviewer sees all of a change."""
        document: Json = {"version": VERSION, **self._written(None)}
        if agents := {name: self._written(name) for name in self.agents}:
            document["agents"] = agents
        text = json.format(json.encode(document)).decode()
        return _BEYOND_ASCII.sub(_visible, text).encode() + b"\n"

    def _written(self, agent: str | None) -> Json:
        servers: Json = {name: {"tools": tools} for name, tools in sorted(self.of(agent).items())}
        for name, items in self.items_of(agent).items():
            for item in items:
                servers[name].setdefault(ITEM_LISTS[item.kind].key, []).append(item.definition)
        return {"servers": servers}


def _visible(found: re.Match[str]) -> str:
    return found[0] if found[0].isprintable() else dumps(found[0]).strip('"')


def read_snapshot(path: str) -> Snapshot:
    """A missing file is an empty snapshot. A broken file, or one of a newer format, raises `ConfigError`."""
    try:
        text = read_text(path, limit=_MAX_BYTES)
        return Snapshot() if text is None else _parse(text)
    except Malformed as fault:
        source = Source(SNAPSHOT_FILE, fault.line, "project")
        raise ConfigError([Diagnostic("error", printable(str(fault)), source, fault.remedy)]) from None


class _ShapeError(Exception):
    """Valid JSON that is not a snapshot. `path` leads to the faulty value, so that its line can be found."""

    def __init__(self, path: tuple[str | int, ...], problem: str, remedy: str = _RECORD_AGAIN) -> None:
        self.path, self.problem, self.remedy = path, problem, remedy


def _parse(text: str) -> Snapshot:
    """Our own parser knows lines but is slow, so it runs only if the file is faulty or is not strict JSON."""
    try:
        document = json.decode(text)
    except (DecodeError, RecursionError):
        document = parse_json(text).plain()
    try:
        return _snapshot(document)
    except _ShapeError as fault:
        raise Malformed(fault.problem, _line(text, fault.path), fault.remedy) from None


def _snapshot(document: Any) -> Snapshot:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise _ShapeError(("version",), 'this is not a snapshot: it has no "version" number')
    if version > VERSION:
        problem = f"a newer capgraph wrote this file (format {version}; this one reads {VERSION})"
        raise _ShapeError(("version",), problem, "upgrade capgraph")
    agents = _table(document.get("agents", {}), "agents")
    read: dict[str | None, tuple[Records, Items]] = {None: _records(document)}
    read |= {name: _records(holder, "agents", name) for name, holder in agents.items()}
    return Snapshot({owner: both[0] for owner, both in read.items()}, {owner: both[1] for owner, both in read.items()})


def _records(holder: Any, *path: str) -> tuple[Records, Items]:
    tools, items = {}, {}
    for server, record in _table(_table(holder, *path).get("servers"), *path, "servers").items():
        where = *path, "servers", server
        tools[server] = _entries(_table(record, *where), TOOL_LIST, "tool", where)
        if found := [
            ServerItem(kind, entry[listed.identity], entry)
            for kind, listed in ITEM_LISTS.items()
            if listed.key in record
            for entry in _entries(record, listed, kind, where)
        ]:
            items[server] = found
    return tools, items


def _entries(record: Json, listed: ListMethod, noun: str, path: tuple[str, ...]) -> list[Json]:
    entries, server = record.get(listed.key), path[-1]
    if not isinstance(entries, list):
        raise _ShapeError((*path, listed.key), f'server `{server}` has no list of "{listed.key}"')
    names: set[str] = set()
    for position, entry in enumerate(entries):
        name = entry.get(listed.identity) if isinstance(entry, dict) else None
        if not isinstance(name, str) or not name:
            raise _ShapeError(
                (*path, listed.key, position), f'a {noun} of server `{server}` has no "{listed.identity}"'
            )
        if name in names:
            raise _ShapeError((*path, listed.key, position), f"server `{server}` has two {noun}s named `{name}`")
        names.add(name)
    return entries


def _table(value: Any, *path: str) -> Json:
    if not isinstance(value, dict):
        raise _ShapeError(path, f"`{'.'.join(path)}` must be a JSON object")
    return value


def _line(text: str, path: Sequence[str | int]) -> int | None:
    """The line of the value at this path, or of its nearest ancestor."""
    node = Node(None, 1)
    with suppress(Malformed):
        node = parse_json(text, lambda keys: keys[-2:-1] != ("",))  # a tool's fields are passed over
    for step in path:
        node = (node.items[step] if isinstance(step, int) and step < len(node.items) else node.get(str(step))) or node
    return node.line
