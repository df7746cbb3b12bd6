"""Who may reach the gateway over HTTP, and as which agent."""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from msgspec import Struct

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.config.load import Config
from capgraph.config.trust import REMEDY
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic
from capgraph.core.settings import GatewaySettings, Token

_SHORTEST_TOKEN = 16
_GUARDING = ("gateway.tokens", "gateway.allowed_hosts")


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


class Grant(Struct, frozen=True):
    """What a request's credentials entitle it to."""

    agent: str | None
    digest: bytes = b""
    """Of its token. Empty where none is needed."""

    @property
    def owner(self) -> str:
        """A part of its clients' keys. It changes with the token and with the agent, and gives neither away."""
        return hashlib.sha256(self.digest + repr(self.agent).encode(errors="replace")).hexdigest()[:24]


class Access:
    """Raises `CapgraphError` when the settings would leave the gateway more open than their author meant."""

    def __init__(self, address: Address, config: Config, settings: GatewaySettings, agent: str | None) -> None:
        self._address, self._settings = address, settings
        self._local = _is_loopback(address.host)
        self._anyone = None if settings.tokens else Grant(agent)
        self._grants = _grants(settings, config)
        if waiting := _untrusted(config):
            raise ConfigError(waiting)
        if self._anyone and (not self._local or settings.allowed_hosts):
            reason = "`gateway.allowed_hosts` lets others in" if self._local else f"{address.host} is not loopback"
            raise CapgraphError(
                f"{reason}, so every client needs a bearer token. Add one to capgraph.toml:\n"
                '  [gateway.tokens.NAME]\n  agent = "main"\n  env = "VARIABLE_THAT_HOLDS_IT"'
            )

    def follow(self, config: Config, settings: GatewaySettings) -> None:
        """Take edited settings. Once tokens were needed they stay needed, so removing the last one shuts all out."""
        self._grants, self._settings = _grants(settings, config), settings
        awaited = any(claim.what.startswith(_GUARDING) for claim in config.trust.pending)
        if settings.tokens or settings.allowed_hosts or awaited:
            self._anyone = None

    @property
    def is_shut(self) -> bool:
        return not (self._anyone or self._grants)

    def honours(self, grant: Grant) -> bool:
        return grant == self._anyone or grant in self._grants

    def grant(self, authorization: str) -> Grant | None:
        if self._anyone:
            return self._anyone
        scheme, _, token = authorization.partition(" ")
        digest = hashlib.sha256(token.strip().encode("latin-1")).digest()
        matches = [grant for grant in self._grants if hmac.compare_digest(grant.digest, digest)]
        return matches[0] if matches and token and scheme.lower() == "bearer" else None

    def admits_host(self, header: str) -> bool:
        """A page in a browser can point a name of its own at us, but not a number."""
        host = _host_of(f"//{header}")
        if _is_loopback(host) or host == self._address.host.lower():
            return True
        if not self._local and (_number(host) or not self._settings.allowed_hosts):
            return bool(host)
        return any(allowed.lower() in (host, header.lower()) for allowed in self._settings.allowed_hosts)

    def admits_origin(self, header: str | None) -> bool:
        if header is None or header in self._settings.allowed_origins:
            return True
        return self._local and _is_loopback(_host_of(header))


def _untrusted(config: Config) -> list[Diagnostic]:
    claims = [claim for claim in config.trust.pending if claim.what.startswith(("gateway.", "store."))]
    return [Diagnostic("error", f"`{claim.what}` is not trusted yet", claim.source, REMEDY) for claim in claims]


def _grants(settings: GatewaySettings, config: Config) -> Sequence[Grant]:
    grants: dict[bytes, Grant] = {}
    faults = []
    for name, token in settings.tokens.items():
        secret = os.environ.get(token.env, "").strip() if token.env else ""
        digest = bytes.fromhex(token.sha256) if token.sha256 else hashlib.sha256(os.fsencode(secret)).digest()
        for problem, remedy in _token_faults(token, secret, config, repeated=digest in grants):
            source = config.sources.get("gateway.tokens")
            faults.append(Diagnostic("error", f"`gateway.tokens.{name}` {problem}", source, remedy))
        plain = token.agent == MAIN.name and token.agent not in config.agents
        grants[digest] = Grant(None if plain else token.agent, digest)
    if faults:
        raise ConfigError(faults)
    return list(grants.values())


def _token_faults(token: Token, secret: str, config: Config, *, repeated: bool) -> Iterator[tuple[str, str]]:
    agents = dict.fromkeys([MAIN.name, *config.agents, *BUILTIN_AGENTS])
    if token.agent not in agents:
        yield f"names agent {token.agent!r}, and there is none", f"the agents are {', '.join(agents)}"
    if not token.sha256 and len(secret) < _SHORTEST_TOKEN:
        state = f"has under {_SHORTEST_TOKEN} characters" if secret else "is not set"
        yield f"is to come from {token.env}, which {state}", f"export {token.env}=$(openssl rand -hex 32)"
    elif repeated:
        yield "is the same token as another", "give each its own"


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


def _is_loopback(host: str) -> bool:
    number = _number(host)
    return number.is_loopback if number else host.lower() == "localhost"
