"""Which server entries this process was started by.

A host and capgraph read the same files, so the entry that gives a host the gateway is also among the gateway's own
servers. Left alone, each gateway would start another.
"""

import os
import zlib

from capgraph.core.settings import ServerConfig

_VARIABLE = "CAPGRAPH_STARTED_BY"


def ancestry(config: ServerConfig) -> dict[str, str]:
    """What to add to this server's environment."""
    return {_VARIABLE: " ".join((*_ancestors(), _mark(config)))}


def started_us(config: ServerConfig) -> bool:
    """Whether this process is that server of some capgraph, or descends from it."""
    return _mark(config) in _ancestors()


def _ancestors() -> list[str]:
    return os.environ.get(_VARIABLE, "").split()


def _mark(config: ServerConfig) -> str:
    """It leaves out the command, whose variables may expand differently in a server's smaller environment."""
    entry = config.name, config.cwd, config.source and config.source.file
    return f"{zlib.crc32(ascii(entry).encode()):08x}"
