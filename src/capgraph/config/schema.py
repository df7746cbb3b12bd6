"""Every setting: its spellings, its kind, and whether a project needs trust to change it."""

from collections.abc import Iterator
from typing import Any, get_args

from msgspec import ValidationError, convert
from msgspec.structs import replace

from capgraph.config import kinds
from capgraph.config.admission import server_patterns
from capgraph.config.fields import Field, Reader, Schema, Setting, read_field
from capgraph.config.files import ConfigFile
from capgraph.config.kinds import always, boolean, changed, count, raised, subtree, turned_off, turned_on, word
from capgraph.config.rules import command_pattern, rule_of
from capgraph.config.slips import also_meant, report_misspelt
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.settings import FLAGS, Abilities, Limits, ProviderName, Roles, SandboxSettings


def _disable(node: Node, file: ConfigFile) -> bool:
    return str(node.value).strip().lower() in ("disable", "disabled") or boolean(node, file)


def _search_mode(node: Node, file: ConfigFile) -> tuple[str, float | None]:
    """The mode, and the threshold if it is given as `auto:N`."""
    mode, colon, percent = kinds.text(node, file).strip().lower().partition(":")
    if mode == "auto":
        return mode, _percentage(Node(percent, node.line), file) if colon else None
    try:
        return "on" if boolean(node, file) else "off", None
    except Malformed:
        raise kinds.mismatch(node, "on, off, auto or auto:N") from None


def _percentage(node: Node, file: ConfigFile) -> float:
    number = kinds.text(node, file).strip().removesuffix("%")
    if not (number.replace(".", "", 1).isdecimal() and float(number) <= 100):
        raise kinds.mismatch(node, "a percentage from 0 to 100")
    return float(number)


def _abilities(node: Node, file: ConfigFile) -> dict[str, Any]:
    abilities = {setting.field.key: setting.value for setting in _ABILITIES.read(node, file)}
    try:
        convert(abilities if node.is_table else node.plain(), Abilities)
    except ValidationError as error:
        raise Malformed(str(error), node.line, "see [model] in docs/configuration.md") from None
    return abilities


def _kept_tools(node: Node, file: ConfigFile) -> frozenset[str]:
    names = kinds.names(node, file)
    report_misspelt(names, node.line, file)
    return frozenset(names)


def _banned_tools(node: Node, file: ConfigFile) -> frozenset[str]:
    """A misspelt built-in is banned under its right name too."""
    names = kinds.names(node, file)
    return frozenset((*names, *report_misspelt(names, node.line, file)))


def _credential(key: str, read: Reader) -> Reader:
    """`{"path": ..., "mode": ...}` as well as plain text. Masking a credential is done by hiding it."""
    return lambda node, file: read(node.get(key) or node, file)


def _locked_kinds(node: Node, file: ConfigFile) -> tuple[str, ...]:
    everything = ("skills", "agents", "hooks", "mcp")
    if isinstance(node.value, list):
        return tuple(kinds.one_of(*everything)(item, file) for item in node.value)
    return everything if boolean(node, file) else ()


def _not_followed(key: str, instead: str) -> Field:
    """A setting of Claude Code's that its author should know has no effect here."""

    def read(node: Node, file: ConfigFile) -> None:
        if node.value:
            raise Malformed("capgraph does not follow this setting", node.line, instead)

    return Field(key, read, suggested=False)


def _grant(key: str, read: Reader, also: str = "") -> Field:
    """A list, each item of which allows more."""
    return Field(key, read, also, each="item", loosens=always)


def _guard(key: str, read: Reader, also: str = "") -> Field:
    """A list, each item of which allows less."""
    return Field(key, read, also, each="item", guards=True)


def _lock(key: str, also: str = "", *, read: Reader = boolean, managed_only: bool = False) -> Field:
    """A restriction that any file can switch on, and none off."""
    return Field(key, read, also, guards=True, sticky=True, managed_only=managed_only)


_ABILITIES = Schema((Field(name, kinds.anything) for name in Abilities.__struct_fields__), unknown="warning")

