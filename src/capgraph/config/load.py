"""From a project folder to a `Config`: read every scope, hold back what waits for trust, and add up the rest."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from msgspec import field
from msgspec.structs import asdict, replace

from capgraph.config.agents import AgentBuilder
from capgraph.config.files import Place
from capgraph.config.hooks import read_hooks
from capgraph.config.managed import Locks
from capgraph.config.merge import Merged
from capgraph.config.readers import auto_threshold
from capgraph.config.schema import Setting
from capgraph.config.scopes import MANAGED_FOLDERS, PROJECT_FILE, SNAPSHOT_FILE, Overrides, Scopes
from capgraph.config.servers import ServerBuilder, session_servers
from capgraph.config.settings_file import CAPGRAPH, SETTINGS
from capgraph.config.syntax.nodes import Node
from capgraph.config.trust import Trust, TrustGate, trust_store
from capgraph.config.variables import referenced
from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic, Source
from capgraph.core.rules import Mode, stricter_mode
from capgraph.core.settings import Hook, SandboxSettings, SearchSettings, ServerConfig, Settings
from capgraph.core.tables import ToolTraits
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy, described_name
from capgraph.policy.rules.matcher import RuleError
from capgraph.sandbox.state import clear_unverified, running_commands, unverified_files
from capgraph.shell.programs.entries import check_programs
from capgraph.system.files import LocalFiles
from capgraph.system.folders import project_folder, this_platform, user_folder
from capgraph.undo.coverage import Coverage

__all__ = ["Config", "Overrides", "configure", "load_config", "load_project_alone"]

_NO_OVERRIDES = Overrides()
_MAX_LOADS = 3


class Config(Settings, frozen=True, kw_only=True):
    """The settings in force, with the policy, servers, agents and hooks made from them."""

    workspace: Workspace
    trust: Trust
    policy: Policy = field(default_factory=Policy)
    mode: Mode = "default"
    managed_rules_only: bool = False
    """Managed settings admit no allow rule but their own: none from code, and none remembered."""
    agents: Mapping[str, AgentDefinition] = {}
    servers: tuple[ServerConfig, ...] = ()
    hooks: tuple[Hook, ...] = ()
    sources: Mapping[str, Source] = {}
    """Where each key that a file gives was last set."""
    snapshot: str | None = None
    """The path of the project's snapshot, which is read only when a server is needed."""
    diagnostics: tuple[Diagnostic, ...] = ()
    files: tuple[str, ...] = ()
    """Every file and folder that was consulted, present or not. A change to one calls for a new load."""

    @property
    def flags(self) -> frozenset[str]:
        """The features that are on."""
        return frozenset(name for name, on in asdict(self.features).items() if on)

    @property
    def store_url(self) -> str | None:
        """Raises `CapgraphError` if the URL is to come from a variable that is not set."""
        variable = self.store.url_env
        if variable and not os.environ.get(variable):
            raise CapgraphError(f"`store.url_env` names {variable}, which is not set. Export the URL in it.")
        return os.environ[variable] if variable else self.store.url

    @classmethod
    def empty(cls, root: str | os.PathLike[str]) -> Self:
        """The defaults, with no file read."""
        place = Place.of(root)
        return cls(workspace=_workspace(place, Settings()), trust=Trust(place.root))

    def require_sound(self) -> Self:
        """Raises `ConfigError` if a fault could make a decision more lenient than the files' authors meant."""
        if errors := [found for found in self.diagnostics if found.level == "error"]:
            raise ConfigError(errors)
        return self


