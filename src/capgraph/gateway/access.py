"""Who may reach the gateway over HTTP, as which principal, and as which agent."""

import hashlib
import ipaddress
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.config.load import Config
from capgraph.config.trust import REMEDY
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic
from capgraph.core.facts import Principal
from capgraph.core.json_values import as_dict
from capgraph.core.settings import IssuerSettings, Token
from capgraph.core.tools import Json
from capgraph.gateway.oauth import METADATA_PATH, AuthError, InvalidToken, Issuer

_SHORTEST_TOKEN = 16
_MAX_VERIFIED = 10_000
_GUARDING = ("gateway.tokens", "gateway.allowed_hosts", "gateway.oauth")


class Address(Struct, frozen=True):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        is_port = port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) <= 65_535
        if not is_port or "/" in host:
            raise CapgraphError(f"--http takes HOST:PORT, such as 127.0.0.1:8700, and not {text!r}.")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Grant(Struct, frozen=True, dict=True):
    """The agent and principal that a request's credentials give. No principal means the gateway's own user."""

    agent: str | None
    principal: Principal | None = None
    identity: str = ""
    """The digest of a configured token, or the issuer and subject of a JWT."""
    jwt: str | None = None
    expires: float = math.inf

    @cached_property
    def owner(self) -> str:
        """The prefix of its clients' keys. The prefix survives a token refresh, and differs by user and agent."""
        return hashlib.sha256(ascii((self.identity, self.agent)).encode()).hexdigest()[:24]


