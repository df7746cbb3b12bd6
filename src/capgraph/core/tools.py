"""What the model sees of a tool, and what assembly sees. Behaviour is in `ports.Tool`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, get_args

from msgspec import Struct, json

from capgraph.core.diagnostics import Source
from capgraph.core.tables import ToolTraits

Json = dict[str, Any]
Origin = Literal["builtin", "mcp", "agent-mcp"]
Platform = Literal["linux", "macos", "windows"]
PLATFORMS: tuple[Platform, ...] = get_args(Platform)
ServerState = Literal["connected", "pending", "needs-auth", "failed", "untrusted", "blocked"]

ItemKind = Literal["resource", "template", "prompt"]

SEARCH_TOOL = "ToolSearch"
DISPATCH_TOOL = "CallTool"
"""Takes `{"name", "arguments"}` and stands for the tool of that name."""

SHELL_TOOLS = ("Bash", "PowerShell")
EDIT_TOOLS = ("Edit", "Write", "NotebookEdit")
ITEM_TOOLS = ("Resource", "Prompt")
"""The names under which a request for an MCP resource or prompt is judged as a call."""

BUILTIN_NAMES = frozenset(
    {
        *("Agent", "AskUserQuestion", "Bash", "Edit", "EnterPlanMode", "ExitPlanMode", "Glob", "Grep"),
        *("NotebookEdit", "PowerShell", "Read", "SendMessage", "TaskCreate", "TaskList", "TaskOutput", "TaskStop"),
        *("TaskUpdate", "TodoWrite", "WebFetch", "Write", SEARCH_TOOL, DISPATCH_TOOL),
    }
)
"""Reserved: no other tool may take one of these."""


def estimate_tokens(encoded: bytes) -> int:
    """An estimate that needs no tokenizer: four bytes of UTF-8 to a token."""
    return -(-len(encoded) // 4)


class ToolSpec(Struct, frozen=True, dict=True):
    """All that the model ever sees of a tool. Treat the schema as immutable."""

    name: str
    description: str
    input_schema: Json

    @cached_property
    def content(self) -> bytes:
        """Equal exactly when the model would see the same thing, so it is the key of every cache."""
        return json.encode(self)

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.content)


class ToolInfo(Struct, frozen=True, kw_only=True):
    """A tool's identity, gates and hints: all that assembly and the policy see."""

    spec: ToolSpec
    origin: Origin = "builtin"
    server: str | None = None
    """The server's name as configured."""
    raw_name: str | None = None
    """The name that the server knows it by."""

    platforms: frozenset[Platform] | None = None
    """None is every platform."""
    flag: str | None = None
    internal: bool = False
    needs_user: bool = False
    """Of no use in a run that nobody attends."""
    simple: bool = False
    """Kept in a simplified run."""
    background: bool = False
    """Opts in to the background allowlist."""
    should_defer: bool = False
    always_load: bool = False
    set_aside: str | None = None
    """Why no model can be offered the tool, such as a schema that no provider takes."""
    set_aside_remedy: str = "this is for the tool's author to mend"

    access: Literal["free", "reads", "actions", "unknown"] = "unknown"
    """How a call is judged when no rule names it.

    `free` touches only the agent's own state. `reads` is trusted to change nothing. `actions` is fully described
    by the actions of its input. `unknown` might do anything.
    """
    always_ask: bool = False
    main_field: str | None = None
    """The input field that plain text stands for, and that `Tool(pattern)` rules match."""
    traits: ToolTraits | None = None
    """What the tool's author says that it reads, sends and returns. The policy's `[tools]` adds to this."""
    passthrough: Mapping[str, Any] | None = None
    """The rest of an MCP definition (title, annotations, outputSchema). Untrusted, and never sent to a model."""

    @property
    def name(self) -> str:
        return self.spec.name

    def hint(self, name: str) -> object:
        """One of its server's annotations, such as `readOnlyHint`. Untrusted."""
        hints = (self.passthrough or {}).get("annotations")
        return hints.get(name) if isinstance(hints, dict) else None

    @property
    def readable_name(self) -> str:
        """For people. A name on the wire has `_` for each letter outside ASCII, which leaves nothing of Chinese."""
        if self.server is None:
            return self.spec.name
        written = f"mcp__{self.server}__{self.raw_name}"
        is_clearer = not written.isascii() and written.isprintable() and self.name.startswith("mcp__")
        return written if is_clearer else self.name


class ServerItem(Struct, frozen=True):
    """A resource, a resource template or a prompt of an MCP server. Only the gateway passes these on."""

    kind: ItemKind
    name: str
    """A resource's URI, a template's URI template, or a prompt's name."""
    definition: Json
    """In wire form. Untrusted."""
    set_aside: str | None = None
    """Why the item is offered to nobody."""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}"


class ServerStatus(Struct, frozen=True):
    name: str
    state: ServerState
    detail: str | None = None
    remedy: str | None = None
    source: Source | None = None
    purpose: str | None = None
    """What the server says it is for. Untrusted."""
    recorded: bool = False
    """The server is not running, and its tools come from the snapshot. `state` is then `connected`."""
    hidden: bool = False
    """In a graph: the agent would see none of its tools, so the model is not told that it is missing either."""
    offers: tuple[str, ...] = ()
    """The capabilities that it declares besides tools: `resources`, `prompts`, `completions`."""
    items: tuple[ServerItem, ...] = ()

    @property
    def condition(self) -> str:
        """The state in words, to follow the server's name in a sentence."""
        return {"failed": "has failed", "needs-auth": "needs authentication"}.get(self.state, f"is {self.state}")


class Catalogue(Struct, frozen=True):
    """Every candidate tool, and the servers that do or do not contribute to them.

    A catalogue stays the same object until something changes, so `is` detects a change.
    """

    tools: tuple[ToolInfo, ...] = ()
    servers: tuple[ServerStatus, ...] = ()
