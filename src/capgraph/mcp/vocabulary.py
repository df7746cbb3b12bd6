"""The versions, keys and codes of MCP that both our client and the gateway use."""

from typing import Any

from capgraph.core.tools import Json
from capgraph.core.version import __version__

MODERN = "2026-07-28"
"""Each request carries its version, and a server that wants input says so in a result."""
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
"""A session starts with a handshake, and the server sends requests of its own."""

IDENTITY = {"name": "capgraph", "version": __version__}

RESERVED = "io.modelcontextprotocol/"
VERSION_KEY = f"{RESERVED}protocolVersion"
CAPABILITIES_KEY = f"{RESERVED}clientCapabilities"
CLIENT_KEY = f"{RESERVED}clientInfo"

VERSION_HEADER = "mcp-protocol-version"
SESSION_HEADER = "mcp-session-id"

CANCELLED = "notifications/cancelled"
ELICIT = "elicitation/create"
LIST_CHANGED = "notifications/tools/list_changed"
PROGRESS = "notifications/progress"
SUBSCRIBED = "notifications/subscriptions/acknowledged"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
UNSUPPORTED_VERSION = -32022
VISIT_REQUIRED = -32042
"""In 2025-11-25 only: the user has to open a page before the call can work."""


def mapping(value: Any) -> Json:
    """The other side may put anything where an object belongs."""
    return value if isinstance(value, dict) else {}
