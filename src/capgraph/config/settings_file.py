"""What `capgraph.toml` and `settings.json` can say: `core.settings.Settings`, and keys that only the loader reads."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Annotated

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.files import ConfigFile
from capgraph.config.rules import also_meant
from capgraph.config.schema import Field, Schema, Setting
from capgraph.config.servers import ServerPattern, server_pattern, server_patterns
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.keys import Key
from capgraph.core.rules import Rule
from capgraph.core.settings import Settings


def _locked_kinds(node: Node, file: ConfigFile) -> frozenset[str]:
    everything = ("skills", "agents", "hooks", "mcp")
    if isinstance(node.value, list):
        return frozenset(readers.one_of(*everything)(item, file) for item in node.value)
    return frozenset(everything if readers.boolean(node, file) else ())


def _managed_lock(help: str, also: str) -> Key:
    return Key(help, "off", also=also, sticky=True, managed_only=True)


class LoaderKeys(Struct, frozen=True, kw_only=True):
    """The keys that the loader turns into servers, agents and hooks, and the keys that say which of those count."""

    mcp: Annotated[Mapping[str, Node], Key("An MCP server.", also="mcpServers mcp_servers")] = {}
    agents: Annotated[Mapping[str, Node], Key("An agent.", strict=True)] = {}
    hooks: Annotated[Mapping[str, Node], Key("The hooks of one event.", strict=True)] = {}
    disable_all_hooks: Annotated[bool, Key("Run no hooks but managed ones.", "on", strict=False)] = False
    allowed_mcp_servers: Annotated[
        frozenset[ServerPattern] | None, Key("The only servers that may start.", "more", read=server_patterns)
    ] = None
    denied_mcp_servers: Annotated[
        tuple[ServerPattern, ...], Key("Servers that may not start.", "fewer", read=server_pattern)
    ] = ()
    disabled_mcp_servers: Annotated[
        tuple[str, ...], Key("Servers to switch off, by name.", "fewer", also="disabledMcpjsonServers")
    ] = ()
    env: Annotated[Mapping[str, str], Key("A variable for servers' entries to use.", "changed", read="text")] = {}

    managed_rules_only: Annotated[
        bool, _managed_lock("Drop other allow rules, remembered ones included.", "allowManagedPermissionRulesOnly")
    ] = False
    managed_hooks_only: Annotated[bool, _managed_lock("Run no other hooks.", "allowManagedHooksOnly")] = False
    managed_servers_only: Annotated[
        bool, _managed_lock("Ignore other lists of allowed servers.", "allowManagedMcpServersOnly")
    ] = False
    managed_domains_only: Annotated[
        bool,
        _managed_lock("Drop other allowed domains, and refuse new hosts.", "sandbox.network.allowManagedDomainsOnly"),
    ] = False
    managed_read_paths_only: Annotated[
        bool, _managed_lock("Drop other `sandbox.allow_read` paths.", "sandbox.filesystem.allowManagedReadPathsOnly")
    ] = False
    managed_kinds_only: Annotated[
        frozenset[str],
        Key(
            "Strict trust. `true`, or some of `agents`, `hooks` and `mcp`: of those, only managed ones load.",
            "fewer",
            name="strictPluginOnlyCustomization",
            read=_locked_kinds,
            managed_only=True,
        ),
    ] = frozenset()


def _unsupported(key: str, instead: str) -> Field:
    """A Claude Code setting that has no effect here, and so gets a warning."""

    def read(node: Node, file: ConfigFile) -> None:
        if node.value:
            raise Malformed("capgraph does not follow this setting", node.line, instead)

    return Field(key, read)


_UNSUPPORTED = (
    _unsupported("ignorePatterns", "deny each with a rule such as Read(build/**)"),
    _unsupported("sandbox.filesystem.disabled", "list the folders in sandbox.allow_write"),
    _unsupported("sandbox.network.httpProxyPort", "list the hosts in sandbox.allowed_domains"),
    _unsupported("sandbox.network.socksProxyPort", "list the hosts in sandbox.allowed_domains"),
)

_CLAUDE_CODE_ONLY = """
    agent alwaysThinkingEnabled apiKeyHelper attribution autoMemoryEnabled autoMode autoUpdatesChannel availableModels
    awsAuthRefresh awsCredentialExport cleanupPeriodDays companyAnnouncements disableAutoMode effortLevel
    enableAllProjectMcpServers enabledMcpjsonServers enabledPlugins extraKnownMarketplaces fileSuggestion
    forceLoginMethod forceLoginOrgUUID includeCoAuthoredBy includeGitInstructions language model otelHeadersHelper
    outputStyle plansDirectory respectGitignore showTurnDuration skipDangerousModePermissionPrompt spinnerTipsEnabled
    spinnerTipsOverride spinnerVerbs statusLine strictKnownMarketplaces teammateMode theme verbose worktree
    permissions.disableAutoMode sandbox.failIfUnavailable sandbox.ignoreViolations sandbox.ripgrep
    sandbox.enableWeakerNetworkIsolation sandbox.network.allowMachLookup
