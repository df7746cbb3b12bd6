"""Each signed-in person's own connections to the servers that take an exchanged token.

Such a server is never in the shared pool. Every person has a pool of their own, whose only credentials are tokens that
the issuer gave for theirs. So no call can go out under another's token or over another's session.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable

import httpx2
from msgspec.structs import replace

from capgraph.agents.runtime import Runtime
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Catalogue
from capgraph.gateway.access import Grant
from capgraph.gateway.oauth import GrantRefused, Issuer
from capgraph.mcp.faults import Fault, NeedsAuth

_RENEW_EARLY_SECONDS = 10


class Person:
    def __init__(self, runtime: Runtime, issuer: Issuer, grant: Grant, servers: Iterable[ServerConfig]) -> None:
        self.issuer, self.grant = issuer, grant
        self._runtime = runtime
        self._credentials: dict[object, _ExchangedToken] = {}
        self._catalogue: tuple[Catalogue, Catalogue, Catalogue] | None = None
        self._names: set[str] = set()
        self.pool = runtime.new_pool((), "mcp")
        self.configure(servers)

    def configure(self, servers: Iterable[ServerConfig]) -> None:
        """The shared servers are listed too, and held, so that this pool leaves them their tools' names."""
        own = [self.own(each) if each.oauth.exchange else replace(each, held="blocked") for each in servers]
        self._names = {each.name for each in own if each.oauth.exchange}
        snapshot = self._runtime.snapshot
        self.pool.configure(own, snapshot.of(None), snapshot.items_of(None))
        self.pool.start()

    def own(self, server: ServerConfig) -> ServerConfig:
        """The server as this person reaches it."""
        key = server.url, server.oauth
        return replace(server, auth=self._credentials.setdefault(key, _ExchangedToken(self, server)))

    def has(self, server: str) -> bool:
        return server in self._names

    @property
    def catalogue(self) -> Catalogue:
        """The session's, with this person's servers in place of the held ones."""
        shared, own = self._runtime.catalogue, self.pool.catalogue
        if self._catalogue is None or self._catalogue[0] is not shared or self._catalogue[1] is not own:
            mine = {server.name: server for server in own.servers if self.has(server.name)}
            servers = tuple(mine.get(server.name, server) for server in shared.servers)
            self._catalogue = shared, own, Catalogue((*shared.tools, *own.tools), servers)
        return self._catalogue[2]

    def present(self, grant: Grant) -> None:
        """A newer token is another chance for the servers that refused the last one."""
        if grant.expires > self.grant.expires:
            self.grant = grant
            self.pool.retry_failed()


class _ExchangedToken(httpx2.Auth):
    def __init__(self, person: Person, server: ServerConfig) -> None:
        self._person, self._server = person, server
        self._token, self._good_until = "", 0.0
        self._lock = asyncio.Lock()

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        """A 401 means that the request did not run, so it is sent once more with a new token."""
        for _ in range(2):
            request.headers["authorization"] = f"Bearer {(token := await self._current())}"
            if (yield request).status_code != 401:
                return
            if token == self._token:
                self._good_until = 0
        raise NeedsAuth("does not accept the token that the issuer gave for you", "check its `oauth.audience`")

    async def _current(self) -> str:
        async with self._lock:
            if time.monotonic() >= self._good_until:
                try:
                    self._token, seconds = await self._person.issuer.exchange(
                        self._person.grant.jwt or "", self._server
                    )
                except GrantRefused as error:
                    raise NeedsAuth(f"got no token for you from the issuer: {error}", "sign in again") from None
                except CapgraphError as error:
                    raise Fault(f"was not called. {error}") from None
                self._good_until = time.monotonic() + max(seconds - _RENEW_EARLY_SECONDS, seconds / 2)
            return self._token
