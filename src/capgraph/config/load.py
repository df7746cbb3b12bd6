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
from capgraph.config.schema import Setting
from capgraph.config.scopes import MANAGED_FOLDERS, PROJECT_FILE, SNAPSHOT_FILE, Overrides, Scopes
from capgraph.config.servers import ServerBuilder, session_servers
from capgraph.config.settings_file import CAPGRAPH, SETTINGS, auto_threshold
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
from capgraph.system.files import LocalFiles
from capgraph.system.folders import project_folder, this_platform, user_folder

__all__ = ["Config", "Overrides", "load_config"]

_NO_OVERRIDES = Overrides()


class Config(Settings, frozen=True, kw_only=True):
    """All that the files say and that is in force."""

    workspace: Workspace
    trust: Trust
    policy: Policy = field(default_factory=Policy)
    mode: Mode = "default"
    managed_rules_only: bool = False
    """Managed settings admit no allow rule but their own: none from code, and none remembered."""
    agents: Mapping[str, AgentDefinition] = field(default_factory=dict)
    servers: tuple[ServerConfig, ...] = ()
    hooks: tuple[Hook, ...] = ()
    sources: Mapping[str, Source] = field(default_factory=dict)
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
        """Raises `CapgraphError` if it is to come from a variable that is not set."""
        variable = self.store.url_env
        if variable and not os.environ.get(variable):
            raise CapgraphError(f"`store.url_env` names {variable}, which is not set. Export the URL in it.")
        return os.environ[variable] if variable else self.store.url

    @classmethod
    def empty(cls, root: str | os.PathLike[str]) -> Self:
        """The defaults, with no file read."""
        place = _place(root)
        return cls(workspace=_workspace(place), trust=Trust(place.root))

    def require_sound(self) -> Self:
        """Raises `ConfigError` if a fault could make a decision more lenient than the files' authors meant."""
        if errors := [found for found in self.diagnostics if found.level == "error"]:
            raise ConfigError(errors)
        return self


def load_config(
    root: str | os.PathLike[str],
    overrides: Overrides = _NO_OVERRIDES,
    *,
    trusted: bool | None = None,
    project_only: bool = False,
    environment: Mapping[str, str] = os.environ,
    managed_folder: str | None = None,
) -> Config:
    """Never raises for a bad file: see `Config.diagnostics` and `Config.require_sound`.

    `trusted` is True to trust the project for this load, False to trust nothing of it, and None to go by what the
    user has approved. `project_only` reads no settings but those inside `root` and the overrides. `environment`
    fills in the variables of servers' entries.
    """
    place = _place(root)
    scopes = _read_scopes(place, overrides, project_only, managed_folder or MANAGED_FOLDERS[this_platform()])
    snapshot = os.path.join(place.root, SNAPSHOT_FILE)
    scopes.consulted.append(snapshot)
    gate = TrustGate(place.root, _approved(scopes, trusted))
    locks = Locks(scopes)
    settings = Merged(gate, CAPGRAPH)
    settings.add(filter(locks.admits, _relevant(scopes)))
    builder = ServerBuilder(settings, gate, environment)
    servers = session_servers(scopes.servers, builder, locks.servers)
    hook_scopes = locks.hook_scopes(settings)
    hooks = read_hooks((setting for setting in settings.all("hooks") if setting.file.scope in hook_scopes), gate)
    agents = AgentBuilder(
        gate=gate,
        servers=builder,
        session_servers={server.name for server in servers},
        mode=_mode_without_trust(settings),
        servers_barred=locks.agent_servers,
        hook_scopes=hook_scopes,
    ).build_all(filter(locks.admits_agent, scopes.agents))
    given = settings.build(Settings)
    given = replace(
        given,
        permissions=replace(given.permissions, default_mode=_mode(settings)),
        sandbox=_sandbox(given.sandbox, settings, scopes),
        search=_search(given.search, settings),
        programs=_programs(settings),
    )
    domains = given.sandbox.allowed_domains if given.sandbox.enabled and given.flow.enabled else ()
    named = (*given.flow.trusted_destinations, *(each for each in domains if each.strip("*.")))  # as domain rules are
    tables = Policy(
        rules=given.rules,
        quotas=given.quotas,
        tools=_descriptions(settings, scopes),
        flow=replace(given.flow, trusted_destinations=named, source=settings.sources.get("flow.enabled")),
    )
    gate.upgrade()
    trust = Trust(place.root, tuple(gate.claims), strict=locks.agent_servers is not None)
    permissions = asdict(given.permissions)
    mode, directories = permissions.pop("default_mode"), permissions.pop("additional_directories")
    return Config(
        **asdict(given),
        workspace=replace(
            _workspace(place, directories, _also_protected(scopes), given.undo), passed_env=given.sandbox.pass_env
        ),
        trust=trust,
        policy=Policy(mode=mode, **permissions) | tables,
        mode=mode or "default",
        managed_rules_only=locks.rules is not None,
        agents=agents,
        servers=servers,
        hooks=hooks,
        sources={key: source for key, source in settings.sources.items() if SETTINGS.field(key)},
        snapshot=snapshot,
        diagnostics=tuple(dict.fromkeys([*scopes.diagnostics, *trust.notes()])),
        files=tuple(dict.fromkeys(scopes.consulted)),
    )