def configure(
    root: str, overrides: Overrides, *, trust: bool = False, sound: bool = True, agent_files: bool = True
) -> Config:
    """Load the configuration to act on: `load_config`, after quarantining any file that a sandboxed command planted.

    With `sound`, a configuration that is too broken to decide by raises `ConfigError`.
    """
    notes = _quarantine_planted_files()
    for _ in range(_MAX_LOADS):
        unverified = unverified_files(root)
        trusted = True if trust and not unverified else None
        # An unverified file is cleared only once no claim is pending, so every claim must be read.
        config = load_config(root, overrides, trusted=trusted, agent_files=agent_files or bool(unverified))
        if planted := _quarantine_planted_files():  # a running command may have made a file during the load
            notes += planted
            continue
        if unverified and config.trust.pending:
            message = f"{unverified[0]} appeared while a sandboxed command ran, so the project must be trusted afresh"
            notes.append(Diagnostic("warning", message, remedy="check it, and run `capgraph trust`"))
        elif unverified and not running_commands():
            clear_unverified(root)
        config = replace(config, diagnostics=(*notes, *config.diagnostics))
        return config.require_sound() if sound else config
    raise CapgraphError(f"A sandboxed command keeps creating protected files. End it, and try again. {notes[-1]}")


def _quarantine_planted_files() -> list[Diagnostic]:
    if not running_commands():
        return []
    from capgraph.sandbox.quarantine import sweep  # a dozen modules, and most loads find no command running

    return sweep()


def load_config(
    root: str | os.PathLike[str],
    overrides: Overrides = _NO_OVERRIDES,
    *,
    trusted: bool | None = None,
    agent_files: bool = True,
    managed_folder: str | None = None,
) -> Config:
    """Never raises for a bad file: see `Config.diagnostics` and `Config.require_sound`.

    `trusted` is True to trust the project for this load, False to trust nothing of it, and None to go by what the
    user has approved. Without `agent_files` no agent's Markdown file is read: use that only to judge a call that
    concerns no agent.
    """
    scopes = Scopes(Place.of(root), agent_files=agent_files)
    scopes.read_all(overrides, managed_folder or MANAGED_FOLDERS[this_platform()])
    return _config_of(scopes, trusted, os.environ)


def load_project_alone(root: str | os.PathLike[str]) -> tuple[Config, Scopes]:
    """The files inside `root` and no others, as if trusted and with no variable set. Also gives them as written."""
    scopes = Scopes(Place.of(root))
    scopes.read_project(upwards=False)
    return _config_of(scopes, True, {}), scopes


def _config_of(scopes: Scopes, trusted: bool | None, environment: Mapping[str, str]) -> Config:
    snapshot = os.path.join(scopes.place.root, SNAPSHOT_FILE)
    scopes.consulted.append(snapshot)

    gate, locks = TrustGate(scopes.place.root, _approved(scopes, trusted)), Locks(scopes)
    merged = Merged(gate, CAPGRAPH)
    merged.add(filter(locks.admits, _settings_to_merge(scopes)))

    builder = ServerBuilder(merged, gate, environment)
    servers = session_servers(scopes.servers, builder, locks.servers)
    hook_scopes = locks.hook_scopes(merged)
    hooks = read_hooks((setting for setting in merged.all("hooks") if setting.file.scope in hook_scopes), gate)
    agents = AgentBuilder(
        gate=gate,
        servers=builder,
        session_servers={server.name for server in servers},
        mode=_mode_without_trust(merged),
        servers_barred=locks.agent_servers,
        hook_scopes=hook_scopes,
    ).build_all(filter(locks.admits_agent, scopes.agents))
    settings = _settings(merged, scopes)
    policy = _policy(settings, merged, scopes)

    gate.upgrade()
    trust = Trust(scopes.place.root, tuple(gate.claims), strict=locks.agent_servers is not None)
    return Config(
        **asdict(settings),
        workspace=_workspace(scopes.place, settings, _also_protected(scopes)),
        trust=trust,
        policy=policy,
        mode=policy.mode or "default",
        managed_rules_only=locks.rules is not None,
        agents=agents,
        servers=servers,
        hooks=hooks,
        sources={key: source for key, source in merged.sources.items() if SETTINGS.field(key)},
        snapshot=snapshot,
        diagnostics=tuple(dict.fromkeys([*scopes.diagnostics, *trust.notes()])),
        files=tuple(dict.fromkeys(scopes.consulted)),
    )


