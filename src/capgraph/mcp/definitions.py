"""From a server's wire forms to our values. Nothing in them is taken on trust, not even its type."""

import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import msgspec

from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.redaction import Redactor, entry_text
from capgraph.core.settings import ServerConfig
from capgraph.core.text import counted, some
from capgraph.core.tools import BUILTIN_NAMES, ItemKind, Json, Origin, ServerItem, ToolInfo, ToolSpec
from capgraph.mcp.protocol import ITEM_LISTS, mapping
from capgraph.policy.globs import wildcard_matches
from capgraph.wire.schemas import Unfit, fit_schema

MAX_DESCRIPTION = 16_384
MAX_LENGTH = 64
_DIGEST_LENGTH = 6
_SHORTEST_SERVER = 16

_ALWAYS_LOAD = "anthropic/alwaysLoad"
_ALWAYS_ASK = "anthropic/requiresUserInteraction"
UPDATE_SNAPSHOT = "review the change, then run `capgraph snapshot`"
META_FLAGS = (_ALWAYS_LOAD, _ALWAYS_ASK)
PINNED_FIELDS = ("title", "description", "inputSchema", "outputSchema", "annotations")
ITEM_FIELDS = ("name", "title", "description", "mimeType", "arguments")
"""The fields of a resource, template or prompt that a snapshot records. Sizes and dates change too often."""
_PASSED_THROUGH = {"title": str, "annotations": dict, "outputSchema": dict, "icons": list, "_meta": dict}


def by_name(listed: Any) -> tuple[dict[str, Json], list[str]]:
    """The definitions that can be told apart, and what was wrong with the others."""
    definitions: dict[str, Json] = {}
    repeated: dict[str, None] = {}
    nameless = 0
    for definition in listed:
        name = mapping(definition).get("name")
        if not isinstance(name, str) or not name:
            nameless += 1
        elif definitions.setdefault(name, definition) != definition:
            repeated[name] = None
    problems = [f"lists {counted(nameless, 'tool')} without a name, left out here"] if nameless else []
    if repeated:
        problems.append(f"lists {some(list(repeated))} more than once; the first definition counts")
    return definitions, problems


def read_items(kind: ItemKind, listed: Iterable[Any]) -> Iterator[ServerItem]:
    """The entries that can be told apart. Of two with one identity, the first counts."""
    seen: set[str] = set()
    for definition in listed:
        if isinstance(name := mapping(definition).get(ITEM_LISTS[kind].identity), str) and name and name not in seen:
            seen.add(name)
            yield ServerItem(kind, name, definition)


def item_differences(recorded: ServerItem, live: ServerItem) -> list[str]:
    return [key for key in ITEM_FIELDS if (recorded.definition.get(key) or None) != (live.definition.get(key) or None)]


def invalid_header(schema: Any) -> str | None:
    """Why the schema's `x-mcp-header` annotations are invalid, if they are."""
    if b'"x-mcp-header"' not in msgspec.json.encode(schema):
        return None
    from mcp.shared.inbound import find_invalid_x_mcp_header  # the SDK takes over a second to import

    return find_invalid_x_mcp_header(schema)


def differences(recorded: Json, live: Json) -> list[str]:
    """The fields that differ, of those that sway a model or a decision."""
    changed = [field for field in PINNED_FIELDS if (recorded.get(field) or None) != (live.get(field) or None)]
    if any(_flag(recorded, flag) != _flag(live, flag) for flag in META_FLAGS):
        changed.append("_meta")
    return changed


def input_schema(definition: Json) -> Any:
    schema = definition.get("inputSchema")
    return {"type": "object"} if schema is None else schema


def describe(definition: Json, name: str, config: ServerConfig, origin: Origin, withheld: str | None) -> ToolInfo:
    schema, unfit = _fit(input_schema(definition))
    if not unfit and config.transport == "http" and (why := invalid_header(input_schema(definition))):
        unfit = f"its schema is invalid over HTTP: {why}"
    text = definition.get("description") or definition.get("title")
    reads = config.trust_hints and mapping(definition.get("annotations")).get("readOnlyHint") is True
    causes = (
        (_switched_off(definition["name"], config), "change that list"),
        (withheld, UPDATE_SNAPSHOT),
        (unfit, f"this is for server {config.name} to mend"),
    )
    set_aside, remedy = next((cause for cause in causes if cause[0]), (None, ""))
    return ToolInfo(
        spec=ToolSpec(name, text[:MAX_DESCRIPTION] if isinstance(text, str) else "", schema),
        origin=origin,
        server=config.name,
        raw_name=definition["name"],
        always_load=_flag(definition, _ALWAYS_LOAD) if config.always_load is None else config.always_load,
        always_ask=_flag(definition, _ALWAYS_ASK),
        access="reads" if reads else "unknown",
        set_aside=set_aside,
        set_aside_remedy=remedy,
        passthrough={
            key: definition[key] for key, kind in _PASSED_THROUGH.items() if isinstance(definition.get(key), kind)
        },
    )