def _place(root: str | os.PathLike[str]) -> Place:
    return Place(os.path.realpath(root), os.path.realpath(os.path.expanduser("~")))


def _read_scopes(place: Place, overrides: Overrides, project_only: bool, managed_folder: str) -> Scopes:
    scopes = Scopes(place)
    if not os.path.isdir(place.root):
        scopes.file(place.root, "cli").report("error", "there is no such folder", None, "check the project's path")
    if not project_only:
        scopes.read_user()
    scopes.read_project(upwards=not project_only)
    if not project_only:
        scopes.read_private()
        scopes.read_approvals()
        scopes.read_variables()
    scopes.read_options(overrides)
    if not project_only:
        scopes.read_managed(managed_folder)
    return scopes


def _approved(scopes: Scopes, trusted: bool | None) -> frozenset[str] | None:
    """The digests of the claims that hold. None is all."""
    if trusted is not None:
        return None if trusted else frozenset()
    store = trust_store(scopes.place.root)
    scopes.consulted.append(store.path)
    with scopes.file(store.path, "user").reporting("warning", "nothing in the project is trusted"):
        return frozenset(store.read())
    return frozenset()


def _relevant(scopes: Scopes) -> Iterator[Setting]:
    """The settings, less the `env` entries that no server refers to, and with what a project's sandbox implies."""
    used: set[str] = set()
    if any(setting.field.key == "env" for setting in scopes.settings):
        tables = [*(entry.node for entry in scopes.servers), *(draft.table for draft in scopes.agents)]
        used = referenced(str([table.plain() for table in tables]))
    yield from _implied_auto_allow(scopes.settings)
    relevant = (setting for setting in scopes.settings if setting.field.key != "env" or setting.name in used)
    # Allow lists of servers add up, so a project's may widen one of any scope, and is judged after them all.
    yield from sorted(relevant, key=_is_projects_server_list)


def _is_projects_server_list(setting: Setting) -> bool:
    return setting.field.key == "allowed_mcp_servers" and setting.file.needs_trust


def _implied_auto_allow(settings: list[Setting]) -> Iterator[Setting]:
    """Switching the sandbox on confines commands, but also lets them run unasked. That half needs trust."""
    enabling = [setting for setting in settings if setting.field.key == "sandbox.enabled" and setting.value]
    auto_allow = CAPGRAPH["sandbox.auto_allow"]
    if enabling and all(setting.file.needs_trust for setting in enabling):
        line, file = enabling[0].node.line, enabling[0].file
        yield Setting(auto_allow, False, Node(False, line), file)
        if not any(setting.field is auto_allow for setting in settings):
            yield Setting(auto_allow, True, Node(True, line), file)


def _mode(settings: Merged) -> Mode | None:
    """The mode that was asked for, if any. `defaultMode` is only a default, so `--mode` beats a managed one too."""
    asked = sorted(settings.all("permissions.default_mode"), key=lambda setting: setting.file.path == "--mode")
    barred_at = settings.sources.get("permissions.disable_bypass")
    for setting in reversed(asked):
        if setting.value != "bypassPermissions" or not barred_at:
            mode: Mode = setting.value
            return mode
        message = f"bypassPermissions is disabled ({barred_at}), so this is ignored"
        setting.file.report("warning", message, setting.node.line, "choose another mode")
    return None


