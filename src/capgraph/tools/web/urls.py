"""A URL read once, so that the host that is authorised is the host that is reached."""

import re

from msgspec import Struct

from capgraph.core.actions import Connects
from capgraph.core.ports import ToolError
from capgraph.policy.rules.domains import canonical_host

_PORTS = {"http": 80, "https": 443}
_PATH_CHARACTERS = "%/?:@!$&'()*+,;=[]"


class Url(Struct, frozen=True):
    scheme: str
    host: str
    port: int
    target: str
    """The path and the query."""

    @classmethod
    def parse(cls, text: str) -> "Url":
        from urllib.parse import quote, urlsplit

        try:
            parts = urlsplit(text.strip())
            host, port = _plain_host(parts.hostname or ""), parts.port
            query = f"?{parts.query}" if parts.query else ""
            target = quote((parts.path or "/") + query, _PATH_CHARACTERS)
        except ValueError as error:
            raise ToolError(f"{text!r} is not a valid URL: {error}.") from None
        if parts.scheme not in _PORTS or not host:
            raise ToolError(f"{text!r} is not an http or https URL.")
        if "@" in parts.netloc:
            raise ToolError("A URL with a user name or a password is not fetched.")
        return cls(parts.scheme, host, _PORTS[parts.scheme] if port is None else port, target)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def connects(self) -> Connects:
        """The action, as far as it can be known without a look-up."""
        from capgraph.system.addresses import is_private  # it imports socket, which most checks never need

        return Connects(self.host, self.port, private=is_private(self.host))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.target}"


def _plain_host(host: str) -> str:
    """One spelling. Resolvers read `0x7f.1` and `2130706433` as addresses, so rules must see them as such."""
    from capgraph.system.addresses import literal

    host = canonical_host(host)
    if address := literal(host):
        return str(getattr(address, "ipv4_mapped", None) or address)
    if host and not re.fullmatch(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*", host):
        raise ValueError("its host is not a host name")
    return host