_PERMISSIONS = (
    _grant("permissions.allow", rule_of("allow")),
    _guard("permissions.ask", rule_of("ask")),
    _guard("permissions.deny", rule_of("deny"), "disallowedTools permissions.disallowedTools"),
    Field("permissions.default_mode", kinds.mode, "permissions.mode", guards=True, loosens=kinds.looser_mode),
    _grant("permissions.additional_directories", kinds.path),
    _lock("permissions.disable_bypass", "permissions.disableBypassPermissionsMode", read=_disable),
    _lock("permissions.block_reads_outside", "permissions.blockReadsOutsideWorkingDirectories"),
    _lock("permissions.block_writes_outside", "permissions.blockWritesOutsideWorkingDirectories"),
    _not_followed("ignorePatterns", "deny each with a rule such as Read(build/**)"),
    _lock("permissions.never_prompt", "permissions.denyInsteadOfPrompting"),
)

_SANDBOX = (
    Field("sandbox.enabled", boolean, "sandbox", guards=True, loosens=turned_off),
    Field("sandbox.backend", kinds.one_of("auto", "bubblewrap", "landlock", "seatbelt"), loosens=changed),
    Field("sandbox.accept_weaker", boolean, "sandbox.enableWeakerNestedSandbox", guards=True, loosens=turned_on),
    Field("sandbox.auto_allow", boolean, "sandbox.autoAllowBashIfSandboxed", guards=True, loosens=turned_on),
    Field("sandbox.allow_unsandboxed", boolean, "sandbox.allowUnsandboxedCommands", guards=True, loosens=turned_on),
    _grant("sandbox.excluded_commands", command_pattern),
    _grant("sandbox.allow_write", kinds.path, "sandbox.filesystem.allowWrite"),
    _guard("sandbox.deny_write", kinds.path, "sandbox.filesystem.denyWrite"),
    _grant("sandbox.allow_read", kinds.path, "sandbox.filesystem.allowRead"),
    _guard(
        "sandbox.deny_read", _credential("path", kinds.path), "sandbox.filesystem.denyRead sandbox.credentials.files"
    ),
    _grant("sandbox.allowed_domains", word, "sandbox.network.allowedDomains"),
    _guard("sandbox.denied_domains", word, "sandbox.network.deniedDomains"),
    _lock("sandbox.strict_allowlist", "sandbox.network.strictAllowlist"),
    _grant("sandbox.allow_unix_sockets", kinds.path, "sandbox.network.allowUnixSockets"),
    Field("sandbox.allow_all_unix_sockets", boolean, "sandbox.network.allowAllUnixSockets", loosens=turned_on),
    Field("sandbox.allow_local_binding", boolean, "sandbox.network.allowLocalBinding", loosens=turned_on),
    _guard("sandbox.hidden_env", _credential("name", word), "sandbox.credentials.envVars"),
    _grant("sandbox.pass_env", word),
    _not_followed("sandbox.filesystem.disabled", "list the folders in sandbox.allow_write"),
    _not_followed("sandbox.network.httpProxyPort", "list the hosts in sandbox.allowed_domains"),
    _not_followed("sandbox.network.socksProxyPort", "list the hosts in sandbox.allowed_domains"),
)

_SERVERS_AND_HOOKS = (
    Field("mcp", subtree, "mcpServers mcp_servers", each="entry"),
    Field("allowed_mcp_servers", server_patterns, guards=True, loosens=kinds.widened),
    Field("denied_mcp_servers", server_patterns, guards=True),
    _guard("disabled_mcp_servers", word, "disabledMcpjsonServers"),
    Field("hooks", subtree, each="entry", guards=True),
    Field("disable_all_hooks", boolean, loosens=turned_on),
    Field("env", kinds.text, each="entry", loosens=always),
)

_MANAGED = (
    _lock("managed_rules_only", "allowManagedPermissionRulesOnly", managed_only=True),
    _lock("managed_hooks_only", "allowManagedHooksOnly", managed_only=True),
    _lock("managed_servers_only", "allowManagedMcpServersOnly", managed_only=True),
    _lock("managed_domains_only", "sandbox.network.allowManagedDomainsOnly", managed_only=True),
    Field("strictPluginOnlyCustomization", _locked_kinds, guards=True, managed_only=True),
)

_SEARCH_MODE = Field("tool_search.mode", _search_mode, "tool_search tool_search.enabled")