def _mode_without_trust(settings: Merged) -> Mode:
    in_files = [setting.value for setting in settings.all("permissions.default_mode") if setting.file.scope != "cli"]
    return stricter_mode("default", *in_files[-1:])


def _sandbox(given: SandboxSettings, settings: Merged, scopes: Scopes) -> SandboxSettings:
    sources = tuple(
        (name, setting.value, setting.source)
        for name in given.__struct_fields__
        for setting in settings.all(f"sandbox.{name}")
        if setting.field.each and isinstance(setting.value, str)
    )
    # A variable holds a key even if the file that says so is overridden, or waits for trust.
    keys = [setting.value for setting in scopes.settings if setting.field.key == "model.api_key_env"]
    return replace(
        given,
        hidden_env=tuple(dict.fromkeys([*given.hidden_env, *keys])),
        strict_allowlist=given.strict_allowlist or settings.get("managed_domains_only"),
        source=settings.sources.get("sandbox.enabled"),
        sources=sources,
    )


def _search(given: SearchSettings, settings: Merged) -> SearchSettings:
    for mode in settings.all("tool_search.mode")[-1:]:
        threshold = auto_threshold(mode.node, mode.file)
        return replace(given, threshold=given.threshold if threshold is None else threshold, source=mode.source)
    return given


def _programs(settings: Merged) -> dict[str, Any]:
    """A fault is an error: a program that we misunderstand might get past a deny."""
    by_name = {setting.name: setting for setting in settings.all("programs")}
    programs = {name: setting.value for name, setting in by_name.items()}
    if programs:
        from capgraph.shell.programs import check_programs

        for name, problem in check_programs(programs):
            setting = by_name[name]
            setting.file.report("error", f"`programs.{name}`: {problem}", setting.node.line, "mend or remove the table")
            programs.pop(name, None)
    return programs


def _descriptions(settings: Merged, scopes: Scopes) -> list[tuple[str, ToolTraits]]:
    """The `[tools]` entries of every file add up. An entry that waits for trust can still restrict."""
    admitted, described = set(map(id, settings.all("tools"))), []
    for setting in (each for each in scopes.settings if each.field.key == "tools"):
        try:
            described.append((described_name(setting.name), replace(setting.value, trusted=id(setting) in admitted)))
        except RuleError as error:
            setting.file.report("error", f"`tools`: {error}", setting.node.line, error.remedy)
    return described


def _also_protected(scopes: Scopes) -> list[str]:
    """What is configuration under a name that does not say so: files given by option, and the targets of links."""
    present = [path for path in scopes.consulted if os.path.lexists(path)]
    return [*scopes.named, *(real for path in present if (real := os.path.realpath(path)) != path)]


def _workspace(
    place: Place, extra: tuple[str, ...] = (), protected: Sequence[str] = (), undo: bool = True
) -> Workspace:
    ours = [os.path.join(place.root, name) for name in (PROJECT_FILE, SNAPSHOT_FILE)]
    folders = [user_folder("config"), user_folder("state"), user_folder("cache")]
    return Workspace(
        root=place.root,
        home=place.home,
        files=LocalFiles(),
        extra=extra,
        protected=tuple(dict.fromkeys([*ours, *protected, *folders])),
        readable=(project_folder(place.root, "results"),),
        unheld=partial(_unheld, place) if undo else None,
    )


def _unheld(place: Place, path: str, removed: bool) -> Iterator[tuple[str, str]]:
    from capgraph.undo.coverage import Coverage  # only a change pays for the import

    coverage = Coverage(place.root, place.home)
    return coverage.unheld(path) if removed else coverage.too_large(path)


_LOADS = 3


def configure(root: str, overrides: Overrides, *, trust: bool = False, sound: bool = True) -> Config:
    """With `sound`, a configuration that is too broken to decide by raises `ConfigError`."""
    notes = _quarantine_planted_files()
    for _ in range(_LOADS):
        unverified = unverified_files(root)
        config = load_config(root, overrides, trusted=True if trust and not unverified else None)
        if (
            planted := _quarantine_planted_files()
        ):  # a command that is still running may have made a file in the meantime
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