"""

_OUR_TABLES = set(Settings.__struct_fields__) - {"permissions", "sandbox"}


def _is_ours(field: Field) -> bool:
    """Whether only capgraph has the field. Claude Code shares `permissions`, `sandbox` and the other loader keys."""
    return field.key == "agents" or (bool(field.attributes) and field.attributes[0] in _OUR_TABLES)


SETTINGS = Schema(Settings)
"""The settings whose values a `Config` holds."""

_file_schema = partial(Schema, Settings, LoaderKeys, extra=_UNSUPPORTED, foreign=_CLAUDE_CODE_ONLY, strict=True)

CAPGRAPH = _file_schema(unknown="warning")
"""A `capgraph.toml`."""

CLAUDE_CODE = _file_schema(only=lambda field: not _is_ours(field))
"""A `settings.json`, where other products use the names of our own tables for other things."""

VARIABLES = ("ENABLE_TOOL_SEARCH", "MCP_TIMEOUT", "MCP_TOOL_TIMEOUT")
"""Claude Code's variables that are settings, in the process's environment and in `env` alike."""


def read_variable(name: str, node: Node, file: ConfigFile) -> Iterator[Setting]:
    timeout = {"MCP_TIMEOUT": "connect_timeout", "MCP_TOOL_TIMEOUT": "call_timeout"}.get(name)
    field = Field(timeout, _milliseconds) if timeout else CAPGRAPH["tool_search.mode"]
    return field.settings(name, node, file)


def _milliseconds(node: Node, file: ConfigFile) -> float:
    return readers.number(node, file) / 1000


def read_settings(table: Node, file: ConfigFile) -> Iterator[Setting]:
    """A file's settings. A restriction that has a typo is followed by its corrected reading."""
    for setting in CAPGRAPH.read(table, file) if file.is_toml else _read_json(table, file):
        key, value = setting.field.key, setting.value
        if setting.field.each == "entry" and file.is_toml:
            _report_misplaced(setting)
        if key == "env" and setting.name in VARIABLES:
            yield from read_variable(setting.name, setting.node, file)
            continue
        yield setting
        if key in ("permissions.deny", "permissions.ask") and value.tool != "Bash":  # most rules, and never a typo
            yield from (replace(setting, value=rule) for rule in _corrected(value, key, file))
        elif key == "rules" and not value.grants:
            for rule in _corrected(value.rule, key, file):
                yield replace(setting, value=replace(value, **{value.verdict: rule}))


def _corrected(rule: Rule, key: str, file: ConfigFile) -> Iterator[Rule]:
    with file.reporting("error", f"`{key}`"):
        yield from also_meant(rule, file, keep_builtins=True)


def _read_json(table: Node, file: ConfigFile) -> Iterator[Setting]:
    ours = tuple(entry for entry in table.entries if _is_our_table(*entry))
    theirs = tuple(entry for entry in table.entries if not _is_our_table(*entry))
    return chain(CLAUDE_CODE.read(Node(theirs, table.line), file), CAPGRAPH.read(Node(ours, table.line), file))


def _is_our_table(name: str, node: Node) -> bool:
    """Whether a table in JSON is capgraph's. Judge by its keys, since another product may use the same name."""
    fields = (CAPGRAPH.field(f"{name}.{key}") for key, _ in node.entries)
    return any(_is_ours(each) and not each.closed for each in fields if each)


def _report_misplaced(setting: Setting) -> None:
    """In TOML a line belongs to the table above it, so a `deny = [...]` appended to a file denies nothing."""
    table, file = setting.field.key, setting.file
    if table in ("agents", "mcp") and not setting.node.is_table and (home := CAPGRAPH.misplaced(setting.name, file)):
        message = f"`{table}.{setting.name}` means nothing here"
        file.report(home.level, message, setting.node.line, f"move it to `{home.key}`")
        return
    entries = [(setting.name, setting.node), *setting.node.entries]
    if (table, setting.name) == ("mcp", "servers"):  # [mcp.servers.NAME] is one level deeper
        entries += [entry for _, server in setting.node.entries for entry in server.entries]
    for key, node in entries:
        if key in ("deny", "ask") and isinstance(node.value, list):
            message = f"`{key}` stands under [{table}], where it is no permission list"
            file.report("error", message, node.line, "move it under [permissions]")
