"""What configuration can say. `Settings`, at the end, is the whole of it, and `core.keys` explains the declarations."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from capgraph.core.diagnostics import Source
from capgraph.core.keys import Key
from capgraph.core.rules import Mode, Rule
from capgraph.core.tables import ConditionalRule, FlowSettings, Quota, ToolTraits
from capgraph.core.tools import SEARCH_TOOL, Platform

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=365 * 24 * 3600)]

ProviderName = Literal["anthropic", "openai", "openai-chat", "pydantic-ai"]
Format = Literal["anthropic", "openai-responses", "openai-chat", "pydantic-ai"]
PROVIDER_KEYS = frozenset({"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_API_KEY"})
"""The variables that hold the providers' keys, which are never sent to a remote MCP server."""

Deferral = Literal["reference", "client-search", "append", "dispatch", "none"]
"""How a found tool reaches the model: by a `tool_reference`, by a `tool_search_output`, by joining `tools[]`, by a
fixed tool that calls it, or not at all, because nothing is deferred."""


class Flags(Struct, frozen=True, kw_only=True):
    fork: Annotated[bool, Key("An agent may fork itself, with its history.", "on")] = True
    teams: Annotated[bool, Key("An agent may start teammates, which share tasks and messages.", "on")] = False


FLAGS: Mapping[str, bool] = asdict(Flags())
"""Every feature flag, with its default."""

DEFAULT_FLAGS = frozenset(name for name, on in FLAGS.items() if on)


