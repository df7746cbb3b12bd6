"""A server's definitions of tools, resources and prompts as our values, and the names that its tools get."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from msgspec import json

from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.json_values import as_dict
from capgraph.core.settings import ServerConfig
from capgraph.core.text import counted, some
from capgraph.core.tools import BUILTIN_NAMES, ItemKind, Json, Origin, ServerItem, ToolInfo, ToolSpec
from capgraph.mcp.protocol import ITEM_LISTS
from capgraph.policy.globs import wildcard_matches
from capgraph.wire.schemas import Unfit, fit_schema

UPDATE_SNAPSHOT = "review the change, then run `capgraph snapshot`"

_MAX_DESCRIPTION = 16_384
_MAX_NAME = 64
_DIGEST_LENGTH = 6
_SHORTEST_SERVER = 16
_ALWAYS_LOAD = "anthropic/alwaysLoad"
_ALWAYS_ASK = "anthropic/requiresUserInteraction"
_PASSED_THROUGH = {"title": str, "annotations": dict, "outputSchema": dict, "icons": list, "_meta": dict}


def by_name(listed: Any) -> tuple[dict[str, Json], list[str]]:
    """The tool definitions by name, and a message about any that have no name or share one."""
    definitions: dict[str, Json] = {}
    repeated: dict[str, None] = {}
    nameless = 0
    for definition in listed:
        name = as_dict(definition).get("name")
        if not isinstance(name, str) or not name:
            nameless += 1
        elif definitions.setdefault(name, definition) != definition:
            repeated[name] = None
    problems = [f"lists {counted(nameless, 'tool')} without a name, left out here"] if nameless else []
    if repeated:
        problems.append(f"lists {some(list(repeated))} more than once; the first definition counts")
    return definitions, problems


def read_items(kind: ItemKind, listed: Iterable[Any]) -> Iterator[ServerItem]:
    """The entries that have a URI or a name. Of duplicates, the first counts."""
    seen: set[str] = set()
    for definition in listed:
        if isinstance(name := as_dict(definition).get(ITEM_LISTS[kind].identity), str) and name and name not in seen:
            seen.add(name)
            yield ServerItem(kind, name, definition)


def describe(definition: Json, name: str, config: ServerConfig, origin: Origin, withheld: str | None) -> ToolInfo:
    """`withheld` is the reason why the snapshot keeps the tool back, if it does."""
    schema, unfit = _fit(definition.get("inputSchema"), config)
    text, flags = definition.get("description") or definition.get("title"), flags_of(definition)
    reads = config.trust_hints and as_dict(definition.get("annotations")).get("readOnlyHint") is True
    causes = (
        (_why_disabled(definition["name"], config), "change that list"),
        (withheld, UPDATE_SNAPSHOT),
        (unfit, f"this is for server {config.name} to mend"),
    )
    set_aside, remedy = next((cause for cause in causes if cause[0]), (None, ""))
    return ToolInfo(
        spec=ToolSpec(name, text[:_MAX_DESCRIPTION] if isinstance(text, str) else "", schema),
        origin=origin,
        server=config.name,
        raw_name=definition["name"],
        always_load=_ALWAYS_LOAD in flags if config.always_load is None else config.always_load,
        always_ask=_ALWAYS_ASK in flags,
        access="reads" if reads else "unknown",
        set_aside=set_aside,
        set_aside_remedy=remedy,
        passthrough={
            key: definition[key] for key, kind in _PASSED_THROUGH.items() if isinstance(definition.get(key), kind)
        },
    )


def flags_of(definition: Json) -> list[str]:
    """The keys of `_meta` that are set, of those that change how a tool is offered or judged."""
    meta = as_dict(definition.get("_meta"))
    return [flag for flag in (_ALWAYS_LOAD, _ALWAYS_ASK) if meta.get(flag) is True]


def _fit(schema: Any, config: ServerConfig) -> tuple[Json, str | None]:
    """The schema to show a model, and why the tool cannot be offered, if it cannot."""
    try:
        fitted = fit_schema({"type": "object"} if schema is None else schema)
    except Unfit as unfit:
        return {"type": "object"}, str(unfit)
    why = invalid_header(schema) if config.transport == "http" else None
    return fitted, why and f"its schema is invalid over HTTP: {why}"


def _why_disabled(raw_name: str, config: ServerConfig) -> str | None:
    if any(disables(entry, config.name, raw_name) for entry in config.disabled_tools):
        return f"it is in the disabled_tools of server {config.name}"
    if config.enabled_tools is not None and raw_name not in config.enabled_tools:
        return f"it is not in the enabled_tools of server {config.name}"
    return None


def disables(entry: str, server: str, raw_name: str) -> bool:
    """Whether an entry of `disabled_tools` covers a tool. People also write a glob, or the name that the model sees."""
    full = f"mcp__{server}__{raw_name}"
    return any(wildcard_matches(entry, name) for name in (raw_name, full, plain_name(full)))


# From 2026-07-28, a schema's `x-mcp-header` annotations name the arguments that HTTP repeats as headers. Few tools have
# any, and the SDK that checks them takes over a second to import.


def invalid_header(schema: Any) -> str | None:
    """Why a schema's annotations are invalid, if they are."""
    if b'"x-mcp-header"' not in json.encode(schema):
        return None
    from mcp.shared.inbound import find_invalid_x_mcp_header

    return find_invalid_x_mcp_header(schema)


def header_mismatch(spec: ToolSpec, arguments: Json, headers: Mapping[str, str]) -> str | None:
    """How a request's headers differ from the arguments that they should repeat, if they do."""
    if b'"x-mcp-header"' not in spec.content:
        return None
    from mcp.shared.inbound import validate_mcp_param_headers

    mismatch = validate_mcp_param_headers(spec.input_schema, arguments, headers)
    return mismatch.message if mismatch else None


class WireNames:
    """Tool names that are legal at every provider, unique, and fixed once given.

    A tool gets `mcp__server__tool` when that is legal and belongs to its server, and otherwise a shortened form that
    ends in a digest. Which server a name belongs to depends on which are configured, not on which connected first.
    """

    def __init__(self, configs: Sequence[ServerConfig], taken: Collection[str]) -> None:
        self._taken = taken
        self._used = set(BUILTIN_NAMES)
        self._given: dict[str, dict[str, str]] = {}
        self.configure(configs)

    def configure(self, configs: Sequence[ServerConfig]) -> None:
        # A name belongs to the server with the longest prefix. A tie goes to a server whose name is legal as written.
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
                variants = (shortened(server, tool, f"{config.name}\0{raw}\0{salt}") for salt in count())
                name = next(filter(self._is_free, variants))
            given[raw] = name
            self._used.add(name)
        return given

    def _is_free(self, name: str) -> bool:
        return len(name) <= _MAX_NAME and name not in self._used and name not in self._taken


def shortened(server: str | None, tool: str, identity: str, length: int = _MAX_NAME) -> str:
    """A name of at most `length` characters that ends in a digest of `identity`."""
    room = length - _DIGEST_LENGTH - 1
    if server is not None:
        # The tool's own name tells the model more, so the server's is cut first.
        tool = f"mcp__{server[: max(_SHORTEST_SERVER, room - len('mcp____') - len(tool))]}__{tool}"
    digest = f"{zlib.crc32(identity.encode(errors='replace')):08x}"
    return f"{tool[:room]}_{digest[:_DIGEST_LENGTH]}"
