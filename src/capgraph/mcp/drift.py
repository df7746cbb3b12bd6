"""Comparing what a server offers with the snapshot's record of it.

A record holds the fields that sway a model or a decision, with the server's secrets masked. A live definition takes the
same form before it is compared, so a masked secret is no drift.
"""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property

from capgraph.core.redaction import Redactor, entry_text
from capgraph.core.settings import ServerConfig
from capgraph.core.text import some
from capgraph.core.tools import Json, ServerItem
from capgraph.mcp.definitions import by_name, flags_of
from capgraph.mcp.protocol import ITEM_LISTS

_TOOL_FIELDS = ("title", "description", "inputSchema", "outputSchema", "annotations")
_ITEM_FIELDS = ("name", "title", "description", "mimeType", "arguments")
"""The recorded fields of a resource, template or prompt. Sizes and dates change too often to be recorded."""


class Recorder:
    def __init__(self, server: ServerConfig) -> None:
        # Only the variables in the server's entry count, so that a record is the same on every machine.
        entry = entry_text(server)
        self.redactor = Redactor({name: value for name, value in os.environ.items() if value in entry}, [server])

    def record(self, definition: Json) -> Json:
        kept = {key: definition[key] for key in ("name", *_TOOL_FIELDS) if definition.get(key) is not None}
        if flags := flags_of(definition):
            kept["_meta"] = dict.fromkeys(flags, True)
        return {key: self.redactor.definition(value, key) for key, value in kept.items()}

    def record_item(self, item: ServerItem) -> ServerItem:
        keys = ITEM_LISTS[item.kind].identity, *_ITEM_FIELDS
        given = {key: item.definition[key] for key in keys if item.definition.get(key) is not None}
        kept = self.redactor.definition(given)
        return ServerItem(item.kind, kept[keys[0]], kept)


def differences(recorded: Json, live: Json) -> list[str]:
    """The recorded fields of a tool that have changed."""
    return _changed(_TOOL_FIELDS, recorded, live) + ([] if flags_of(recorded) == flags_of(live) else ["_meta"])


def _item_differences(recorded: ServerItem, live: ServerItem) -> list[str]:
    return _changed(_ITEM_FIELDS, recorded.definition, live.definition)


def _changed(fields: Sequence[str], recorded: Json, live: Json) -> list[str]:
    return [field for field in fields if (recorded.get(field) or None) != (live.get(field) or None)]


class ServerRecord:
    """One server's tools by name, and its resources and prompts by label, in the form that a snapshot holds."""

    def __init__(self, tools: Iterable[Json] | None, items: Iterable[ServerItem]) -> None:
        self.exists = tools is not None
        self.tools = by_name(tools or ())[0]
        self.items = {item.label: item for item in items}

    def beyond(self, other: "ServerRecord") -> tuple[str, ...]:
        """The names and labels that the other record lacks."""
        return tuple(name for name in (*self.tools, *self.items) if name not in other.tools and name not in other.items)

    def changes(self, later: "ServerRecord") -> dict[str, list[str]]:
        """The fields that differ, by name or label, in the definitions that both records have."""
        tools, items = sorted(self.tools.keys() & later.tools.keys()), sorted(self.items.keys() & later.items.keys())
        found = {name: differences(self.tools[name], later.tools[name]) for name in tools}
        found |= {label: _item_differences(self.items[label], later.items[label]) for label in items}
        return {name: fields for name, fields in found.items() if fields}


class RecordedServer(ServerRecord):
    """The record that a running server is held to."""

    def __init__(self, server: ServerConfig, tools: Sequence[Json] | None, items: Sequence[ServerItem]) -> None:
        super().__init__(tools, items)
        self._server = server

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self._server)

    def why_tool_is_withheld(self, definition: Json) -> str | None:
        """A pinned server's new or changed tools are withheld."""
        if not self._server.pinned or self.tools.get(definition["name"]) is definition:
            return None
        live, pinned = self._recorder.record(definition), f"server {self._server.name} is pinned"
        if live["name"] not in self.tools:
            return f"{pinned}, and this tool is not in the snapshot"
        fields = " and ".join(differences(self.tools[live["name"]], live))
        return f"{pinned}, and this tool's {fields} changed since the snapshot" if fields else None

    def why_item_is_withheld(self, item: ServerItem) -> str | None:
        if not self._server.pinned:
            return None
        live = self._recorder.record_item(item)
        if (recorded := self.items.get(live.label)) and not _item_differences(recorded, live):
            return None
        change = "changed" if recorded else "new"
        return f"server {self._server.name} is pinned, and this {item.kind} is {change} since the snapshot"

    def drift(self, definitions: dict[str, Json], items: Sequence[ServerItem]) -> str:
        """Such as `new: a, b; gone: c`. Empty if the server is as it was recorded."""
        recorder = self._recorder
        # Resources are data, which come and go without the server having changed.
        lasting = (recorder.record_item(item) for item in items if item.kind != "resource")
        live = ServerRecord(map(recorder.record, definitions.values()), lasting)
        gone = [name for name in self.tools if name not in live.tools]
        changes = {"new": live.beyond(self), "changed": [*self.changes(live)], "gone": gone}
        return "; ".join(f"{change}: {some(names)}" for change, names in changes.items() if names)
