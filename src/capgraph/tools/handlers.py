"""What runs each of the tools that `builtins` defines. A handler gets the very input that the policy allowed."""

from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct

from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context
from capgraph.core.tools import Json
from capgraph.tools.files.edit import Edit, Write
from capgraph.tools.files.glob import glob
from capgraph.tools.files.grep import grep
from capgraph.tools.files.notebooks import NotebookEdit
from capgraph.tools.files.read import read
from capgraph.tools.web import fetch


class Handler(Struct, frozen=True):
    run: Callable[[Json, Context], Awaitable[ToolResult]]
    preview: Callable[[Json, Context], str | None] | None = None


HANDLERS: Mapping[str, Handler] = {
    "Read": Handler(read),
    "Write": Handler(Write().run, Write().preview),
    "Edit": Handler(Edit().run, Edit().preview),
    "NotebookEdit": Handler(NotebookEdit().run, NotebookEdit().preview),
    "Glob": Handler(glob),
    "Grep": Handler(grep),
    "WebFetch": Handler(fetch),
}