class Prices(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens. Reading and writing the cache cost the same as other input, unless given."""

    input: Annotated[float, Meta(ge=0)]
    output: Annotated[float, Meta(ge=0)]
    cached: float | None = None
    cache_written: float | None = None
    tiers: "tuple[tuple[int, Prices], ...]" = ()
    """The prices for a request with more input tokens than each number, in rising order."""


class Abilities(Struct, frozen=True, kw_only=True):
    """What a model can do behind a provider."""

    deferral: Deferral = "append"
    context_window: int = 200_000
    max_output: int = 8_192
    max_tools: int | None = None
    binds_thinking: bool = False
    """A thinking block is valid only after the exact prefix that produced it."""
    needs_reasoning: bool = False
    """On Chat Completions, a message with calls must have `reasoning_content`, even if the model gave none."""
    basic_schemas: bool = False
    """The model accepts only a few keywords of JSON Schema."""
    max_images: Annotated[int, Meta(ge=0)] = 100
    """The most images in one request: 0 for a model that reads only text."""
    prices: Prices | None = None


class Model(Struct, frozen=True):
    format: Format
    id: str
    abilities: Abilities = Abilities()


class ModelSettings(Struct, frozen=True, kw_only=True):
    provider: Annotated[ProviderName | None, Key("Whose API to speak.", "changed")] = None
    id: Annotated[str | None, Key("The model.", also="model model.name")] = None
    base_url: Annotated[str | None, Key("The API's address, if it is not the provider's own.", "changed")] = None
    api_key_env: Annotated[str | None, Key("The variable that holds the key, if not the usual one.", "changed")] = None
    aliases: Annotated[Mapping[str, str], Key("The model id for a name that agent files use, such as `haiku`.")] = {}
    abilities: Annotated[
        Mapping[str, Mapping[str, Any]],
        Key("What the models whose id matches this glob can do, in place of what capgraph knows.", read="abilities"),
    ] = {}
    extra_body: Annotated[
        Mapping[str, Any], Key("A further field of each request, such as `temperature`.", "changed", secret=True)
    ] = {}


class SearchSettings(Struct, frozen=True, kw_only=True):
    mode: Annotated[
        Literal["on", "auto", "off"],
        Key(
            "When to defer tools. `auto:N` also sets the threshold.",
            also="tool_search tool_search.enabled",
            read="search_mode",
        ),
    ] = "on"
    threshold: Annotated[
        float, Key("In `auto`, the percentage of the context window that definitions must reach.", read="percentage")
    ] = 10
    dispatch: Annotated[bool, Key("Call found tools through CallTool, so `tools[]` holds still.", restart=True)] = False
    announce_tokens: Annotated[int, Key("The most tokens to spend on naming the deferred tools.")] = 2_000
    semantic: Annotated[bool, Key("Also search by meaning, with an embedding model.", restart=True)] = False
    embedding_model: Annotated[str | None, Key("That model: a hub id or a folder.", "changed", restart=True)] = None
    source: Source | None = None


class Roles(Struct, frozen=True, kw_only=True):
    """The tool names that each kind of launch loses or keeps."""

    subagent_banned: Annotated[
        frozenset[str],
        Key("The tools that no subagent has.", "fewer", also="roles.subagent.banned", read="banned_tools"),
    ] = frozenset({"Agent", "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "TaskOutput", "TaskStop"})
    background_allowed: Annotated[
        frozenset[str],
        Key(
            "The only built-ins that a background agent keeps.",
            "more",
            also="roles.background.allowed",
            read="kept_tools",
        ),
    ] = frozenset(
        {"Read", "Write", "Edit", "NotebookEdit", "Glob", "Grep", "Bash", "PowerShell", "WebFetch", "TodoWrite"}
        | {SEARCH_TOOL}
    )
    teammate_extra: Annotated[
        frozenset[str], Key("What a teammate keeps besides.", "more", also="roles.teammate.extra", read="kept_tools")
    ] = frozenset({"SendMessage", "TaskCreate", "TaskList", "TaskUpdate", "Agent"})
    confine_children: Annotated[bool, Key("A child agent has no tool that its parent lacks.", "off")] = False
    filter_agent_mcp: Annotated[bool, Key("An agent's tool lists also apply to its own servers.", "off")] = False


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
    depth: Annotated[int, Key("Levels of agents below the main one.", "higher", also="limits.max_depth")] = 3
    live_agents: Annotated[int, Key("Agents that run at once.", "higher", also="limits.max_live_agents")] = 256
    spawns: Annotated[int, Key("Agents started in all.", "higher", also="limits.max_spawns")] = 2_500
    turns: Annotated[int, Key("Model requests in all.", "higher", also="limits.max_turns")] = 20_000
    tokens: Annotated[int | None, Key("Tokens in all.", "higher", also="limits.max_tokens")] = None
    approval_seconds: Annotated[int, Key("How long a stored approval stays good.", "higher", restart=True)] = 86_400


class OAuthSettings(Struct, frozen=True, kw_only=True):
    client_id: Annotated[str | None, Key("A client that is already registered.", "changed")] = None
    callback_port: Annotated[int | None, Key("The port that the browser returns to.", "changed")] = None
    metadata_url: Annotated[
        str | None, Key("The authorization server's metadata.", "changed", also="oauth.authServerMetadataUrl")
    ] = None
    scopes: Annotated[str | None, Key("The scopes to ask for.", "changed", also="scopes", read="joined")] = None
    exchange: Annotated[
        bool, Key("Over HTTP, the gateway reaches it with a token exchanged for each person's.", "changed", strict=True)
    ] = False
    audience: Annotated[str | None, Key("Its name at the issuer, for `exchange`. By default, its URL.", "changed")] = (
        None
    )


class ServerConfig(Struct, frozen=True, kw_only=True):
    """One MCP server, with its variables already expanded."""

    name: str
    transport: Literal["stdio", "http", "sse", "in-process"] = "stdio"
    source: Source | None = None
    held: Literal["untrusted", "blocked", "failed"] | None = None
    """Set if the server must not be started, with the reason and the remedy below."""
    held_reason: str | None = None
    held_remedy: str | None = None

    project: str | None = None
    """The root of the project that the server is started for."""
    from_project: bool = False
    """The project's own files define it, so its headers helper gets none of the user's secrets."""

    command: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    cwd: str | None = None
    """Where its command, or its headers helper, starts."""
    sandbox: bool = False

    url: str | None = None
    headers: Mapping[str, str] = {}
    headers_helper: str | None = None
    oauth: OAuthSettings = OAuthSettings()
    auth: Any = None
    """Replaces every other credential: an async function that takes the rejected token, if any, and returns a token."""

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

    @property
    def project_variables(self) -> dict[str, str]:
        return dict.fromkeys(("CLAUDE_PROJECT_DIR", "CAPGRAPH_PROJECT_DIR"), self.project) if self.project else {}


class SandboxSettings(Struct, frozen=True, kw_only=True):
    """Paths are absolute, and may be globs."""

    enabled: Annotated[bool, Key("Confine shell commands.", "off", also="sandbox")] = False
    backend: Annotated[Literal["auto", "bubblewrap", "landlock", "seatbelt"], Key("What confines them.", "changed")] = (
        "auto"
    )
    accept_weaker: Annotated[
        bool, Key("Accept a backend that cannot enforce every rule.", "on", also="sandbox.enableWeakerNestedSandbox")
    ] = False
    auto_allow: Annotated[
        bool, Key("A confined command runs without asking.", "on", also="sandbox.autoAllowBashIfSandboxed")
    ] = True
    allow_unsandboxed: Annotated[
        bool, Key("A call may ask to leave the sandbox.", "on", also="sandbox.allowUnsandboxedCommands")
    ] = True
    excluded_commands: Annotated[
        tuple[Rule, ...],
        Key("Commands that run outside it. `docker` means `docker *`.", "more", read="command_pattern"),
    ] = ()
    allow_write: Annotated[
        tuple[str, ...],
        Key("More paths to write to.", "more", also="sandbox.filesystem.allowWrite", read="sandbox_path"),
    ] = ()
    deny_write: Annotated[
        tuple[str, ...],
        Key("Paths that stay read-only.", "fewer", also="sandbox.filesystem.denyWrite", read="sandbox_path"),
    ] = ()
    allow_read: Annotated[
        tuple[str, ...],
        Key(
            "Paths to open again, inside hidden ones.", "more", also="sandbox.filesystem.allowRead", read="sandbox_path"
        ),
    ] = ()
    deny_read: Annotated[
        tuple[str, ...],
        Key(
            "Paths to hide.", "fewer", also="sandbox.filesystem.denyRead sandbox.credentials.files", read="hidden_path"
        ),
    ] = ()
    allowed_domains: Annotated[
        tuple[str, ...], Key("Hosts that commands may reach.", "more", also="sandbox.network.allowedDomains")
    ] = ()
    denied_domains: Annotated[
        tuple[str, ...], Key("Hosts that commands may never reach.", "fewer", also="sandbox.network.deniedDomains")
    ] = ()
    strict_allowlist: Annotated[
        bool, Key("Refuse other hosts without asking.", "off", also="sandbox.network.strictAllowlist", sticky=True)
    ] = False
    allow_unix_sockets: Annotated[
        tuple[str, ...],
        Key(
            "Unix sockets that commands may use.", "more", also="sandbox.network.allowUnixSockets", read="sandbox_path"
        ),
    ] = ()
    allow_all_unix_sockets: Annotated[
        bool, Key("Commands may use any Unix socket.", "on", also="sandbox.network.allowAllUnixSockets")
    ] = False
    allow_local_binding: Annotated[
        bool,
        Key(
            "Without bubblewrap, commands may listen on this machine's ports.",
            "on",
            also="sandbox.network.allowLocalBinding",
        ),
    ] = False
    publish_ports: Annotated[
        tuple[int, ...], Key("Ports of servers in the sandbox that this machine can reach on localhost.", "more")
    ] = ()
    hidden_env: Annotated[
        tuple[str, ...],
        Key(
            "More variables to keep from commands.", "fewer", also="sandbox.credentials.envVars", read="hidden_variable"
        ),
    ] = ()
    pass_env: Annotated[tuple[str, ...], Key("Secret variables that commands get all the same.", "more")] = ()
    source: Source | None = None
    """Where the sandbox is switched on or off."""
    sources: tuple[tuple[str, str, Source], ...] = ()
    """The field, the value and the place of each path and host that a file gave."""


class Hook(Struct, frozen=True, kw_only=True):
    event: Literal["PreToolUse", "PermissionRequest", "PostToolUse"]
    command: str
    matcher: str = ""
    condition: Rule | None = None
    timeout: float = 600
    is_async: bool = False
    source: Source | None = None
    meant: "Hook | None" = None
    """This hook with misspelt tool names corrected. It runs for the corrected tools too, but cannot allow them."""
    held: Literal["untrusted", "unsupported"] | None = None
    """Why the hook does not run. The calls that it would guard then ask."""
    scripts: tuple[tuple[str, str], ...] = ()
    """The path and digest of each project script that the hook was trusted with. An edit to one holds the hook."""


class Permissions(Struct, frozen=True, kw_only=True):
    """The permissions as the files give them. `Config.policy` has the policy in force."""

    allow: Annotated[tuple[Rule, ...], Key("Calls that run without asking.", "more", read="allow_rule")] = ()
    ask: Annotated[tuple[Rule, ...], Key("Calls that need approval. Beats `allow`.", "fewer", read="ask_rule")] = ()
    deny: Annotated[
        tuple[Rule, ...],
        Key(
            "Calls that never run. Beats `ask`.",
            "fewer",
            also="disallowedTools permissions.disallowedTools",
            read="deny_rule",
        ),
    ] = ()
    default_mode: Annotated[
        Mode | None,
        Key("The mode to start in. No project may choose `bypassPermissions`.", "mode", also="permissions.mode"),
    ] = None
    additional_directories: Annotated[tuple[str, ...], Key("More working directories.", "more", read="path")] = ()
    disable_bypass: Annotated[
        bool,
        Key(
            "Refuse `bypassPermissions`.",
            "off",
            also="permissions.disableBypassPermissionsMode",
            read="disable_switch",
            sticky=True,
        ),
    ] = False
    block_reads_outside: Annotated[
        bool,
        Key(
            "Refuse to read outside the working directories, in every mode.",
            "off",
            also="permissions.blockReadsOutsideWorkingDirectories",
            sticky=True,
        ),
    ] = False
    block_writes_outside: Annotated[
        bool,
        Key(
            "Refuse to write outside the working directories, in every mode.",
            "off",
            also="permissions.blockWritesOutsideWorkingDirectories",
            sticky=True,
        ),
    ] = False
    never_prompt: Annotated[
        bool, Key("Deny whatever would ask.", "off", also="permissions.denyInsteadOfPrompting", sticky=True)
    ] = False


class Token(Struct, frozen=True, kw_only=True):
    """A bearer token. The file holds only where to find it, or its hash."""

    agent: Annotated[str, Key("The agent that its holder acts as.")]
    groups: Annotated[tuple[str, ...], Key("Its holder's groups, for rules and `approvers`.")] = ()
    env: Annotated[str | None, Key("The variable that holds the token.")] = None
    sha256: Annotated[
        Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")] | None, Key("The token's hash, in place of `env`.")
    ] = None

    def __post_init__(self) -> None:
        if (self.env is None) == (self.sha256 is None):
            raise ValueError("a token needs exactly one of `env` and `sha256`")


class AgentChoice(Struct, frozen=True, kw_only=True):
    agent: Annotated[str, Key("The agent that these people act as.")]
    claim: Annotated[str | None, Key("A claim of the token. Without one, everybody matches.")] = None
    value: Annotated[str | None, Key("What the claim must be, or hold if it is a list.")] = None

    def __post_init__(self) -> None:
        if (self.claim is None) != (self.value is None):
            raise ValueError("give both `claim` and `value`, or neither")


class IssuerSettings(Struct, frozen=True, kw_only=True):
    issuer: Annotated[str | None, Key("The OAuth issuer whose tokens are accepted.", "changed", restart=True)] = None
    resource: Annotated[str | None, Key("The URL at which clients reach `/mcp`.", "changed", restart=True)] = None
    audience: Annotated[str | None, Key("A token's `aud`, if not `resource`.", "changed", restart=True)] = None
    scopes: Annotated[tuple[str, ...], Key("Scopes that every token must have.", "fewer")] = ()
    groups_claim: Annotated[str, Key("The claim that lists groups. A dot leads into an object.", "changed")] = "groups"
    agents: Annotated[
        tuple[AgentChoice, ...],
        Key("The first match chooses the agent, and no match refuses.", "changed", replaces=True),
    ] = ()
    client_id: Annotated[
        str | None, Key("The gateway's own client, for token exchange and the approvals page.", "changed", restart=True)
    ] = None
    client_secret_env: Annotated[str | None, Key("The variable that holds its secret.", "changed", restart=True)] = None


class GatewaySettings(Struct, frozen=True, kw_only=True):
    dispatch: Annotated[bool, Key("As `serve --dispatch`.", restart=True)] = False
    max_name: Annotated[
        int,
        Meta(ge=32, le=64),
        Key("The longest name offered, from 32 to 64. A host puts `mcp__capgraph__` in front.", restart=True),
    ] = 49
    unprefixed: Annotated[str | None, Key("One server whose tools keep their own names.", "changed", restart=True)] = (
        None
    )
    answer_seconds: Annotated[
        Seconds, Key("How long a question waits, and a session's call runs on after its connection is lost.", "higher")
    ] = 600
    otel: Annotated[bool, Key("As `serve --otel`.", "on", restart=True)] = False

    tokens: Annotated[
        Mapping[str, Token], Key("A bearer token, under its holder's name.", "changed", replaces=True, secret=True)
    ] = {}
    oauth: Annotated[IssuerSettings, Key("Sign-in with the company's issuer.")] = IssuerSettings()
    approvers: Annotated[
        tuple[str, ...], Key("Who may use the approvals page: principals, and groups as `group:NAME`.", "more")
    ] = ()
    self_approval: Annotated[
        Literal["never", "host", "page"],
        Key(
            "Where people may approve their own calls: nowhere, in their host's dialog, or on the page too.", "changed"
        ),
    ] = "host"
    allowed_hosts: Annotated[
        tuple[str, ...], Key("The names that clients reach it by. It needs tokens.", "changed", replaces=True)
    ] = ()
    allowed_origins: Annotated[
        tuple[str, ...], Key("Web pages that may call it, such as `https://app.example.com`.", "more", replaces=True)
    ] = ()
    max_body: Annotated[Count, Key("Bytes in one HTTP request.", "higher")] = 4 * 2**20
    max_requests: Annotated[Count, Key("Requests in progress on a replica. One client gets half.", "higher")] = 4_096
    max_server_requests: Annotated[Count, Key("The same, for each server behind it.", "higher")] = 512
    max_sessions: Annotated[Count, Key("Clients, for each replica.", "higher")] = 1_000
    idle_seconds: Annotated[Seconds, Key("A client's state is dropped after this long idle.", "higher")] = 8 * 3600
    upstream_idle_seconds: Annotated[Seconds, Key("A person's own connections close after this long idle.")] = 300
    drain_seconds: Annotated[Seconds, Key("How long calls get to finish at shutdown.")] = 30


class StoreSettings(Struct, frozen=True, kw_only=True):
    url: Annotated[
        str | None,
        Key("A Redis to use in place of local files.", "changed", formerly="gateway.redis", restart=True, secret=True),
    ] = None
    url_env: Annotated[
        str | None, Key("A variable that holds that URL.", "changed", formerly="gateway.redis_env", restart=True)
    ] = None
    prefix: Annotated[
        str, Key("Keeps deployments apart in one Redis.", "changed", formerly="gateway.redis_prefix", restart=True)
    ] = "capgraph"


class Settings(Struct, frozen=True, kw_only=True):
    """Every table of `capgraph.toml` but those that the loader turns into servers, agents and hooks."""

    permissions: Annotated[Permissions, Key("Which calls may happen.")] = Permissions()
    rules: Annotated[tuple[ConditionalRule, ...], Key("A rule with a condition.", "grants", strict=True)] = ()
    quotas: Annotated[tuple[Quota, ...], Key("A limit on the use of a tool.", "fewer", strict=True)] = ()
    tools: Annotated[
        Mapping[str, ToolTraits], Key("What the tools of this name or glob do.", "grants", strict=True)
    ] = {}
    flow: Annotated[FlowSettings, Key("What may follow untrusted text.", strict=True)] = FlowSettings()
    sandbox: Annotated[SandboxSettings, Key("What a shell command can reach.")] = SandboxSettings()
    search: Annotated[SearchSettings, Key("Deferred tools.", name="tool_search")] = SearchSettings()
    roles: Annotated[Roles, Key("The tools of each kind of agent. A list replaces the default one.")] = Roles()
    features: Annotated[Flags, Key("Features.", name="flags")] = Flags()
    limits: Annotated[Limits, Key("Bounds on one tree of agents.")] = Limits()
    model: Annotated[ModelSettings, Key("The model of `capgraph run`.")] = ModelSettings()
    gateway: Annotated[GatewaySettings, Key("Options of `capgraph serve`.", strict=True)] = GatewaySettings()
    store: Annotated[StoreSettings, Key("Where shared state is kept.", strict=True)] = StoreSettings()
    programs: Annotated[
        Mapping[str, Mapping[str, Any]],
        Key("What a program's options mean, for shell analysis.", "changed", read="table", strict=True, restart=True),
    ] = {}
    audit: Annotated[bool, Key("Log every call.", "off", name="audit.enabled", also="audit", restart=True)] = True
    undo: Annotated[bool, Key("Take checkpoints for `capgraph undo`.", "off", name="undo.enabled")] = True
    strict_trust: Annotated[
        bool, Key("Only managed agents may define servers inline.", "off", name="trust.strict", sticky=True)
    ] = False
