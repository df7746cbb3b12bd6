"""Each signed-in user's own connections to the servers that take an exchanged token (RFC 8693).

Such a server is never started in the shared pool. Every user has a pool of their own, whose only credentials are tokens
that the issuer gave in exchange for theirs. So no call can go out under another user's token, or over their session.
"""

import asyncio
import time
from collections.abc import Iterable

from msgspec.structs import replace

from capgraph.agents.runtime import Runtime
from capgraph.agents.setup import Setup
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Catalogue
from capgraph.gateway.access import Grant
from capgraph.gateway.oauth import Issuer, TokenRefused
from capgraph.mcp.errors import NeedsAuth, ServerError

_RENEW_EARLY_SECONDS = 10


def without_credentials(server: ServerConfig) -> ServerConfig:
    """Hold back a server that takes each user's own token, so that it is never reached with the gateway's."""
    if not server.oauth.exchange or server.held:
        return server
    reason, remedy = "it takes each person's own token", "sign in through the issuer under [gateway.oauth]"
    return replace(server, held="blocked", held_reason=reason, held_remedy=remedy)


class UserServers:
    def __init__(self, runtime: Runtime, issuer: Issuer, grant: Grant, servers: Iterable[ServerConfig]) -> None:
        self.issuer, self.grant, self._runtime = issuer, grant, runtime
        self._tokens: dict[object, _ExchangedToken] = {}
        self._setup: tuple[Setup, Catalogue, Setup] | None = None
        self.pool = runtime.servers.new_pool(())
        self.configure(servers)

    def configure(self, servers: Iterable[ServerConfig]) -> None:
        """The pool also lists the shared servers, as blocked, so that a user's tools cannot take those tools' names."""
        own = [self.with_token(each) if each.oauth.exchange else replace(each, held="blocked") for each in servers]
        self._names = {each.name for each in own if each.oauth.exchange}
        self._runtime.servers.configure(self.pool, own)
        self.pool.start()

    def with_token(self, server: ServerConfig) -> ServerConfig:
        """The server as this user reaches it."""
        return replace(server, auth=self._tokens.setdefault((server.url, server.oauth), _ExchangedToken(self, server)))

    @property
    def setup(self) -> Setup:
        """The session's setup, with this user's connections in place of the blocked shared entries."""
        shared, own = self._runtime.setup, self.pool.catalogue
        if self._setup is None or self._setup[0] is not shared or self._setup[1] is not own:
            served = shared.served
            statuses = {server.name: server for server in own.servers if server.name in self._names}
            servers = tuple(statuses.get(server.name, server) for server in served.catalogue.servers)
            catalogue = Catalogue((*served.catalogue.tools, *own.tools), servers)
            joined = replace(served, catalogue=catalogue, tool=lambda name: served.tool(name) or self.pool.tool(name))
            self._setup = shared, own, replace(shared, served=joined)
        return self._setup[2]

    def update_grant(self, grant: Grant) -> None:
        """When the user presents a newer token, retry the servers that refused the old token."""
        if grant.expires > self.grant.expires:
            self.grant = grant
            self.pool.retry_failed()


class _ExchangedToken:
    """The `auth` of one server for one user."""

    def __init__(self, user: UserServers, server: ServerConfig) -> None:
        self._user, self._server = user, server
        self._token, self._good_until = "", 0.0
        self._lock = asyncio.Lock()

    async def __call__(self, rejected: str | None) -> str:
        async with self._lock:
            if self._token == rejected or time.monotonic() >= self._good_until:
                self._good_until = 0
                try:
                    self._token, seconds = await self._user.issuer.exchange(self._user.grant.jwt or "", self._server)
                except TokenRefused as error:
                    raise NeedsAuth(f"got no token for you from the issuer: {error}", "sign in again") from None
                except CapgraphError as error:
                    raise ServerError(f"was not called. {error}") from None
                self._good_until = time.monotonic() + max(seconds - _RENEW_EARLY_SECONDS, seconds / 2)
            return self._token
