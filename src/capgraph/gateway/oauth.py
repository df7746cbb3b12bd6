"""The company's OAuth issuer: checking the tokens that it signs, and asking it for others."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from functools import cached_property
from urllib.parse import quote, urlsplit

import httpx2
import jwt

from capgraph.core.diagnostics import CapgraphError, Diagnostic, cause_of
from capgraph.core.settings import IssuerSettings, ServerConfig
from capgraph.core.tools import Json
from capgraph.gateway.access import Denied
from capgraph.mcp.protocol import mapping

_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
"""Public-key only. With a shared secret, whoever can check a token can also forge one."""
_CLOCK_SKEW_SECONDS = 30
_KEYS_FRESH_SECONDS = 300
_KEYS_USABLE_SECONDS = 3_600
"""While the issuer cannot be reached, its last keys serve for this long."""
_REFETCH_SECONDS = 2
"""The least time between two fetches, since anyone can send a token with an unknown key."""
_MOST_CACHED = 10_000
_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"


class InvalidToken(Denied):
    def __init__(self, why: str) -> None:
        super().__init__(401, why, "invalid_token")


class IssuerDown(Denied):
    def __init__(self, why: str) -> None:
        super().__init__(503, why)


class GrantRefused(CapgraphError):
    """The issuer would not give a token."""


class Issuer:
    """Nothing is fetched before it is needed, so the gateway starts while its issuer is down."""

    def __init__(self, settings: IssuerSettings, tell: Callable[[Diagnostic], None]) -> None:
        self.settings, self._tell = settings, tell
        self.is_down = False
        self._metadata: Json = {}
        self._keys: list[Json] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[None] | None = None
        self._verified: dict[str, Json] = {}

    @cached_property
    def _http(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(timeout=5)

    async def aclose(self) -> None:
        if self._fetching:
            self._fetching.cancel()
        await self._http.aclose()

    async def verify(self, token: str) -> Json:
        """The claims of a token that this issuer signed for this gateway. Raises `InvalidToken` or `IssuerDown`."""
        if (age := time.monotonic() - self._fetched_at) > _KEYS_USABLE_SECONDS:
            await self._load()
        elif age > _KEYS_FRESH_SECONDS:
            self._refresh()
        if (claims := self._verified.get(token)) is None:
            try:
                claims = await self._decode(token)
            except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
                raise InvalidToken(str(error)) from None
            if len(self._verified) >= _MOST_CACHED:
                del self._verified[next(iter(self._verified))]
            self._verified[token] = claims
        if float(claims["exp"]) <= time.time():
            raise InvalidToken("The token has expired")
        return claims

    async def _decode(self, token: str) -> Json:
        header = jwt.get_unverified_header(token)
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            raise InvalidToken("The token is not signed with a public-key algorithm")
        if not self._keys_for(header):  # the issuer may have rotated its keys
            await asyncio.sleep(self._tried_at + _REFETCH_SECONDS - time.monotonic())
            await self._load()
        for key in self._keys_for(header):
            try:
                claims = jwt.decode(
                    token,
                    jwt.PyJWK(key, algorithm),
                    algorithms=[algorithm],
                    issuer=self.settings.issuer,
                    audience=self.settings.audience or self.settings.resource,
                    leeway=_CLOCK_SKEW_SECONDS,
                    options={"require": ["exp", "iss", "aud", "sub"]},
                )
            except jwt.InvalidSignatureError:
                continue
            if not claims["sub"]:
                raise InvalidToken("The token has no subject")
            return claims
        raise InvalidToken("The token is not signed with a key of the issuer")

    def _keys_for(self, header: Json) -> list[Json]:
        usable = (key for key in self._keys if key.get("use", "sig") == "sig")
        named = (key for key in usable if header.get("kid") in (None, key.get("kid")))
        return [key for key in named if key.get("alg", header["alg"]) == header["alg"]]

    async def endpoint(self, name: str) -> str:
        if not self._metadata:
            await self._load()
        if not isinstance(url := self._metadata.get(name), str):
            raise IssuerDown(f"The issuer publishes no {name}.")
        return url

    async def exchange(self, token: str, server: ServerConfig) -> tuple[str, float]:
        """A token for the same person at that server (RFC 8693), and the seconds for which it is good."""
        audience, scopes = server.oauth.audience, server.oauth.scopes
        granted = await self.grant(
            grant_type="urn:ietf:params:oauth:grant-type:token-exchange",
            subject_token=token,
            subject_token_type=_ACCESS_TOKEN,
            requested_token_type=_ACCESS_TOKEN,
            **({"audience": audience} if audience else {"resource": server.url or ""}),
            **({"scope": scopes} if scopes else {}),
        )
        if granted["access_token"] == token:
            raise GrantRefused("it gave the client's own token back, which is never passed on")
        life = granted.get("expires_in")
        return granted["access_token"], life if isinstance(life, int | float) else 60

    async def grant(self, **form: str) -> Json:
        """The token endpoint's answer to the gateway's own client."""
        client_id, secret = self.settings.client_id or "", os.environ.get(self.settings.client_secret_env or "")
        url = await self.endpoint("token_endpoint")
        try:
            if secret:
                response = await self._http.post(url, data=form, auth=(quote(client_id, ""), quote(secret, "")))
            else:
                response = await self._http.post(url, data={**form, "client_id": client_id})
            answer = mapping(response.json())
        except (httpx2.HTTPError, ValueError) as error:
            raise IssuerDown(f"The issuer's token endpoint does not answer: {cause_of(error)}") from None
        if not response.is_success or not isinstance(answer.get("access_token"), str):
            raise GrantRefused(f"{answer.get('error', f'HTTP {response.status_code}')!s:.100}")
        return answer

    async def _load(self) -> None:
        if fetching := self._refresh():
            await asyncio.shield(fetching)
        if time.monotonic() - self._fetched_at > _KEYS_USABLE_SECONDS:
            raise IssuerDown("The gateway cannot get its issuer's keys, so it cannot check tokens.")

    def _refresh(self) -> asyncio.Task[None] | None:
        if not self._fetching and time.monotonic() - self._tried_at >= _REFETCH_SECONDS * 0.9:
            self._tried_at, self._fetching = time.monotonic(), asyncio.create_task(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        try:
            metadata = await self._discover()
            published = (await self._http.get(metadata["jwks_uri"])).raise_for_status().json()["keys"]
            keys = [key for key in map(mapping, published) if key.get("kty") in ("RSA", "EC", "OKP")]
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            if not self.is_down:
                message = f"cannot get the keys of {self.settings.issuer}: {cause_of(error)}"
                self._tell(Diagnostic("warning", message, None, "check `gateway.oauth.issuer`"))
            self.is_down = True
        else:
            if keys != self._keys:
                self._verified.clear()  # a key that was withdrawn takes its tokens with it
            self._metadata, self._keys, self._fetched_at, self.is_down = metadata, keys, time.monotonic(), False
        finally:
            self._fetching = None

    async def _discover(self) -> Json:
        """OpenID Connect appends its well-known path, and RFC 8414 puts its own before the issuer's."""
        issuer = self.settings.issuer or ""
        parts = urlsplit(issuer.rstrip("/"))
        response = await self._http.get(f"{parts.geturl()}/.well-known/openid-configuration")
        if response.is_client_error:
            url = parts._replace(path=f"/.well-known/oauth-authorization-server{parts.path}").geturl()
            response = await self._http.get(url)
        metadata = mapping(response.raise_for_status().json())
        if metadata.get("issuer") != issuer:
            raise ValueError(f"it calls itself {metadata.get('issuer')!r:.200}")
        return metadata
