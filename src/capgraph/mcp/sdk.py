"""The transports that the official SDK provides: streamable HTTP, SSE and in-process.

Importing this module imports the SDK.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp.client._memory import InMemoryTransport
from mcp.shared.exceptions import SessionNotFoundError
from mcp.shared.inbound import encode_header_value, mcp_param_headers, x_mcp_header_map
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp_types import JSONRPCError, JSONRPCResponse, jsonrpc_message_adapter

from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json
from capgraph.mcp.faults import Fault, Unanswered
from capgraph.mcp.http import SESSION_LOST, explain, is_fatal, open_http, reword
from capgraph.mcp.peer import Headers, RpcPeer

_FAREWELL_SECONDS = 2.5

# The SDK logs tracebacks for faults that we report ourselves. With no handler at all, Python would print them.
logging.getLogger("mcp").addHandler(logging.NullHandler())


def routing_headers(params: Json, schema: Json) -> Headers:
    """What a request over HTTP repeats in its headers, from 2026-07-28. `schema` is the tool's, if it calls one."""
    if (name := params.get("name", params.get("uri"))) is None:
        return {}
    mirrored = mcp_param_headers(x_mcp_header_map(schema), params.get("arguments") or {})
    return {"mcp-name": encode_header_value(name), **mirrored}


@asynccontextmanager
async def open_through_sdk(config: ServerConfig, peer: RpcPeer) -> AsyncIterator[None]:
    bridge = _SdkBridge(config, peer)
    # A task of its own keeps the SDK's cancel scopes from cancelling ours.
    task = asyncio.create_task(bridge.run())
    try:
        yield
    finally:
        bridge.outbox.put_nowait(None)
        try:
            await asyncio.wait([task], timeout=_FAREWELL_SECONDS if peer.has_received else 0)
        finally:
            while task.cancel():
                await asyncio.wait([task], timeout=0.5)


class _SdkBridge:
    """Carries messages between a peer and the SDK's pair of streams."""

    def __init__(self, config: ServerConfig, peer: RpcPeer) -> None:
        self._config, self._peer = config, peer
        self.outbox: asyncio.Queue[SessionMessage | None] = asyncio.Queue()
        peer.send = self._send

    async def run(self) -> None:
        config = self._config
        try:
            in_process = config.transport == "in-process"
            transport = InMemoryTransport(config.instance) if in_process else open_http(config, self._peer)
            async with transport as (incoming, outgoing), anyio.create_task_group() as group:
                group.start_soon(self._read, incoming)
                while message := await self.outbox.get():
                    await outgoing.send(message)
                group.cancel_scope.cancel()
        except Exception as error:
            self._peer.close(explain(error, config))

    def _send(self, message: Json, headers: Headers) -> None:
        typed = jsonrpc_message_adapter.validate_python(message)
        self.outbox.put_nowait(SessionMessage(typed, ClientMessageMetadata(headers=dict(headers))))

    async def _read(self, incoming: Any) -> None:
        with suppress(anyio.ClosedResourceError):
            async for item in incoming:
                if isinstance(item, SessionMessage):  # and not something that it could not parse
                    self._receive(item)
        self._peer.close(Fault("closed the connection"))

    def _receive(self, item: SessionMessage) -> None:
        message = item.message
        if isinstance(message, JSONRPCResponse):
            self._peer.receive({"id": message.id, "result": message.result})
        elif isinstance(message, JSONRPCError):
            self._receive_error(message, item.metadata)
        else:
            self._peer.receive(dict(message))

    def _receive_error(self, message: JSONRPCError, metadata: object) -> None:
        """The SDK reports a fault of the transport as an error of its own making, and mostly attaches the cause."""
        cause = getattr(metadata, "cause", None)
        if getattr(metadata, "error_type", None) is SessionNotFoundError:
            self._peer.settle(message.id, Unanswered(SESSION_LOST))
            self._peer.expire(Fault(SESSION_LOST))
        elif cause and is_fatal(cause):
            self._peer.close(explain(cause, self._config))
        elif cause:
            self._peer.settle(message.id, explain(cause, self._config))
        elif fault := reword(message.error.message):
            self._peer.settle(message.id, fault)
        else:
            self._peer.receive({"id": message.id, "error": dict(message.error)})
