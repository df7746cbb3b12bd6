"""The ways in which talking to a server fails, and the limits past which we stop."""

from typing import Any

from capgraph.core.diagnostics import CapgraphError
from capgraph.mcp.protocol import VISIT_REQUIRED, mapping

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
MAX_TOOLS = 50_000
MAX_ITEMS = 10_000
"""In each of a server's lists of resources, templates and prompts. The rest can be read, but are not listed."""


class Fault(CapgraphError):
    """The text reads on from the server's name: "exited with status 3"."""

    def __init__(self, detail: str, remedy: str | None = None) -> None:
        super().__init__(f"{detail} ({remedy})" if remedy else detail)
        self.detail = detail
        self.remedy = remedy


class NeedsAuth(Fault):
    """The server wants credentials that we do not have."""


class Exited(Fault):
    """The server's process ended by itself."""


class Unsent(Fault):
    """The server never began the request, so sending it on a new connection is not repeating it."""


class Unanswered(Fault):
    """A request was sent, and no usable reply can come any more. The connection may be sound."""


class ServerRejected(Fault):
    """The server would not serve one request. The connection is sound."""


class Refusal(ServerRejected):
    """A JSON-RPC error."""

    def __init__(self, code: Any, message: Any, data: Any = None) -> None:
        remedy = _pages_to_open(data) if code == VISIT_REQUIRED else None
        what = "an error" if code is None else f"error {code}"
        super().__init__(f"answered with {what}: {message}", remedy)
        self.code = code
        self.message = message


def _pages_to_open(data: Any) -> str | None:
    visits = mapping(data).get("elicitations")
    urls = [str(visit["url"]) for visit in visits if "url" in mapping(visit)] if isinstance(visits, list) else []
    return f"ask the user to open {' and '.join(urls)}, then call again" if urls else None


def too_large() -> Fault:
    return Fault("sent a message over the limit of 64 MB", "ask it for less at a time")


def too_many_tools() -> Fault:
    return Fault(f"lists tools past the limit of {MAX_TOOLS:,}", "have it offer fewer, or remove other servers")


def innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def as_fault(error: BaseException) -> Fault:
    error = innermost(error)
    if isinstance(error, Fault):
        return error
    return Fault(f"failed: {error}" if isinstance(error, CapgraphError) else f"failed: {type(error).__name__}: {error}")
