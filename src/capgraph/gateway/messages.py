"""Reading a client's messages, and making the results and errors that answer them.

What a server answered passes through whole, unless a hook or the size limit changed it.
"""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import DecodeError, Struct

from capgraph.core.json_values import as_dict, as_list
from capgraph.core.messages import Content, Text, ToolResult
from capgraph.core.tools import Json
from capgraph.mcp.errors import ErrorResponse, ServerError
from capgraph.mcp.jsonrpc import RpcError, decode, without_surrogates
from capgraph.mcp.protocol import (
    CAPABILITIES_KEY,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    LEGACY,
    MODERN,
    PARSE_ERROR,
    RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
    VERSION_KEY,
    forwardable,
)
from capgraph.mcp.results import text_in

_BLOCK_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


class ClientMessage(Struct, frozen=True):
    """A request has an id and a method, a notification only a method, and a response only an id."""

    id: int | str | None
    method: str | None
    params: Json
    """For a response, the result, which is empty after an error."""
    meta: Json
    is_modern: bool = False

    @property
    def is_request(self) -> bool:
        return self.id is not None and self.method is not None

    def check_envelope(self) -> None:
        """From 2026-07-28, each request carries the protocol version and the client's capabilities."""
        version = self.meta.get(VERSION_KEY)
        if not isinstance(version, str) or not isinstance(self.meta.get(CAPABILITIES_KEY), dict):
            raise RpcError(INVALID_PARAMS, f"params._meta must hold {VERSION_KEY} and {CAPABILITIES_KEY}")
        if version != MODERN:
            raise unsupported_version(version)


def parse(data: bytes | bytearray) -> ClientMessage:
    """Raises `RpcError`. Unlike a server's output, junk is never searched for messages: it may hold a model's text."""
    try:
        try:
            value = decode(data)
        except DecodeError:
            value = decode(without_surrogates(json.loads(data)))
    except (ValueError, DecodeError, RecursionError):
        raise RpcError(PARSE_ERROR, "Parse error") from None
    if not isinstance(value, dict):
        raise RpcError(INVALID_REQUEST, "Send one JSON-RPC 2.0 object at a time")
    id, method = value.get("id"), value.get("method")
    if id is not None and type(id) not in (int, str):
        raise RpcError(INVALID_REQUEST, "An id is a string or an integer")
    if value.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, 'A message needs "jsonrpc": "2.0"', id=id)
    if method is None and ("result" in value or "error" in value):
        return ClientMessage(id, None, as_dict(value.get("result")), {})
    if not isinstance(method, str):
        raise RpcError(INVALID_REQUEST, "A request needs a method, as a string", id=id)
    params = as_dict(value.get("params"))
    meta = as_dict(params.get("_meta"))
    is_modern = method == "server/discover" or (VERSION_KEY in meta and method != "initialize")
    return ClientMessage(id, method, params, meta, is_modern)


def client_name(client_info: object) -> str | None:
    return name[:100] if isinstance(name := as_dict(client_info).get("name"), str) else None


# Errors


def unsupported_version(version: str, advice: str = "", supported: Sequence[str] = (*LEGACY, MODERN)) -> RpcError:
    versions = {"supported": supported[::-1], "requested": version[:40]}
    return RpcError(UNSUPPORTED_VERSION, f"Unsupported protocol version. {advice}".rstrip(), versions)


def not_found(kind: str, name: str, version: str) -> RpcError:
    """A denied resource or prompt gets this error too, so that the client cannot tell that it exists."""
    if kind == "prompt":
        return RpcError(INVALID_PARAMS, f"There is no prompt named {name[:200]}")
    return RpcError(INVALID_PARAMS if version == MODERN else RESOURCE_NOT_FOUND, "Resource not found", {"uri": name})


def upstream_error(server: str, error: ServerError, version: str) -> RpcError:
    """Pass on only an error code that blames the request. The client would read any other code as the gateway's."""
    code = INTERNAL_ERROR
    if isinstance(error, ErrorResponse) and error.code in (INVALID_PARAMS, RESOURCE_NOT_FOUND):
        code = INVALID_PARAMS if version == MODERN else error.code
    return RpcError(code, f"Server {server} {error}")


# Results


class UpstreamResult(Struct, frozen=True):
    """What a server answered. The executor sees only `parsed`, which is the part that a model could read."""

    raw: Json = {}
    parsed: ToolResult = ToolResult()

    def is_intact_in(self, result: ToolResult) -> bool:
        """Whether the executor's result still has all of the content, which a hook or the size limit may replace."""
        return result.content[: len(self.parsed.content)] == self.parsed.content


def tool_result(result: ToolResult, intact: UpstreamResult | None, version: str) -> Json:
    """The answer to `tools/call`. `intact` is what a server answered, if `result` still has all of its content."""
    blocks = as_list(intact.raw.get("content")) if intact else []
    content = [
        _block(part, blocks[at] if at < len(blocks) else None, version) for at, part in enumerate(result.content)
    ]
    if intact and blocks:
        del content[len(blocks) : len(intact.parsed.content)]  # our text copy of the structured result
    answer: Json = {"content": content, "isError": result.is_error}
    if isinstance(result.structured, dict) or (version == MODERN and result.structured is not None):
        answer["structuredContent"] = result.structured
    if intact and (meta := forwardable(as_dict(intact.raw.get("_meta")))):
        answer["_meta"] = meta
    return answer


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _block(part: Content, given: Any, version: str) -> Any:
    """The server's own block if the client can read it, or else ours. One bad block makes a client reject them all."""
    if text_in(given) is not None:
        return given
    match given:
        case (
            {"type": "image" | "audio", "data": str(), "mimeType": str()}
            | {"type": "resource", "resource": {"uri": str(), "text": str()} | {"uri": str(), "blob": str()}}
            | {"type": "resource_link", "uri": str(), "name": str()}
        ) if version >= _BLOCK_SINCE.get(given["type"], ""):
            return given
    if isinstance(part, Text):
        return text_block(part.text)
    return {"type": "image", "data": part.data, "mimeType": part.media_type}
