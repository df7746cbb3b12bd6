"""The ways in which talking to a server fails. They differ in whether the request ran and the connection lives."""

from typing import Any

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.json_values import as_dict, as_list
from capgraph.mcp.protocol import MAX_TOOLS, URL_ELICITATION_REQUIRED


class ServerError(CapgraphError):
    """The message is worded to follow the server's name: "exited with status 3"."""

    def __init__(self, detail: str, remedy: str | None = None) -> None:
        super().__init__(f"{detail} ({remedy})" if remedy else detail)
        self.detail = detail
        self.remedy = remedy


class NeedsAuth(ServerError):
    """The server wants credentials that we do not have."""


class ServerExited(ServerError):
    """The server's process ended by itself."""


class NotSent(ServerError):
    """The server never began the request, so it is safe to send again on a new connection."""


class NoReply(ServerError):
    """The request was sent, and no usable reply can come any more. The connection may be sound."""


class ServerRejected(ServerError):
    """The server would not serve one request. The connection is sound."""


class ErrorResponse(ServerRejected):
    """The server answered with a JSON-RPC error."""

    def __init__(self, code: Any, message: Any, data: Any = None) -> None:
        pages = as_list(as_dict(data).get("elicitations")) if code == URL_ELICITATION_REQUIRED else []
        urls = " and ".join(str(page["url"]) for page in pages if "url" in as_dict(page))
        what = "an error" if code is None else f"error {code}"
        remedy = f"ask the user to open {urls}, then call again" if urls else None
        super().__init__(f"answered with {what}: {message}", remedy)
        self.code = code


def too_large() -> ServerError:
    return ServerError("sent a message over the limit of 64 MB", "ask it for less at a time")


def too_many_tools() -> ServerError:
    return ServerError(f"lists tools past the limit of {MAX_TOOLS:,}", "have it offer fewer, or remove other servers")


def innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def as_server_error(error: BaseException) -> ServerError:
    error = innermost(error)
    if isinstance(error, ServerError):
        return error
    kind = "" if isinstance(error, CapgraphError) else f"{type(error).__name__}: "
    return ServerError(f"failed: {kind}{error}")
