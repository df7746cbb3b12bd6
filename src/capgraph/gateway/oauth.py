"""The company's OAuth issuer: verifying the tokens that it signs, and requesting tokens from it."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from capgraph.core.diagnostics import CapgraphError, Diagnostic, cause_of
from capgraph.core.json_values import as_dict
from capgraph.core.settings import IssuerSettings, ServerConfig
from capgraph.core.tools import Json

if TYPE_CHECKING:
    import httpx2

METADATA_PATH = "/.well-known/oauth-protected-resource"

_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
"""Public-key only. With a shared secret, whoever can check a token can also forge one."""
_CLOCK_SKEW_SECONDS = 30
_KEYS_FRESH_SECONDS = 300
_KEYS_USABLE_SECONDS = 3_600
"""While the issuer cannot be reached, its last keys serve for this long."""
_REFETCH_SECONDS = 2
"""The least time between two fetches, since anyone can send a token with an unknown key."""
_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"


class AuthError(CapgraphError):
    """A request's credentials do not admit it. `code` is the error code of RFC 6750, if one applies."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class InvalidToken(AuthError):
    def __init__(self, why: str) -> None:
        super().__init__(401, why, "invalid_token")


class TokenRefused(CapgraphError):
    """The issuer would not give a token."""


class Issuer:
    """Nothing is fetched before it is needed, so the gateway starts while its issuer is down."""

    def __init__(self, settings: IssuerSettings, report: Callable[[Diagnostic], None]) -> None:
        self.settings, self._report = settings, report
        self.is_down = False
        self._client: httpx2.AsyncClient | None = None
        self._metadata: Json = {}
        self._keys: list[Json] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    @property
    def _http(self) -> "httpx2.AsyncClient":
        """Made by the first request, so that a bad proxy or certificate setting fails only requests to the issuer."""
        import httpx2  # like PyJWT it is slow to import, and most gateways have no issuer

        self._client = self._client or httpx2.AsyncClient(timeout=5)
        return self._client

    async def aclose(self) -> None:
        if self._fetching:
            self._fetching.cancel()
        if self._client:
            await self._client.aclose()

    # Checking tokens

    async def current_keys(self) -> list[Json]:
        """The issuer's keys, as the same list object until they change. Raises `AuthError` if they are too old."""
        if (age := time.monotonic() - self._fetched_at) > _KEYS_USABLE_SECONDS:
            await self._load()
        elif age > _KEYS_FRESH_SECONDS:
            self._begin_fetch()
        return self._keys

    async def verify(self, token: str) -> Json:
        """The claims of a token that this issuer signed for this gateway. Raises `AuthError`."""
        import jwt

        try:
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
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            raise InvalidToken(str(error)) from None
        raise InvalidToken("The token is not signed with a key of the issuer")

    def _keys_for(self, header: Json) -> list[Json]:
        usable = (key for key in self._keys if key.get("use", "sig") == "sig")
        named = (key for key in usable if header.get("kid") in (None, key.get("kid")))
        return [key for key in named if key.get("alg", header["alg"]) == header["alg"]]

    # Getting tokens

    async def exchange(self, token: str, server: ServerConfig) -> tuple[str, float]:
        """A token for the same user at that server (RFC 8693), and the seconds for which it is good."""
        audience, scopes = server.oauth.audience, server.oauth.scopes
        granted = await self.request_token(
            grant_type="urn:ietf:params:oauth:grant-type:token-exchange",
            subject_token=token,
            subject_token_type=_ACCESS_TOKEN,
            requested_token_type=_ACCESS_TOKEN,
            **({"audience": audience} if audience else {"resource": server.url or ""}),
            **({"scope": scopes} if scopes else {}),
        )
        if granted["access_token"] == token:
            raise TokenRefused("it gave the client's own token back, which is never passed on")
        seconds = granted.get("expires_in")
        return granted["access_token"], seconds if isinstance(seconds, int | float) else 60

    async def request_token(self, **form: str) -> Json:
        """The token endpoint's answer to the gateway's own OAuth client."""
        client_id, secret = self.settings.client_id or "", os.environ.get(self.settings.client_secret_env or "")
        url = await self.endpoint("token_endpoint")
        try:
            if secret:
                response = await self._http.post(url, data=form, auth=(quote(client_id, ""), quote(secret, "")))
            else:
                response = await self._http.post(url, data={**form, "client_id": client_id})
            answer = as_dict(response.json())
        except Exception as error:
            raise AuthError(503, f"The issuer's token endpoint does not answer: {cause_of(error)}") from None
        if not response.is_success or not isinstance(answer.get("access_token"), str):
            raise TokenRefused(f"{answer.get('error', f'HTTP {response.status_code}')!s:.100}")
        return answer

    # The issuer's metadata and keys

    async def endpoint(self, name: str) -> str:
        if not self._metadata:
            await self._load()
        if not isinstance(url := self._metadata.get(name), str):
            raise AuthError(503, f"The issuer publishes no {name}.")
        return url

    async def _load(self) -> None:
        if fetching := self._begin_fetch():
            await asyncio.shield(fetching)
        if time.monotonic() - self._fetched_at > _KEYS_USABLE_SECONDS:
            raise AuthError(503, "The gateway cannot get its issuer's keys, so it cannot check tokens.")

    def _begin_fetch(self) -> asyncio.Task[None] | None:
        if not self._fetching and time.monotonic() - self._tried_at >= _REFETCH_SECONDS * 0.9:
            self._tried_at, self._fetching = time.monotonic(), asyncio.create_task(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        try:
            metadata = await self._discover()
            published = (await self._http.get(metadata["jwks_uri"])).raise_for_status().json()["keys"]
            keys = [key for key in map(as_dict, published) if key.get("kty") in ("RSA", "EC", "OKP")]
        except Exception as error:
            if not self.is_down:
                message = f"cannot get the keys of {self.settings.issuer}: {cause_of(error)}"
                self._report(Diagnostic("warning", message, None, "check `gateway.oauth.issuer`"))
            self.is_down = True
        else:
            self._metadata, self._fetched_at, self.is_down = metadata, time.monotonic(), False
            if keys != self._keys:
                self._keys = keys
        finally:
            self._fetching = None

    async def _discover(self) -> Json:
        """OpenID Connect puts its well-known path after the issuer's path, and RFC 8414 puts its own before."""
        issuer = self.settings.issuer or ""
        parts = urlsplit(issuer.rstrip("/"))
        response = await self._http.get(f"{parts.geturl()}/.well-known/openid-configuration")
        if response.is_client_error:
            url = parts._replace(path=f"/.well-known/oauth-authorization-server{parts.path}").geturl()
            response = await self._http.get(url)
        metadata = as_dict(response.raise_for_status().json())
        if metadata.get("issuer") != issuer:
            raise ValueError(f"it calls itself {metadata.get('issuer')!r:.200}")
        return metadata
