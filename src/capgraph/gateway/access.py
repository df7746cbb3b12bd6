"""Who may reach the gateway over HTTP, as which principal, and as which agent."""

import hashlib
import ipaddress
import math
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, Protocol
from urllib.parse import urlsplit

from msgspec import Struct

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.config.load import Config
from capgraph.config.trust import REMEDY
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic
from capgraph.core.facts import Principal
from capgraph.core.settings import IssuerSettings, Token
from capgraph.mcp.protocol import mapping

_SHORTEST_TOKEN = 16
_MOST_CACHED = 10_000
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
    """What a request's credentials entitle it to. Without a principal it is the user who started the gateway."""

    agent: str | None
    principal: Principal | None = None
    identity: str = ""
    """The digest of a configured token, or the issuer and subject of a signed one."""
    jwt: str | None = None
    expires: float = math.inf

    @cached_property
    def owner(self) -> str:
        """The start of its clients' keys. It outlives a refreshed token, and changes with the person or the agent."""
        return hashlib.sha256(ascii((self.identity, self.agent)).encode()).hexdigest()[:24]


class Denied(CapgraphError):
    """`error` is the code of RFC 6750, if there is one for it."""

    def __init__(self, status: int, message: str, error: str | None = None) -> None:
        super().__init__(message)
        self.status, self.error = status, error


class Verifier(Protocol):
    settings: IssuerSettings

    async def verify(self, token: str) -> Mapping[str, Any]:
        """The claims of a valid token. Raises `Denied`."""


