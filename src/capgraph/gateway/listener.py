"""Listening on a socket, and draining when told to stop."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from capgraph.core.diagnostics import CapgraphError
from capgraph.gateway.access import Address
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.http import PATH, Application


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the command's to handle."""
        yield


async def serve_http(gateway: Gateway, address: Address) -> None:
    """Until it is cancelled. Then calls under way get `drain_seconds` to finish, unless it is cancelled again."""
    assert gateway.access
    settings = gateway.settings
    config = uvicorn.Config(
        Application(gateway, gateway.access),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than a load balancer's, so that it never reuses a connection as we close it
        limit_concurrency=4 * (settings.max_requests + settings.max_sessions) + 64,
    )
    with _bound(address) as listener:
        async with gateway.running():
            server = _Server(config)
            serving = asyncio.create_task(server.serve([listener]))
            gateway.tell(f"listening on http://{Address(address.host, listener.getsockname()[1])}{PATH}")
            try:
                await asyncio.shield(serving)
            except asyncio.CancelledError:
                gateway.closing.set()
                server.should_exit = True
                with suppress(TimeoutError):
                    async with asyncio.timeout(gateway.settings.drain_seconds):
                        await serving
                        await gateway.finish_parked()
            finally:
                serving.cancel()


def _bound(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family, backlog=2_048)
    except OSError as error:
        raise CapgraphError(f"Cannot listen on {address}: {error.strerror}. Choose another, or port 0.") from None
    # Connections inherit this. Without it a reply's body waits for the acknowledgement of its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
