"""From a server's wire forms to our values. Nothing in them is taken on trust, not even its type."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from capgraph.core.graph import plain_name
from capgraph.core.messages import Content, Image, Text, ToolResult
from capgraph.core.settings import ServerConfig
from capgraph.core.text import counted, some
from capgraph.core.tools import ItemKind, Json, Origin, ServerItem, ToolInfo, ToolSpec
from capgraph.mcp.vocabulary import ITEM_LISTS, mapping
from capgraph.policy.globs import wildcard_matches
from capgraph.wire.schemas import Unfit, fit_schema

MAX_DESCRIPTION = 16_384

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


def read_result(result: Json) -> ToolResult:
    blocks, structured = result.get("content") or [], result.get("structuredContent")
    content = tuple(map(_read_block, blocks if isinstance(blocks, list) else [blocks]))
    if structured is not None and not _repeats(content, structured):  # the model reads only the content
        content = (*content, _as_json(structured))
    return ToolResult(content, is_error=bool(result.get("isError")), structured=structured)


def _repeats(content: tuple[Content, ...], structured: Any) -> bool:
    """Whether the blocks already hold the structured result: as JSON, or as the value that a one-field object wraps."""
    texts = [part.text for part in content if isinstance(part, Text)]
    values = list(map(_parsed, texts))
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    return bool(texts) and any(each in (*texts, *values, texts, values) for each in (structured, *wrapped))


def _parsed(text: str) -> Any:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        return msgspec.json.decode(text)
    return text


def text_in(block: Any) -> str | None:
    """The text of a text block. Most blocks are, and `match` would take several times as long to say so."""
    is_text = isinstance(block, dict) and block.get("type") == "text"
    return text if is_text and isinstance(text := block.get("text"), str) else None


def _read_block(block: Any) -> Content:
    if (text := text_in(block)) is not None:
        return Text(text)
    match block:
        case str(text):
            return Text(text)
        case {"type": "image", "data": str(data), "mimeType": str(media_type)}:
            return Image(media_type, data)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return Text(f"[resource {resource.get('uri')}]\n{text}")
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            if str(resource.get("mimeType")).startswith("image/"):
                return Image(resource["mimeType"], data)
            return _omitted(f"resource {resource.get('uri')}", resource.get("mimeType"), data)
        case {"type": "audio", "data": str(data)}:
            return _omitted("audio", block.get("mimeType"), data)
        case {"type": "resource_link", "uri": str(uri)}:
            about = [str(block[key]) for key in ("name", "description") if block.get(key)]
            return Text(" ".join([f"[link to resource {uri}]", ": ".join(about)]).rstrip())
    return _as_json(block)


def _omitted(what: str, media_type: Any, data: str) -> Text:
    return Text(f"[{what}: about {len(data) * 3 // 4:,} bytes of {media_type or 'binary data'}, not shown]")


def _as_json(value: Any) -> Text:
    return Text(msgspec.json.encode(value).decode())