def _approved(scopes: Scopes, trusted: bool | None) -> frozenset[str] | None:
    """The digests of the approved claims, or None if every claim is approved."""
    if trusted is not None:
        return None if trusted else frozenset()
    store = trust_store(scopes.place.root)
    scopes.consulted.append(store.path)
    with scopes.file(store.path, "user").reporting("warning", "nothing in the project is trusted"):
        return frozenset(store.read())
    return frozenset()


def _settings_to_merge(scopes: Scopes) -> Iterator[Setting]:
    """The settings that were read, plus any implied `auto_allow`, less the `env` entries that nothing refers to."""
    used: set[str] = set()
    if any(setting.field.key == "env" for setting in scopes.settings):
        tables = [*(entry.node for entry in scopes.servers), *(draft.table for draft in scopes.agents)]
        used = referenced(str([table.plain() for table in tables]))
    yield from _implied_auto_allow(scopes.settings)
    relevant = (setting for setting in scopes.settings if setting.field.key != "env" or setting.name in used)
    # Merge a project's `allowed_mcp_servers` last: the lists add up, so it may widen the list of any other scope.
    yield from sorted(relevant, key=_is_projects_server_list)


def _is_projects_server_list(setting: Setting) -> bool:
    return setting.field.key == "allowed_mcp_servers" and setting.file.needs_trust


def _implied_auto_allow(settings: list[Setting]) -> Iterator[Setting]:
    """Make `auto_allow` wait for trust when only the project turns the sandbox on.

    `auto_allow` is on by default, so enabling the sandbox would let an untrusted project run commands unasked. Set it
    off, which needs no trust, and then on, which does. Commands are confined either way.
    """
    enabling = [setting for setting in settings if setting.field.key == "sandbox.enabled" and setting.value]
    auto_allow = CAPGRAPH["sandbox.auto_allow"]
    if enabling and all(setting.file.needs_trust for setting in enabling):
        line, file = enabling[0].node.line, enabling[0].file
        yield Setting(auto_allow, False, Node(False, line), file)
        if not any(setting.field.key == auto_allow.key for setting in settings):
            yield Setting(auto_allow, True, Node(True, line), file)


def _settings(merged: Merged, scopes: Scopes) -> Settings:
    """The declared settings, with the few values that take more than adding up the files."""
    given = merged.build(Settings)
    return replace(
        given,
        permissions=replace(given.permissions, default_mode=_mode(merged)),
        sandbox=_sandbox(given.sandbox, merged, scopes),
        search=_search(given.search, merged),
        programs=_programs(merged),
    )


def _mode(merged: Merged) -> Mode | None:
    """The mode that was asked for, if any. `defaultMode` is only a default, so `--mode` beats a managed one too."""
    asked = sorted(merged.all("permissions.default_mode"), key=lambda setting: setting.file.path == "--mode")
    barred_at = merged.sources.get("permissions.disable_bypass")
    for setting in reversed(asked):
        if setting.value != "bypassPermissions" or not barred_at:
            mode: Mode = setting.value
            return mode
        message = f"bypassPermissions is disabled ({barred_at}), so this is ignored"
        setting.file.report("warning", message, setting.node.line, "choose another mode")
    return None


def _mode_without_trust(merged: Merged) -> Mode:
    """The loosest mode that a project's agent may choose without trust. `--mode` is for one run, and lifts nothing."""
    in_files = [setting.value for setting in merged.all("permissions.default_mode") if setting.file.scope != "cli"]
    return stricter_mode("default", *in_files[-1:])