class Access:
    """Raises `CapgraphError` when the settings would leave the gateway more open than their author meant."""

    def __init__(
        self, address: Address, config: Config, agent: str | None, report: Callable[[Diagnostic], None]
    ) -> None:
        self._address, self._agent = address, agent
        self._is_local = _is_loopback(address.host)
        self.local_user: Grant | None = Grant(agent)
        """The grant of the user who started the gateway, for as long as no credentials are needed."""
        self.issuer = Issuer(config.gateway.oauth, report) if config.gateway.oauth.issuer is not None else None
        self._keys: list[Json] = []
        self.reconfigure(config)
        if waiting := _untrusted_keys(config):
            raise ConfigError(dict.fromkeys(waiting))  # the entries of a list setting all give the same message
        if not (config.gateway.tokens or self.issuer) and (reason := self._why_credentials_are_needed()):
            raise CapgraphError(
                f"{reason}, so every client needs a bearer token. Name an issuer under [gateway.oauth], or add a token "
                'to capgraph.toml:\n  [gateway.tokens.NAME]\n  agent = "main"\n  env = "VARIABLE_THAT_HOLDS_IT"'
            )

    def _why_credentials_are_needed(self) -> str | None:
        if not self._is_local:
            return f"{self._address.host} is not loopback"
        if self._settings.allowed_hosts:
            return "`gateway.allowed_hosts` lets others in"
        return None if sys.platform == "linux" else "This system does not say which user is connecting"

    def reconfigure(self, config: Config) -> None:
        """Apply edited settings. Once required, tokens stay required: removing the last token shuts everyone out."""
        settings, untrusted = config.gateway, [claim.what for claim in config.trust.pending]
        if errors := [*_errors(config)]:
            raise ConfigError(errors)
        self._config, self._settings = config, settings
        self._tokens = {
            _digest(token): Grant(_agent(token.agent, config), Principal(name, token.groups), _digest(token))
            for name, token in settings.tokens.items()
        }
        self._verified: dict[str, Grant] = {}
        """The grants of the JWTs that have been verified against `_keys`."""
        # Without its untrusted `agents` or `scopes`, the issuer would let in more people than its author meant.
        is_trusted = not any(what.startswith("gateway.oauth") for what in untrusted)
        self._takes_jwts = bool(self.issuer and settings.oauth.issuer == self.issuer.settings.issuer and is_trusted)
        guards = settings.tokens, settings.allowed_hosts, settings.oauth.issuer
        if any(guards) or any(what.startswith(_GUARDING) for what in untrusted):
            self.local_user = None

    @property
    def admits_nobody(self) -> bool:
        return not (self.local_user or self._tokens or self._takes_jwts)

    async def grant(self, authorization: str) -> Grant:
        """Raises `AuthError`."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise AuthError(401, "A bearer token is needed")
        # Only the token's hash is looked up, so timing reveals nothing of the token.
        if grant := self._tokens.get(hashlib.sha256(token.encode("latin-1")).hexdigest()):
            return grant
        if not (self.issuer and self._takes_jwts):
            raise InvalidToken("The token is not valid")
        if (keys := await self.issuer.current_keys()) is not self._keys:  # a withdrawn key takes its tokens with it
            self._keys, self._verified = keys, {}
        if (grant := self._verified.get(token)) is None:
            grant = self._grant_for(token, await self.issuer.verify(token))
            if len(self._verified) >= _MAX_VERIFIED:
                del self._verified[next(iter(self._verified))]
            self._verified[token] = grant
        if grant.expires <= time.time():
            raise InvalidToken("The token has expired")
        return grant

    def honours(self, grant: Grant) -> bool:
        """Whether the settings would still give this grant, after an edit."""
        if grant.jwt is None or grant.principal is None:
            current = self._tokens.get(grant.identity) if grant.principal else self.local_user
            return current is not None and current.owner == grant.owner
        try:
            return self._verified.get(grant.jwt) is grant or (
                self._takes_jwts and self._grant_for(grant.jwt, grant.principal.claims).owner == grant.owner
            )
        except AuthError:
            return False

    def _grant_for(self, token: str, claims: Mapping[str, Any]) -> Grant:
        settings = self._settings.oauth
        scopes = {word for key in ("scope", "scp") for each in _claim(claims, key) for word in each.split()}
        if missing := [scope for scope in settings.scopes if scope not in scopes]:
            raise AuthError(403, f"The token lacks the scope {' '.join(missing)}", "insufficient_scope")
        chosen = (each.agent for each in settings.agents if not each.claim or each.value in _claim(claims, each.claim))
        if (name := next(chosen, None)) is None and settings.agents:
            raise AuthError(403, "No entry of gateway.oauth.agents matches this account")
        if claims["sub"] in self._settings.tokens:  # the account would get that token's approvals, quotas and rules
            raise AuthError(403, "This account's subject is also a name under [gateway.tokens]. Rename that token.")
        principal = Principal(claims["sub"], _claim(claims, settings.groups_claim), claims)
        agent = self._agent if name is None else _agent(name, self._config)
        return Grant(agent, principal, f"{claims['iss']} {claims['sub']}", token, float(claims["exp"]))

    def may_approve(self, grant: Grant) -> bool:
        if (principal := grant.principal) is None:
            return False
        return any(
            entry.removeprefix("group:") in principal.groups if entry.startswith("group:") else entry == principal.name
            for entry in self._settings.approvers
        )

    def resource_metadata(self) -> Json:
        """RFC 9728, which tells a host where to sign in."""
        assert self.issuer
        settings, scopes = self.issuer.settings, self._settings.oauth.scopes
        metadata = {"resource": settings.resource, "authorization_servers": [settings.issuer]}
        return {**metadata, "bearer_methods_supported": ["header"], **({"scopes_supported": scopes} if scopes else {})}

    def challenge(self, error: AuthError) -> dict[str, str]:
        """The headers of the response to an error that other credentials could mend."""
        if error.status != 401 and not error.code:
            return {}
        fields = {"realm": "capgraph", "error": error.code}
        if self.issuer:
            url = urlsplit(self.issuer.settings.resource or "")
            fields["resource_metadata"] = url._replace(path=METADATA_PATH + url.path.rstrip("/")).geturl()
            fields["scope"] = " ".join(self._settings.oauth.scopes)
        return {"www-authenticate": "Bearer " + ", ".join(f'{key}="{value}"' for key, value in fields.items() if value)}

    def admits_host(self, header: str) -> bool:
        """Guard against DNS rebinding: a web page can point a name of its own at us, but not an IP address."""
        host = _host_of(f"//{header}")
        if _is_loopback(host) or host == self._address.host.lower():
            return True
        if self.issuer and host == urlsplit(self.issuer.settings.resource or "").hostname:
            return True
        if not self._is_local and (_ip_address(host) or not self._settings.allowed_hosts):
            return bool(host)
        return any(allowed.lower() in (host, header.lower()) for allowed in self._settings.allowed_hosts)

    def admits_origin(self, header: str | None) -> bool:
        if header is None or header in self._settings.allowed_origins:
            return True
        return self._is_local and _is_loopback(_host_of(header))


def _claim(claims: Mapping[str, Any], name: str) -> tuple[str, ...]:
    """A claim as a list of texts. Its name may be a URL with dots in it, or a path through objects."""
    value: Any = claims.get(name)
    if value is None:
        value = dict(claims)
        for step in name.split("."):
            value = as_dict(value).get(step)
    values = value if isinstance(value, list) else [value]
    return tuple(each if isinstance(each, str) else str(each).lower() for each in values if isinstance(each, str | int))


def _agent(name: str, config: Config) -> str | None:
    return None if name == MAIN.name and name not in config.agents else name


def _secret(token: Token) -> str:
    return os.environ.get(token.env or "", "").strip()


def _digest(token: Token) -> str:
    return token.sha256.lower() if token.sha256 else hashlib.sha256(os.fsencode(_secret(token))).hexdigest()


def _untrusted_keys(config: Config) -> list[Diagnostic]:
    claims = [claim for claim in config.trust.pending if claim.what.startswith(("gateway.", "store."))]
    return [Diagnostic("error", f"`{claim.what}` is not trusted yet", claim.source, REMEDY) for claim in claims]


def _errors(config: Config) -> Iterator[Diagnostic]:
    settings, agents = config.gateway, dict.fromkeys([MAIN.name, *config.agents, *BUILTIN_AGENTS])

    def error(key: str, name: str, problem: str, remedy: str) -> Diagnostic:
        return Diagnostic("error", f"`gateway.{key}{name}` {problem}", config.sources.get(f"gateway.{key}"), remedy)

    choices = [("tokens", f".{name}", token.agent) for name, token in settings.tokens.items()]
    for key, name, agent in (*choices, *(("oauth.agents", "", each.agent) for each in settings.oauth.agents)):
        if agent not in agents:
            yield error(key, name, f"names agent {agent!r}, and there is none", f"the agents are {', '.join(agents)}")
    digests = set()
    for name, token in settings.tokens.items():
        if token.env and len(secret := _secret(token)) < _SHORTEST_TOKEN:
            state = f"has under {_SHORTEST_TOKEN} characters" if secret else "is not set"
            remedy = f"export {token.env}=$(openssl rand -hex 32)"
            yield error("tokens", f".{name}", f"is to come from {token.env}, which {state}", remedy)
        elif _digest(token) in digests:
            yield error("tokens", f".{name}", "is the same token as another", "give each its own")
        digests.add(_digest(token))
    if not any(claim.what.startswith("gateway.oauth") for claim in config.trust.pending):
        for key, problem, remedy in _issuer_errors(settings.oauth):
            yield error(f"oauth.{key}", "", problem, remedy)


def _issuer_errors(settings: IssuerSettings) -> Iterator[tuple[str, str, str]]:
    if settings == IssuerSettings():
        return
    urls = ("issuer", settings.issuer, "login.example.com"), ("resource", settings.resource, "tools.example.com/mcp")
    for key, url, example in urls:
        scheme, _, rest = (url or "").partition("://")
        host = _host_of(f"//{rest.partition('/')[0]}")
        if not (host and (scheme == "https" or (scheme == "http" and _is_loopback(host)))) or {*rest} & {*'"#? '}:
            yield key, "must be an https URL, or an http one on loopback", f'such as {key} = "https://{example}"'
    if (variable := settings.client_secret_env) and not os.environ.get(variable):
        yield "client_secret_env", f"names {variable}, which is not set", "export the client's secret in it"


@lru_cache(maxsize=64)
def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return "" if "@" in parts.netloc or parts.path else parts.hostname or ""


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@lru_cache(maxsize=64)
def _is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"
