"""JSON-RPC from the server's side, on plain values."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from capgraph.core.tools import Json
from capgraph.mcp.protocol import (
    CAPABILITIES_KEY,
    INVALID_PARAMS,
    INVALID_REQUEST,
    LEGACY,
    MODERN,
    PARSE_ERROR,
    RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
    VERSION_KEY,
    mapping,
)

Send = Callable[[Json], None]
"""Queues a message for the client without waiting."""

encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: Json | None = None, *, id: int | str | None = None) -> None:
        """`id` is for a request that could not be read any further."""
        super().__init__(message)
        self.code, self.data, self._id = code, data, id

    def reply(self, id: Any = None) -> Json:
        error = {"code": self.code, "message": str(self), **({"data": self.data} if self.data else {})}
        return {"jsonrpc": "2.0", "id": self._id if id is None else id, "error": error}


class Message(msgspec.Struct, frozen=True):
    """A request has an id and a method, a notification only a method, and an answer only an id."""

    id: int | str | None
    method: str | None
    params: Json
    """For a response, the result, which is empty after an error."""
    meta: Json

    @property
    def is_request(self) -> bool:
        return self.id is not None and self.method is not None

    @property
    def modern(self) -> bool:
        return self.method == "server/discover" or (VERSION_KEY in self.meta and self.method != "initialize")

    def check_envelope(self) -> None:
        """What each request must carry from 2026-07-28."""
        version = self.meta.get(VERSION_KEY)
        if not isinstance(version, str) or not isinstance(self.meta.get(CAPABILITIES_KEY), dict):
            raise RpcError(INVALID_PARAMS, f"params._meta must hold {VERSION_KEY} and {CAPABILITIES_KEY}")
        if version != MODERN:
            raise unsupported(version)


def unsupported(version: str, advice: str = "", supported: Sequence[str] = (*LEGACY, MODERN)) -> RpcError:
    versions = {"supported": supported[::-1], "requested": version[:40]}
    return RpcError(UNSUPPORTED_VERSION, f"Unsupported protocol version. {advice}".rstrip(), versions)


def not_found(kind: str, name: str, version: str) -> RpcError:
    """The same for what is denied as for what does not exist."""
    if kind == "prompt":
        return RpcError(INVALID_PARAMS, f"There is no prompt named {name[:200]}")
    return RpcError(INVALID_PARAMS if version == MODERN else RESOURCE_NOT_FOUND, "Resource not found", {"uri": name})


def program_in(client_info: Any) -> str | None:
    return name[:100] if isinstance(name := mapping(client_info).get("name"), str) else None


def parse(data: bytes | bytearray) -> Message:
    """Raises `RpcError`. Unlike a server's output, junk is never searched for messages: it may hold a model's text."""
    value = _loads(data)
    if not isinstance(value, dict):
        raise RpcError(INVALID_REQUEST, "Send one JSON-RPC 2.0 object at a time")
    id, method = value.get("id"), value.get("method")
    if id is not None and type(id) not in (int, str):
        raise RpcError(INVALID_REQUEST, "An id is a string or an integer")
    if value.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, 'A message needs "jsonrpc": "2.0"', id=id)
    if method is None and ("result" in value or "error" in value):
        return Message(id, None, mapping(value.get("result")), {})
    if not isinstance(method, str):
        raise RpcError(INVALID_REQUEST, "A request needs a method, as a string", id=id)
    params = mapping(value.get("params"))
    return Message(id, method, params, mapping(params.get("_meta")))


def _loads(data: bytes | bytearray) -> Any:
    try:
        try:
            return _decode(data)
        except msgspec.DecodeError:  # JavaScript writes half of a surrogate pair as readily as a whole one
            return _decode(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise RpcError(PARSE_ERROR, "Parse error") from None


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}