def _sandbox(given: SandboxSettings, merged: Merged, scopes: Scopes) -> SandboxSettings:
    sources = tuple(
        (name, setting.value, setting.source)
        for name in given.__struct_fields__
        for setting in merged.all(f"sandbox.{name}")
        if setting.field.each and isinstance(setting.value, str)
    )
    # Hide each variable that any file names as an API key, even a file that is overridden or waits for trust.
    keys = [setting.value for setting in scopes.settings if setting.field.key == "model.api_key_env"]
    return replace(
        given,
        hidden_env=tuple(dict.fromkeys([*given.hidden_env, *keys])),
        strict_allowlist=given.strict_allowlist or merged.get("managed_domains_only"),
        source=merged.sources.get("sandbox.enabled"),
        sources=sources,
    )


def _search(given: SearchSettings, merged: Merged) -> SearchSettings:
    """A mode written as `auto:N` also sets the threshold."""
    for mode in merged.all("tool_search.mode")[-1:]:
        threshold = auto_threshold(mode.node, mode.file)
        return replace(given, threshold=given.threshold if threshold is None else threshold, source=mode.source)
    return given


def _programs(merged: Merged) -> dict[str, Any]:
    """The valid `[programs]` entries. A fault is an error, because a misread program might get past a deny rule."""
    by_name = {setting.name: setting for setting in merged.all("programs")}
    programs = {name: setting.value for name, setting in by_name.items()}
    for name, problem in check_programs(programs):
        setting = by_name[name]
        setting.file.report("error", f"`programs.{name}`: {problem}", setting.node.line, "mend or remove the table")
        programs.pop(name, None)
    return programs


def _policy(settings: Settings, merged: Merged, scopes: Scopes) -> Policy:
    permissions, flow, sandbox = asdict(settings.permissions), settings.flow, settings.sandbox
    del permissions["additional_directories"]  # the workspace has these
    # A host that the sandbox admits by name is a trusted destination, as a host in a domain rule is.
    hosts = (host for host in sandbox.allowed_domains if sandbox.enabled and flow.enabled and host.strip("*."))
    destinations = (*flow.trusted_destinations, *hosts)
    return Policy(
        mode=permissions.pop("default_mode"),
        **permissions,
        rules=settings.rules,
        quotas=settings.quotas,
        tools=_descriptions(merged, scopes),
        flow=replace(flow, trusted_destinations=destinations, source=merged.sources.get("flow.enabled")),
    )


def _descriptions(merged: Merged, scopes: Scopes) -> list[tuple[str, ToolTraits]]:
    """The `[tools]` entries of every file add up. An entry that waits for trust can still restrict."""
    admitted, described = set(map(id, merged.all("tools"))), []
    for setting in (each for each in scopes.settings if each.field.key == "tools"):
        try:
            described.append((described_name(setting.name), replace(setting.value, trusted=id(setting) in admitted)))
        except RuleError as error:
            setting.file.report("error", f"`tools`: {error}", setting.node.line, error.remedy)
    return described


def _also_protected(scopes: Scopes) -> list[str]:
    """Configuration that no default protection knows by name: files given by option, and the targets of links."""
    present = [path for path in scopes.consulted if os.path.lexists(path)]
    return [*scopes.named, *(real for path in present if (real := os.path.realpath(path)) != path)]


def _workspace(place: Place, settings: Settings, protected: Sequence[str] = ()) -> Workspace:
    ours = [os.path.join(place.root, name) for name in (PROJECT_FILE, SNAPSHOT_FILE)]
    folders = [user_folder("config"), user_folder("state"), user_folder("cache")]
    return Workspace(
        root=place.root,
        home=place.home,
        files=LocalFiles(),
        extra=settings.permissions.additional_directories,
        protected=tuple(dict.fromkeys([*ours, *protected, *folders])),
        readable=(project_folder(place.root, "results"),),
        passed_env=settings.sandbox.pass_env,
        unsaved=partial(_unsaved, place) if settings.undo else None,
    )


def _unsaved(place: Place, path: str, removed: bool) -> Iterator[tuple[str, str]]:
    coverage = Coverage(place.root, place.home)
    return coverage.unsaved(path) if removed else coverage.too_large(path)
