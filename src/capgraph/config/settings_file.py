"""What a settings file can say: `core.settings.Settings`, and the keys that only the loader reads."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Struct, ValidationError, convert, field
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.files import ConfigFile
from capgraph.config.readers import Reader, boolean, command_pattern, expression_of, rule_of
from capgraph.config.rules import also_meant, read_rule, report_misspelt
from capgraph.config.schema import Field, Schema, Setting, declared_fields, read_field
from capgraph.config.servers import ServerPattern, server_pattern, server_patterns
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.keys import Key
from capgraph.core.settings import Abilities, Settings


def _disable(node: Node, file: ConfigFile) -> bool:
    return str(node.value).strip().lower() in ("disable", "disabled") or boolean(node, file)


def _search_mode(node: Node, file: ConfigFile) -> str:
    if readers.text(node, file).strip().lower().partition(":")[0] == "auto":
        auto_threshold(node, file)
        return "auto"
    try:
        return "on" if boolean(node, file) else "off"
    except Malformed:
        raise readers.mismatch(node, "on, off, auto or auto:N") from None


def auto_threshold(node: Node, file: ConfigFile) -> float | None:
    """The N of a search mode that is given as `auto:N`."""
    _, colon, percent = readers.text(node, file).partition(":")
    return _percentage(Node(percent, node.line), file) if colon else None


def _percentage(node: Node, file: ConfigFile) -> float:
    number = readers.text(node, file).strip().removesuffix("%")
    if not (number.replace(".", "", 1).isdecimal() and float(number) <= 100):
        raise readers.mismatch(node, "a percentage from 0 to 100")
    return float(number)


def _abilities(node: Node, file: ConfigFile) -> dict[str, Any]:
    abilities = {setting.field.key: setting.value for setting in _ABILITIES.read(node, file)}
    try:
        convert(abilities if node.is_table else node.plain(), Abilities)
    except ValidationError as error:
        raise Malformed(str(error), node.line, "see [model] in docs/reference.md") from None
    return abilities


def _limit(node: Node, file: ConfigFile) -> float:
    return 0 if node.value == 0 and node.value is not False else readers.number(node, file)


def _kept_tools(node: Node, file: ConfigFile) -> frozenset[str]:
    names = readers.names(node, file)
    report_misspelt(names, node.line, file)
    return frozenset(names)


def _banned_tools(node: Node, file: ConfigFile) -> frozenset[str]:
    """A misspelt built-in is banned under its right name too."""
    names = readers.names(node, file)
    return frozenset((*names, *report_misspelt(names, node.line, file)))


def _sandbox_path(node: Node, file: ConfigFile) -> str | None:
    """In the user's `settings.json` a relative path starts at that file's folder, as it does for Claude Code."""
    is_users = file.scope == "user" and not file.is_toml and not str(node.value).lstrip().startswith(("$", "%"))
    return readers.path(node, file, file.base if is_users else None)


def _credential(key: str, read: Reader) -> Reader:
    """`{"path": ..., "mode": ...}` as well as plain text. Masking a credential is done by hiding it."""
    return lambda node, file: read(node.get(key) or node, file)


def _locked_kinds(node: Node, file: ConfigFile) -> frozenset[str]:
    everything = ("skills", "agents", "hooks", "mcp")
    if isinstance(node.value, list):
        return frozenset(readers.one_of(*everything)(item, file) for item in node.value)
    return frozenset(everything if boolean(node, file) else ())


def _unsupported(key: str, instead: str) -> Field:
    """A setting of Claude Code's that its author should know has no effect here."""

    def read(node: Node, file: ConfigFile) -> None:
        if node.value:
            raise Malformed("capgraph does not follow this setting", node.line, instead)

    return Field(key, read)


def _managed_lock(help: str, also: str) -> Key:
    return Key(help, "off", also=also, sticky=True, managed_only=True)


READERS: Mapping[str, Reader] = {
    "abilities": _abilities,
    "allow rule": rule_of("allow"),
    "amount": expression_of("amount"),
    "ask rule": rule_of("ask"),
    "banned": _banned_tools,
    "command": command_pattern,
    "condition": expression_of("condition"),
    "credential": _credential("path", _sandbox_path),
    "deny rule": rule_of("deny"),
    "disable": _disable,
    "folder": readers.path,
    "kept": _kept_tools,
    "path": _sandbox_path,
    "limit": _limit,
    "percentage": _percentage,
    "rule": lambda node, file: read_rule(readers.text(node, file), node.line, file),
    "search mode": _search_mode,
    "table": readers.table,
    "text": readers.text,
    "variable": _credential("name", readers.word),
}
"""What a declaration's `read` can name."""