class Access:
    """Raises `CapgraphError` when the settings would leave the gateway more open than their author meant."""

    def __init__(self, address: Address, config: Config, agent: str | None, issuer: Verifier | None = None) -> None:
        self._address, self._agent = address, agent
        self._local = _is_loopback(address.host)
        self._local_user: Grant | None = Grant(agent)
        self.issuer = issuer
        self.follow(config)
        if waiting := _untrusted(config):
            raise ConfigError(dict.fromkeys(waiting))  # each entry of a list is a claim of its own
        if not (config.gateway.tokens or self.issuer) and (reason := self._why_credentials_are_needed()):
            raise CapgraphError(
                f"{reason}, so every client needs a bearer token. Name an issuer under [gateway.oauth], or add a token "
                'to capgraph.toml:\n  [gateway.tokens.NAME]\n  agent = "main"\n  env = "VARIABLE_THAT_HOLDS_IT"'
            )

    def _why_credentials_are_needed(self) -> str | None:
        if not self._local:
            return f"{self._address.host} is not loopback"
        if self._settings.allowed_hosts:
            return "`gateway.allowed_hosts` lets others in"
        return None if sys.platform == "linux" else "This system does not say which user is connecting"

    def follow(self, config: Config) -> None:
        """Take edited settings. Once tokens were needed they stay needed, so removing the last one shuts all out."""
        settings, awaited = config.gateway, [claim.what for claim in config.trust.pending]
        if faults := [*_faults(config)]:
            raise ConfigError(faults)
        self._config, self._settings = config, settings
        self._tokens = {
            _digest(token): Grant(_agent(token.agent, config), Principal(name, token.groups), _digest(token))
            for name, token in settings.tokens.items()
        }
        self._signed_in: dict[str, Grant] = {}
        # Without its untrusted `agents` or `scopes`, the issuer would let in more people than its author meant.
        is_whole = not any(what.startswith("gateway.oauth") for what in awaited)
        self._takes_jwts = bool(self.issuer and settings.oauth.issuer == self.issuer.settings.issuer and is_whole)
        guards = settings.tokens, settings.allowed_hosts, settings.oauth.issuer
        if any(guards) or any(what.startswith(_GUARDING) for what in awaited):
            self._local_user = None

    @property
    def is_shut(self) -> bool:
        return not (self._local_user or self._tokens or self._takes_jwts)

    @property
    def local_user(self) -> Grant | None:
        """The grant of the user who started the gateway, for as long as no credentials are needed."""
        return self._local_user

    async def grant(self, authorization: str) -> Grant:
        """Raises `Denied`."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise Denied(401, "A bearer token is needed")
        # The look-up's timing can tell at most something of a hash, which is of no use without its token.
        if grant := self._tokens.get(hashlib.sha256(token.encode("latin-1")).hexdigest()):
            return grant
        if not (self.issuer and self._takes_jwts):
            raise Denied(401, "The token is not valid", "invalid_token")
        claims = await self.issuer.verify(token)
        if token not in self._signed_in:
            if len(self._signed_in) >= _MOST_CACHED:
                del self._signed_in[next(iter(self._signed_in))]
            self._signed_in[token] = self._grant_for(token, claims)
        return self._signed_in[token]

    def honours(self, grant: Grant) -> bool:
        """Whether the settings still give what they gave, after an edit."""
        if grant.jwt is None or grant.principal is None:
            current = self._tokens.get(grant.identity) if grant.principal else self._local_user
            return current is not None and current.owner == grant.owner
        try:
            return self._signed_in.get(grant.jwt) is grant or (
                self._takes_jwts and self._grant_for(grant.jwt, grant.principal.claims).owner == grant.owner
            )
        except Denied:
            return False

    def _grant_for(self, token: str, claims: Mapping[str, Any]) -> Grant:
        settings = self._settings.oauth
        scopes = {word for key in ("scope", "scp") for each in _claim(claims, key) for word in each.split()}
        if missing := [scope for scope in settings.scopes if scope not in scopes]:
            raise Denied(403, f"The token lacks the scope {' '.join(missing)}", "insufficient_scope")
        chosen = (each.agent for each in settings.agents if not each.claim or each.value in _claim(claims, each.claim))
        if (name := next(chosen, None)) is None and settings.agents:
            raise Denied(403, "No entry of gateway.oauth.agents matches this account")
        if claims["sub"] in self._settings.tokens:  # it would get that token's approvals, quotas and rules
            raise Denied(403, "This account's subject is also a name under [gateway.tokens]. Rename that token.")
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

    def admits_host(self, header: str) -> bool:
        """A page in a browser can point a name of its own at us, but not a number."""
        host = _host_of(f"//{header}")
        if _is_loopback(host) or host == self._address.host.lower():
            return True
        if self.issuer and host == urlsplit(self.issuer.settings.resource or "").hostname:
            return True
        if not self._local and (_number(host) or not self._settings.allowed_hosts):
            return bool(host)
        return any(allowed.lower() in (host, header.lower()) for allowed in self._settings.allowed_hosts)

    def admits_origin(self, header: str | None) -> bool:
        if header is None or header in self._settings.allowed_origins:
            return True
        return self._local and _is_loopback(_host_of(header))


def served_agents(config: Config, agent: str | None) -> set[str]:
    tokens, choices = config.gateway.tokens.values(), config.gateway.oauth.agents
    return {agent or MAIN.name, *(token.agent for token in tokens), *(choice.agent for choice in choices)}


def _claim(claims: Mapping[str, Any], name: str) -> tuple[str, ...]:
    """A claim as a list of texts. Its name may be a URL with dots in it, or a path through objects."""
    value: Any = claims.get(name)
    if value is None:
        value = dict(claims)
        for step in name.split("."):
            value = mapping(value).get(step)
    values = value if isinstance(value, list) else [value]
    return tuple(each if isinstance(each, str) else str(each).lower() for each in values if isinstance(each, str | int))


def _agent(name: str, config: Config) -> str | None:
    return None if name == MAIN.name and name not in config.agents else name


def _secret(token: Token) -> str:
    return os.environ.get(token.env or "", "").strip()


def _digest(token: Token) -> str:
    return token.sha256.lower() if token.sha256 else hashlib.sha256(os.fsencode(_secret(token))).hexdigest()


def _untrusted(config: Config) -> list[Diagnostic]:
    claims = [claim for claim in config.trust.pending if claim.what.startswith(("gateway.", "store."))]
    return [Diagnostic("error", f"`{claim.what}` is not trusted yet", claim.source, REMEDY) for claim in claims]


def _faults(config: Config) -> Iterator[Diagnostic]:
    settings, agents = config.gateway, dict.fromkeys([MAIN.name, *config.agents, *BUILTIN_AGENTS])

    def fault(key: str, name: str, problem: str, remedy: str) -> Diagnostic:
        return Diagnostic("error", f"`gateway.{key}{name}` {problem}", config.sources.get(f"gateway.{key}"), remedy)

    choices = [("tokens", f".{name}", token.agent) for name, token in settings.tokens.items()]
    for key, name, agent in (*choices, *(("oauth.agents", "", each.agent) for each in settings.oauth.agents)):
        if agent not in agents:
            yield fault(key, name, f"names agent {agent!r}, and there is none", f"the agents are {', '.join(agents)}")
    digests = set()
    for name, token in settings.tokens.items():
        if token.env and len(secret := _secret(token)) < _SHORTEST_TOKEN:
            state = f"has under {_SHORTEST_TOKEN} characters" if secret else "is not set"
            remedy = f"export {token.env}=$(openssl rand -hex 32)"
            yield fault("tokens", f".{name}", f"is to come from {token.env}, which {state}", remedy)
        elif _digest(token) in digests:
            yield fault("tokens", f".{name}", "is the same token as another", "give each its own")
        digests.add(_digest(token))
    if not any(claim.what.startswith("gateway.oauth") for claim in config.trust.pending):
        for key, problem, remedy in _issuer_faults(settings.oauth):
            yield fault(f"oauth.{key}", "", problem, remedy)


def _issuer_faults(settings: IssuerSettings) -> Iterator[tuple[str, str, str]]:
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


def _number(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@lru_cache(maxsize=64)
def _is_loopback(host: str) -> bool:
    number = _number(host)
    return number.is_loopback if number else host.lower() == "localhost"
