"""The versions, keys and codes of MCP, and our limits, for both the client and the gateway."""

import re
from typing import NamedTuple

from capgraph.core.tools import ItemKind, Json
from capgraph.core.version import __version__

MODERN = "2026-07-28"
"""Each request carries its version, and a server that wants input says so in a result."""
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
"""A session starts with a handshake, and the server sends requests of its own."""

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
MAX_TOOLS = 50_000
MAX_ITEMS = 10_000
"""In each of a server's lists of resources, templates and prompts. The rest can be read, but are not listed."""

IDENTITY = {"name": "capgraph", "version": __version__}

RESERVED = "io.modelcontextprotocol/"
VERSION_KEY = f"{RESERVED}protocolVersion"
CAPABILITIES_KEY = f"{RESERVED}clientCapabilities"
CLIENT_KEY = f"{RESERVED}clientInfo"
SUBSCRIPTION_KEY = f"{RESERVED}subscriptionId"
_HOP_BY_HOP = re.compile(r"progressToken\Z|[^./]+\.(?:modelcontextprotocol|mcp)[./]")

VERSION_HEADER = "mcp-protocol-version"
SESSION_HEADER = "mcp-session-id"

NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
"""The methods that do work, each with the parameter that names its target."""

CANCELLED = "notifications/cancelled"
ELICIT = "elicitation/create"
RESOURCE_UPDATED = "notifications/resources/updated"
PROGRESS = "notifications/progress"
SUBSCRIBED = "notifications/subscriptions/acknowledged"

DECLINE: Json = {"action": "decline"}
CANCEL: Json = {"action": "cancel"}
"""The results of an elicitation that the user refused, and of one that they dismissed."""

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002
"""Up to 2025-11-25. Later revisions use `INVALID_PARAMS`."""
HEADER_MISMATCH = -32020
UNSUPPORTED_VERSION = -32022
URL_ELICITATION_REQUIRED = -32042
"""In 2025-11-25 only: the user has to open a page before the call can work."""

FEATURES = ("tools", "resources", "prompts")
"""The capabilities that have lists."""


class ListMethod(NamedTuple):
    feature: str
    method: str
    key: str
    """The field of the result that holds the entries."""
    identity: str
    """The field of an entry that identifies it."""


TOOL_LIST = ListMethod("tools", "tools/list", "tools", "name")
ITEM_LISTS: dict[ItemKind, ListMethod] = {
    "resource": ListMethod("resources", "resources/list", "resources", "uri"),
    "template": ListMethod("resources", "resources/templates/list", "resourceTemplates", "uriTemplate"),
    "prompt": ListMethod("prompts", "prompts/list", "prompts", "name"),
}


def list_changed(feature: str) -> str:
    return f"notifications/{feature}/list_changed"


def forwardable(meta: Json) -> Json:
    """The part of a `_meta` that a proxy passes on. The keys that MCP reserves describe one hop only."""
    if not meta:
        return {}
    return {key: value for key, value in meta.items() if not (key.startswith(RESERVED) or _HOP_BY_HOP.match(key))}
