"""Which MCP servers the allow and deny lists of the settings admit."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from capgraph.config import kinds
from capgraph.config.files import ConfigFile
from capgraph.config.schema import Setting
from capgraph.config.spelling import fold
from capgraph.config.syntax.nodes import Node
from capgraph.core.settings import ServerConfig

Kind = Literal["name", "command", "url"]
_KINDS: dict[str, Kind] = {"name": "name", "command": "command", "url": "url"}


class ServerPattern(Struct, frozen=True):
    kind: Kind
    words: tuple[str, ...]

    def matches(self, server: ServerConfig) -> bool:
        if self.kind == "url":
            return server.url is not None and _url_matches(self.words[0], server.url)
        return self.words == ((server.name,) if self.kind == "name" else server.command)


def server_patterns(node: Node, file: ConfigFile) -> frozenset[ServerPattern]:
    return frozenset(server_pattern(item, file) for item in node.items)


def server_pattern(node: Node, file: ConfigFile) -> ServerPattern:
    entries = node.entries if node.is_table else (("name", node),)
    kind = _KINDS.get(fold(entries[0][0]).removeprefix("server")) if len(entries) == 1 else None
    if kind is None:
        raise kinds.mismatch(node, "exactly one of serverName, serverCommand and serverUrl")
    value = entries[0][1]
    return ServerPattern(kind, kinds.texts(value, file) if kind == "command" else (kinds.text(value, file),))


def refusal(server: ServerConfig, allowed: Sequence[Setting], denied: Sequence[Setting]) -> str | None:
    """Why the lists do not admit the server. With no allow list, all that is not denied is admitted."""
    for setting in denied:
        if setting.value.matches(server):
            return f"deniedMcpServers names it ({setting.source})"
    patterns: list[ServerPattern] = [pattern for setting in allowed for pattern in setting.value]
    # A name is whatever the server's author likes, so it counts only where no entry goes by what really runs.
    by_target = [pattern for pattern in patterns if pattern.kind == ("command" if server.command else "url")]
    if allowed and not any(pattern.matches(server) for pattern in by_target or patterns):
        return f"it is not in allowedMcpServers ({allowed[-1].source})"
    return None


def _url_matches(pattern: str, url: str) -> bool:
    """Part by part, so that a `*` in the host cannot reach into the path. A pattern with no path takes any."""
    wanted, actual = _parts(pattern, default_path="*"), _parts(url, default_path="/")
    globs = (part.replace("[", "[[]").replace("?", "[?]") for part in wanted)  # only `*` is special
    return all(map(fnmatchcase, actual, globs))


def _parts(url: str, default_path: str) -> tuple[str, str, str, str]:
    """The scheme, the host, the port unless it is the usual one, and the rest."""
    scheme, _, rest = url.partition("://") if "://" in url else ("*", "", url)
    end = min((rest.index(mark) for mark in "/?#\\" if mark in rest), default=len(rest))
    authority = rest[:end].rpartition("@")[2].lower()
    host, colon, port = authority.rpartition(":")
    if not colon or "]" in port:
        host, port = authority, "*" if authority == "*" else ""
    usual = {"http": "80", "https": "443"}.get(scheme.lower())
    return scheme.lower(), host.rstrip("."), "" if port == usual else port, rest[end:] or default_path