def _flag(definition: Json, key: str) -> bool:
    return mapping(definition.get("_meta")).get(key) is True


def _fit(schema: Any) -> tuple[Json, str | None]:
    try:
        return fit_schema(schema), None
    except Unfit as unfit:
        return {"type": "object"}, unfit.reason


def _switched_off(raw_name: str, config: ServerConfig) -> str | None:
    if any(_names(entry, raw_name, config) for entry in config.disabled_tools):
        return f"it is in the disabled_tools of server {config.name}"
    if config.enabled_tools is not None and raw_name not in config.enabled_tools:
        return f"it is not in the enabled_tools of server {config.name}"
    return None


def _names(entry: str, raw_name: str, config: ServerConfig) -> bool:
    """People also write a glob there, or the name that the model sees."""
    full = f"mcp__{config.name}__{raw_name}"
    return any(wildcard_matches(entry, name) for name in (raw_name, full, plain_name(full)))


def idle_entries(raw_names: Collection[str], config: ServerConfig) -> list[str]:
    """The entries of `disabled_tools` that match no tool."""
    return [entry for entry in config.disabled_tools if not any(_names(entry, raw, config) for raw in raw_names)]


class Recorder:
    def __init__(self, server: ServerConfig) -> None:
        # Only the variables in the server's entry count, so that a record is the same on every machine.
        entry = entry_text(server)
        self.redactor = Redactor({name: value for name, value in os.environ.items() if value in entry}, [server])

    def record(self, definition: Json) -> Json:
        kept = {key: definition[key] for key in ("name", *PINNED_FIELDS) if definition.get(key) is not None}
        if flags := {flag: True for flag in META_FLAGS if mapping(definition.get("_meta")).get(flag) is True}:
            kept["_meta"] = flags
        return {key: self.redactor.definition(value, key) for key, value in kept.items()}

    def record_item(self, item: ServerItem) -> ServerItem:
        keys = ITEM_LISTS[item.kind].identity, *ITEM_FIELDS
        given = {key: item.definition[key] for key in keys if item.definition.get(key) is not None}
        kept = self.redactor.definition(given)
        return ServerItem(item.kind, kept[keys[0]], kept)


class WireNames:
    def __init__(self, configs: Sequence[ServerConfig], taken: Collection[str]) -> None:
        self._taken = taken
        self._used = set(BUILTIN_NAMES)
        self._given: dict[str, dict[str, str]] = {}
        self.configure(configs)

    def configure(self, configs: Sequence[ServerConfig]) -> None:
        # The longest prefix owns a name. Of equal ones, that of a server whose name needed no change.
        claims = [(prefix_of(config.name), config.name) for config in configs if config.prefix]
        self._claims = sorted(claims, key=lambda claim: (-len(claim[0]), plain_name(claim[1]) != claim[1], claim[1]))

    def assign(self, config: ServerConfig, raw_names: Iterable[str]) -> dict[str, str]:
        """The wire name of each tool that this server has ever listed. A name is never passed on to another tool."""
        given = self._given.setdefault(config.name, {})
        server = plain_name(config.name) if config.prefix else None
        prefix = f"mcp__{server}__" if config.prefix else ""
        claims = [claim for claim in self._claims if claim[0].startswith(prefix)]
        fresh = {raw: plain_name(raw) for raw in raw_names if raw not in given}
        for raw, tool in sorted(fresh.items(), key=lambda names: (names[0] != names[1], names[0])):
            name = prefix + tool
            owner = next((claimant for claimed, claimant in claims if name.startswith(claimed)), config.name)
            if owner != config.name or not self._is_free(name):
                variants = (digested(server, tool, f"{config.name}\0{raw}\0{salt}") for salt in count())
                name = next(filter(self._is_free, variants))
            given[raw] = name
            self._used.add(name)
        return given

    def _is_free(self, name: str) -> bool:
        return len(name) <= MAX_LENGTH and name not in self._used and name not in self._taken


def digested(server: str | None, tool: str, identity: str, length: int = MAX_LENGTH) -> str:
    room = length - _DIGEST_LENGTH - 1
    if server is not None:
        # The tool's own name tells the model more, so the server's gives way first.
        tool = f"mcp__{server[: max(_SHORTEST_SERVER, room - len('mcp____') - len(tool))]}__{tool}"
    digest = f"{zlib.crc32(identity.encode(errors='replace')):08x}"
    return f"{tool[:room]}_{digest[:_DIGEST_LENGTH]}"
