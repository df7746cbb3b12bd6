"""Wire names: legal at every provider, unique, and fixed once given.

A tool gets `mcp__server__tool` when that is legal and rightly its own, and otherwise a shortened form that ends in
a digest of its identity. Whose a name is depends on which servers are configured, not on which connected first.
"""

import zlib
from collections.abc import Collection, Iterable, Sequence
from itertools import count

from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import BUILTIN_NAMES

MAX_LENGTH = 64
_DIGEST_LENGTH = 6
_SHORTEST_SERVER = 16


class WireNames:
    def __init__(self, configs: Sequence[ServerConfig], taken: Collection[str]) -> None:
        self._taken = taken
        self._used = set(BUILTIN_NAMES)
        self._given: dict[str, dict[str, str]] = {}
        self.configure(configs)

    def configure(self, configs: Sequence[ServerConfig]) -> None:
        # The longest prefix owns a name. Of equal ones, that of a server whose name needed no change.
        claims = [(prefix_of(config.name), config.name) for config in configs if config.prefix]
        self._claims = sorted(claims, key=lambda claim: (-len(claim[0]), plain_name(claim[1]) != claim[1], claim[1]))

    def assign(self, config: ServerConfig, raw_names: Iterable[str]) -> dict[str, str]:
        """The wire name of each tool that this server has ever listed. A name is never passed on to another tool."""
        given = self._given.setdefault(config.name, {})
        server = plain_name(config.name) if config.prefix else None
        prefix = f"mcp__{server}__" if config.prefix else ""
        claims = [claim for claim in self._claims if claim[0].startswith(prefix)]
        fresh = {raw: plain_name(raw) for raw in raw_names if raw not in given}
        for raw, tool in sorted(fresh.items(), key=lambda names: (names[0] != names[1], names[0])):
            name = prefix + tool
            owner = next((claimant for claimed, claimant in claims if name.startswith(claimed)), config.name)
            if owner != config.name or not self._is_free(name):
                variants = (digested(server, tool, f"{config.name}\0{raw}\0{salt}") for salt in count())
                name = next(filter(self._is_free, variants))
            given[raw] = name
            self._used.add(name)
        return given

    def _is_free(self, name: str) -> bool:
        return len(name) <= MAX_LENGTH and name not in self._used and name not in self._taken


def digested(server: str | None, tool: str, identity: str, length: int = MAX_LENGTH) -> str:
    room = length - _DIGEST_LENGTH - 1
    if server is not None:
        # The tool's own name tells the model more, so the server's gives way first.
        tool = f"mcp__{server[: max(_SHORTEST_SERVER, room - len('mcp____') - len(tool))]}__{tool}"
    digest = f"{zlib.crc32(identity.encode(errors='replace')):08x}"
    return f"{tool[:room]}_{digest[:_DIGEST_LENGTH]}"
