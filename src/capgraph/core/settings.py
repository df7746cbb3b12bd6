"""What configuration can say, as values. `capgraph.config` fills them from files."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct, field

from capgraph.core.diagnostics import Source
from capgraph.core.rules import Rule
from capgraph.core.tools import SEARCH_TOOL, Platform

ProviderName = Literal["anthropic", "openai", "openai-chat"]
Format = Literal["anthropic", "openai-responses", "openai-chat"]

Deferral = Literal["reference", "client-search", "append", "dispatch", "none"]
"""How a found tool reaches the model: by a `tool_reference`, by a `tool_search_output`, by joining `tools[]`, by a
fixed tool that calls it, or not at all, because nothing is deferred."""

FLAGS: Mapping[str, bool] = {"fork": True, "teams": False}
"""Every feature flag, with its default."""

DEFAULT_FLAGS = frozenset(name for name, on in FLAGS.items() if on)


class Abilities(Struct, frozen=True, kw_only=True):
    """What a model can do behind a provider."""

    deferral: Deferral = "append"
    context_window: int = 200_000
    max_output: int = 8_192
    max_tools: int | None = None
    binds_thinking: bool = False
    """A thinking block is valid only after the very prefix that it was made with."""


class Model(Struct, frozen=True):
    format: Format
    id: str
    abilities: Abilities = Abilities()


class ModelSettings(Struct, frozen=True, kw_only=True):
    provider: ProviderName | None = None
    id: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Model ids for the names that agent files use, such as `haiku`."""
    abilities: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Fields of `Abilities`, by a glob of model ids. They override the built-in table."""
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    """Further request fields, such as `temperature`."""


class SearchSettings(Struct, frozen=True, kw_only=True):
    mode: Literal["on", "auto", "off"] = "on"
    threshold: float = 10
    """In `auto`, the percentage of the context window that definitions must reach."""
    dispatch: bool = False
    announce_tokens: int = 2_000
    semantic: bool = False
    embedding_model: str | None = None
    """A hub id or a folder."""
    source: Source | None = None


class Roles(Struct, frozen=True, kw_only=True):
    """The tool names that each kind of launch loses or keeps."""

    subagent_banned: frozenset[str] = frozenset(
        {"Agent", "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "TaskOutput", "TaskStop"}
    )
    background_allowed: frozenset[str] = frozenset(
        {"Read", "Write", "Edit", "NotebookEdit", "Glob", "Grep", "Bash", "PowerShell", "WebFetch", "TodoWrite"}
        | {SEARCH_TOOL}
    )
    teammate_extra: frozenset[str] = frozenset({"SendMessage", "TaskCreate", "TaskList", "TaskUpdate", "Agent"})
    confine_children: bool = False
    filter_agent_mcp: bool = False


class Environment(Struct, frozen=True, kw_only=True):
    """Where an agent runs. It is always passed in, so that any platform can be explained from any other."""

    platform: Platform = "linux"
    flags: frozenset[str] = DEFAULT_FLAGS
    internal: bool = False
    interactive: bool = True
    simple: bool = False
    abilities: Abilities = Abilities()
    search: SearchSettings = SearchSettings()
    roles: Roles = Roles()


class Limits(Struct, frozen=True, kw_only=True):
    """Bounds on one tree of agents."""

    depth: int = 3
    live_agents: int = 256
    spawns: int = 2_500
    turns: int = 20_000
    tokens: int | None = None


class OAuthSettings(Struct, frozen=True, kw_only=True):
    client_id: str | None = None
    callback_port: int | None = None
    metadata_url: str | None = None
    scopes: str | None = None


class ServerConfig(Struct, frozen=True, kw_only=True):
    """One MCP server, with its variables already expanded."""

    name: str
    transport: Literal["stdio", "http", "sse", "in-process"] = "stdio"
    source: Source | None = None
    held: Literal["untrusted", "blocked", "failed"] | None = None
    """Set when it must not be started, with the reason and the remedy below."""
    held_reason: str | None = None
    held_remedy: str | None = None

    command: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    sandbox: bool = False

    url: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    headers_helper: str | None = None
    oauth: OAuthSettings = OAuthSettings()

    instance: Any = None
    """An in-process server of the MCP SDK. Only code can give one."""
    prefix: bool = True
    """False exposes an in-process server's tools under their bare names."""

    connect_timeout: float = 30
    call_timeout: float | None = None
    always_load: bool | None = None
    enabled_tools: tuple[str, ...] | None = None
    disabled_tools: tuple[str, ...] = ()
    trust_hints: bool = False
    required: bool = False
    lazy: bool = False
    pinned: bool = False


class SandboxSettings(Struct, frozen=True, kw_only=True):
    """Paths are absolute, and may be globs."""

    enabled: bool = False
    backend: Literal["auto", "bubblewrap", "landlock", "seatbelt"] = "auto"
    accept_weaker: bool = False
    auto_allow: bool = True
    allow_unsandboxed: bool = True
    excluded_commands: tuple[Rule, ...] = ()
    allow_write: tuple[str, ...] = ()
    deny_write: tuple[str, ...] = ()
    allow_read: tuple[str, ...] = ()
    deny_read: tuple[str, ...] = ()
    allowed_domains: tuple[str, ...] = ()
    denied_domains: tuple[str, ...] = ()
    strict_allowlist: bool = False
    allow_unix_sockets: tuple[str, ...] = ()
    allow_all_unix_sockets: bool = False
    allow_local_binding: bool = False
    hidden_env: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    source: Source | None = None
    """Where it is switched on or off."""
    sources: tuple[tuple[str, str, Source], ...] = ()
    """The field, the value and the place of each path and host that a file gave."""


class Hook(Struct, frozen=True, kw_only=True):
    event: Literal["PreToolUse", "PermissionRequest", "PostToolUse"]
    command: str
    matcher: str = ""
    condition: Rule | None = None
    timeout: float = 600
    source: Source | None = None
