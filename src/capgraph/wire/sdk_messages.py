"""Reading and revising the messages of a caller's loop, which are in the form that a provider's SDK takes.

The three formats use different keys, so one function reads them all. Nothing here changes its argument.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from capgraph.core.messages import ToolCall
from capgraph.core.tools import SEARCH_TOOL, Json
from capgraph.wire.formats.anthropic import THINKING
from capgraph.wire.formats.codec import LoadedTools, encode, read_call
from capgraph.wire.formats.openai_responses import found_tools

_RECEIPT = re.compile(r"\[Loaded: ([\w, -]+)\]")
_RESULT_IDS = ("tool_use_id", "tool_call_id", "call_id")


def plain(value: Any) -> Any:
    """A deep copy, with each SDK object turned into the JSON that it came from."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if hasattr(value, "model_dump"):
        local = {"parsed", "parsed_output", "parsed_arguments"}  # added by the SDKs' helpers, and refused by the APIs
        return _without(value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False), local)
    return value


def receipt(names: Sequence[str]) -> str:
    """The first line of a search result, in a format that has no other way to record which tools it loaded."""
    return f"[Loaded: {', '.join(names)}]"


def read_receipt(text: str) -> list[str]:
    match = _RECEIPT.match(text)
    return match[1].split(", ") if match else []


def mentions(items: Sequence[Json]) -> Iterator[tuple[int, str]]:
    """Each tool that a search result loads, with the position of its item."""
    searches = set()
    for at, item in enumerate(items):
        for part in _parts(item):
            answers = _answered_id(part)
            if (part.get("function") or part).get("name") == SEARCH_TOOL and answers not in searches:
                searches.add(part.get("call_id") or part.get("id"))
            elif part.get("type") == "tool_search_output":
                yield from ((at, tool["name"]) for tool in part["tools"] if tool.get("type") == "function")
            elif references := _references(part):
                yield from ((at, name) for name in references)
            elif answers in searches:
                yield from ((at, name) for name in read_receipt(_first_text(part)))


def user_texts(items: Sequence[Json]) -> Iterator[str]:
    """What the user wrote. Some formats put a tool's result, or its images, in a user's turn, so those are left out."""
    after_result = False
    for item in items:
        is_result = any(key in part for part in (item, *_blocks(item)) for key in _RESULT_IDS)
        if item.get("role") == "user" and not (is_result or after_result):
            content = item.get("content")
            yield content if isinstance(content, str) else "\n".join(each.get("text", "") for each in _blocks(item))
        after_result = is_result


def answered_calls(items: Sequence[Json]) -> Iterator[ToolCall]:
    calls: dict[object, ToolCall] = {}
    for item in items:
        for part in _parts(item):
            function = part.get("function") or part
            if "name" in function and (given := function.get("input", function.get("arguments"))) is not None:
                made = read_call(part.get("call_id") or part.get("id"), function["name"], given)
                calls[made.id] = made
            elif call := calls.pop(_answered_id(part), None):
                yield call


def revised(item: Json, loaded: LoadedTools, *, thinking: bool) -> Json | None:
    """The item without references to tools that are no longer loaded. None if that leaves the item empty."""
    kind = item.get("type")
    if kind in ("tool_search_call", "tool_search_output") and item.get("execution") != "server":
        return _search_item(item, loaded)
    if kind == "function_call" and item.get("namespace") == item["name"] and item["name"] not in loaded.specs:
        return {key: value for key, value in item.items() if key != "namespace"}
    if not _blocks(item):
        return item
    blocks = [_result(block, loaded) for block in _blocks(item) if thinking or block.get("type") not in THINKING]
    return {**item, "content": blocks} if blocks else None


def unmarked(item: Json) -> Json:
    """The item without the caller's cache markers, which may move from turn to turn."""
    if not any("cache_control" in block for block in _blocks(item)):
        return item
    return {**item, "content": _without(item["content"], {"cache_control"})}


def _search_item(item: Json, loaded: LoadedTools) -> Json:
    is_call = item["type"] == "tool_search_call"
    if not loaded.native_search:
        if is_call:
            arguments = encode(item["arguments"]).decode()
            return {"type": "function_call", "call_id": item["call_id"], "name": SEARCH_TOOL, "arguments": arguments}
        return {"type": "function_call_output", "call_id": item["call_id"], "output": "(no output)"}
    if is_call:
        return item
    names = (tool.get("name") for tool in item["tools"])
    return {**item, "tools": found_tools((loaded.specs[name] for name in names if name in loaded.specs), loaded)}


def _result(block: Json, loaded: LoadedTools) -> Json:
    if not _references(block):
        return block
    kept = [part for part in block["content"] if part.get("tool_name") in loaded.specs]
    return {**block, "content": kept or "The search ran. Only the tools defined in this request can be called."}


def _blocks(item: Json) -> list[Json]:
    content = item.get("content")
    return content if isinstance(content, list) else []


def _parts(item: Json) -> tuple[Json, ...]:
    """Every place where a format may put a call or a result."""
    return item, *_blocks(item), *(item.get("tool_calls") or ())


def _answered_id(part: Json) -> object:
    return next((part[key] for key in _RESULT_IDS if key in part), None)


def _references(block: Json) -> list[str]:
    if block.get("type") != "tool_result":
        return []
    return [part["tool_name"] for part in _blocks(block) if part.get("type") == "tool_reference"]


def _first_text(result: Json) -> str:
    content = result.get("content", result.get("output"))
    return str(content[0].get("text") if content and isinstance(content, list) else content)


def _without(value: Any, keys: set[str]) -> Any:
    if isinstance(value, list):
        return [_without(each, keys) for each in value]
    if not isinstance(value, dict):
        return value
    own = ("input", "arguments")  # the model's data, whatever its keys are called
    return {key: each if key in own else _without(each, keys) for key, each in value.items() if key not in keys}