_OURS = (
    Field("agents", subtree, each="entry", guards=True),
    _SEARCH_MODE,
    Field("tool_search.threshold", _percentage),
    Field("tool_search.dispatch", boolean),
    Field("tool_search.announce_tokens", count),
    Field("tool_search.semantic", boolean),
    Field("tool_search.embedding_model", word, loosens=changed),
    Field("roles.subagent_banned", _banned_tools, "roles.subagent.banned", guards=True, loosens=kinds.narrowed),
    Field("roles.background_allowed", _kept_tools, "roles.background.allowed", guards=True, loosens=kinds.widened),
    Field("roles.teammate_extra", _kept_tools, "roles.teammate.extra", guards=True, loosens=kinds.widened),
    Field("roles.confine_children", boolean, guards=True, loosens=turned_off),
    Field("roles.filter_agent_mcp", boolean, guards=True, loosens=turned_off),
    *(Field(f"flags.{name}", boolean) for name in FLAGS),
    *(
        Field(f"limits.{name}", count, f"limits.max_{name}", guards=True, loosens=raised)
        for name in Limits.__struct_fields__
    ),
    _lock("trust.strict"),
    Field("model.provider", kinds.one_of(*get_args(ProviderName)), loosens=changed),
    Field("model.id", word, "model model.name"),
    Field("model.base_url", word, loosens=changed),
    Field("model.api_key_env", word, loosens=changed),
    Field("model.aliases", word, each="entry"),
    Field("model.abilities", _abilities, each="entry"),
    Field("model.extra_body", kinds.anything, each="entry", loosens=always),
    Field("programs", kinds.table, each="entry", guards=True, loosens=always),
    Field("audit.enabled", boolean, "audit", guards=True, loosens=turned_off),
    Field("gateway", kinds.anything, each="entry", guards=True, loosens=always),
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

_SHARED = (*_PERMISSIONS, *_SANDBOX, *_SERVERS_AND_HOOKS, *_MANAGED)

CLAUDE_CODE = Schema(_SHARED, foreign=_CLAUDE_CODE_ONLY, strict=True)
"""A `settings.json`. Other products use the names of our own tables there, for other things."""

CAPGRAPH = Schema((*_SHARED, *_OURS), foreign=_CLAUDE_CODE_ONLY, strict=True, unknown="warning")

VARIABLES = {
    "ENABLE_TOOL_SEARCH": _SEARCH_MODE,
    "MCP_TIMEOUT": Field("connect_timeout", kinds.milliseconds),
    "MCP_TOOL_TIMEOUT": Field("call_timeout", kinds.milliseconds),
}
"""Environment variables that are settings, in the process's environment and in `env` alike."""

DEFAULTS: dict[str, Any] = {"audit.enabled": True} | {
    f"{section}.{name}": getattr(values, name)
    for section, values in (("sandbox", SandboxSettings()), ("roles", Roles()), ("limits", Limits()))
    for name in values.__struct_fields__
}
"""What is in force until a file says otherwise, for the fields where loosening is a matter of comparison."""


def read_settings(table: Node, file: ConfigFile) -> Iterator[Setting]:
    for setting in _read_toml(table, file) if file.is_toml else _read_json(table, file):
        key = setting.field.key
        if key == "env" and setting.name in VARIABLES:
            yield from read_field(VARIABLES[setting.name], setting.name, setting.node, file)
            continue
        yield setting
        if key in ("permissions.deny", "permissions.ask") and setting.value.tool != "Bash":  # most rules, and no slip
            with file.reporting("error", f"`{key}`"):
                yield from (replace(setting, value=rule) for rule in also_meant(setting.value, file, sparing=True))


def _read_json(table: Node, file: ConfigFile) -> Iterator[Setting]:
    ours = tuple(entry for entry in table.entries if _is_our_table(*entry))
    theirs = tuple(entry for entry in table.entries if not _is_our_table(*entry))
    yield from CLAUDE_CODE.read(Node(theirs, table.line), file)
    yield from CAPGRAPH.read(Node(ours, table.line), file)


def _is_our_table(name: str, node: Node) -> bool:
    """It goes by the keys inside, since the name alone may be another product's."""
    fields = (CAPGRAPH.field(f"{name}.{key}") for key, _ in node.entries)
    return any(field in _OURS for field in fields if field)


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