class LoaderKeys(Struct, frozen=True, kw_only=True):
    """What the loader turns into servers, agents and hooks, and what says which of those count."""

    mcp: Annotated[Mapping[str, Node], Key("An MCP server.", also="mcpServers mcp_servers")] = field(
        default_factory=dict
    )
    agents: Annotated[Mapping[str, Node], Key("An agent.", strict=True)] = field(default_factory=dict)
    hooks: Annotated[Mapping[str, Node], Key("The hooks of one event.", strict=True)] = field(default_factory=dict)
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
    env: Annotated[Mapping[str, str], Key("A variable for servers' entries to use.", "changed", read="text")] = field(
        default_factory=dict
    )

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


_ABILITIES = Schema(
    (Field(name, readers.anything, attributes=(name,)) for name in Abilities.__struct_fields__), unknown="warning"
)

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

SETTINGS = Schema(declared_fields(Settings, READERS))
"""The settings whose values a `Config` holds."""

_EVERY = (*SETTINGS.fields, *declared_fields(LoaderKeys, READERS), *_UNSUPPORTED)
_OURS = {"agents"} | {each.key for each in SETTINGS.fields if each.attributes[0] not in ("permissions", "sandbox")}

CLAUDE_CODE = Schema((each for each in _EVERY if each.key not in _OURS), foreign=_CLAUDE_CODE_ONLY, strict=True)
"""A `settings.json`. Other products use the names of our own tables there, for other things."""

CAPGRAPH = Schema(_EVERY, foreign=_CLAUDE_CODE_ONLY, strict=True, unknown="warning")

VARIABLES = {
    "ENABLE_TOOL_SEARCH": CAPGRAPH["tool_search.mode"],
    "MCP_TIMEOUT": Field("connect_timeout", readers.milliseconds),
    "MCP_TOOL_TIMEOUT": Field("call_timeout", readers.milliseconds),
}
"""Environment variables that are settings, in the process's environment and in `env` alike."""


def read_settings(table: Node, file: ConfigFile) -> Iterator[Setting]:
    for setting in _read_toml(table, file) if file.is_toml else _read_json(table, file):
        key = setting.field.key
        if key == "env" and setting.name in VARIABLES:
            yield from read_field(VARIABLES[setting.name], setting.name, setting.node, file)
            continue
        yield setting
        if key in ("permissions.deny", "permissions.ask") and setting.value.tool != "Bash":  # most rules, and no typo
            with file.reporting("error", f"`{key}`"):
                yield from (replace(setting, value=rule) for rule in also_meant(setting.value, file, sparing=True))
        elif key == "rules" and not setting.value.grants:
            with file.reporting("error", "`rules`"):
                for rule in also_meant(setting.value.rule, file, sparing=True):
                    yield replace(setting, value=replace(setting.value, **{setting.value.verdict: rule}))


def _read_json(table: Node, file: ConfigFile) -> Iterator[Setting]:
    ours = tuple(entry for entry in table.entries if _is_our_table(*entry))
    theirs = tuple(entry for entry in table.entries if not _is_our_table(*entry))
    yield from CLAUDE_CODE.read(Node(theirs, table.line), file)
    yield from CAPGRAPH.read(Node(ours, table.line), file)


def _is_our_table(name: str, node: Node) -> bool:
    """Go by the keys inside the table, since another product may use the same name."""
    fields = (CAPGRAPH.field(f"{name}.{key}") for key, _ in node.entries)
    return any(each.key in _OURS and not each.closed for each in fields if each)


def _read_toml(table: Node, file: ConfigFile) -> Iterator[Setting]:
    for setting in CAPGRAPH.read(table, file):
        if setting.field.each == "entry":
            _report_swallowed(setting)
        yield setting


def _report_swallowed(setting: Setting) -> None:
    """In TOML a line belongs to the table above it, so `deny = [...]` added at the end of a file goes astray."""
    table, file = setting.field.key, setting.file
    if table in ("agents", "mcp") and not setting.node.is_table and (home := CAPGRAPH.home_of(setting.name, file)):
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
