"""Planning `install` and `uninstall`, and checking what is installed.

An install migrates each host's servers and rules, and then wires in the hook and the gateway. Its steps are kept in the
user's state folder, so that `uninstall` can revert them.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from capgraph.config.files import Place
from capgraph.config.load import Config
from capgraph.config.mcp_files import ServerDraft
from capgraph.config.scopes import Scopes
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic
from capgraph.hosts.editors import EDITORS
from capgraph.hosts.edits import EditPlan, InstallStep
from capgraph.hosts.host import program
from capgraph.hosts.migration import Migration, why_unmovable
from capgraph.hosts.registry import HOSTS
from capgraph.hosts.settings import HostSettings, LaunchCommand
from capgraph.system.files import write_atomic
from capgraph.system.folders import private_folder
from capgraph.system.reading import read_versioned

VERSION = 1
NAMES = (*HOSTS, *EDITORS)


class Installer:
    """Call `install` or `uninstall` once, show `plan` to the user, and then `commit`."""

    def __init__(self, root: str) -> None:
        self.plan = plan = EditPlan(Place.of(root))
        self._hosts = {name: host.settings(plan, name, host.title, host.events) for name, host in HOSTS.items()}
        self._hosts |= {name: settings(plan, name, title) for name, (title, settings) in EDITORS.items()}
        self._record_path = private_folder(root, "install.json")
        self._record: list[InstallStep] = []
        """The steps that will be in effect after `commit`."""

    @property
    def found(self) -> list[HostSettings]:
        return [host for host in self._hosts.values() if host.is_found]

    def install(self, names: Sequence[str], config: Config) -> list[HostSettings]:
        """Plan an install in the named hosts, or else in those that are found. Returns those hosts."""
        plan, earlier = self.plan, self._read_record()
        if plan.place.root == plan.place.home:
            raise CapgraphError("This is your home folder. Run `capgraph install` in a project.")
        hosts = [host for name, host in self._hosts.items() if name in names] or self.found
        if not hosts:
            raise CapgraphError(f"No host was found. Name one of {', '.join(NAMES)}.")
        moving = {entry.source for host in hosts for entry in host.direct_entries()}
        migration = Migration(plan, config, (entry for entry in self._servers() if entry.source not in moving))
        for host in hosts:
            migration.add(host)
        launch = _launch(migration, config)
        # A host that was installed earlier may now have to pass on more variables.
        for host in dict.fromkeys([*hosts, *(self._hosts[step.host] for step in earlier if step.host)]):
            plan.host = host.name
            host.install(launch)
        if os.path.isabs(launch.program) and plan.steps:
            message = "capgraph is not on the PATH, so the files name it by its path on this machine"
            plan.note("note", message, None, "to share them, put it on the PATH and install again")
        plan.notes += (_titled(host, found) for host in hosts for found in host.obstacles())
        plan.steps.sort(key=_policy_first)
        self._record = [*earlier, *plan.steps]
        plan.check()
        return hosts

    def uninstall(self, names: Sequence[str]) -> None:
        """What was added to the policy is reverted with the last host, since any host may be using it."""
        plan, steps = self.plan, self._read_record()
        installed = {step.host for step in steps if step.host}
        leaving: set[str | None] = {*(names or NAMES)}
        if installed <= leaving:
            leaving.add(None)
        self._record = [step for step in steps if step.host not in leaving]
        for step in sorted(steps, key=_policy_first)[::-1]:
            if step.host in leaving:
                plan.revert(step)
        for host in (host for name, host in self._hosts.items() if name in leaving - installed):
            before = len(plan.steps)
            host.uninstall()
            if len(plan.steps) > before:
                message = f"{host.title} was wired elsewhere, so its servers stay in capgraph.toml"
                plan.note("note", message, None, "git has its files as they were")
        plan.check()

    def commit(self) -> None:
        """While the files are being written the record covers both states, so that a crash can still be reverted."""
        self._write_record(max(self._read_record(), self._record, key=len))
        self.plan.write()
        self._write_record(self._record)

    def check(self, config: Config) -> Iterator[tuple[HostSettings, list[Diagnostic]]]:
        """Each host that is found or installed, with what is wrong with its settings."""
        launch = _launch(Migration(self.plan, config, self._servers()), config)
        installed = {step.host for step in self._read_record()}
        for name, host in self._hosts.items():
            if host.is_found or name in installed:
                try:
                    yield host, list(dict.fromkeys(_faults(host, launch, is_installed=name in installed)))
                except ConfigError as error:
                    yield host, [*map(_as_warning, error.diagnostics)]

    def bypasses(self) -> Iterator[Diagnostic]:
        """Warn of each server in the project's own files that a host starts directly, bypassing the gateway."""
        for host in self._hosts.values():
            try:
                if any(map(os.path.lexists, host.paths.project)) and host.gateways:
                    own = (entry for entry in host.direct_entries() if entry.file.needs_trust)
                    yield from (_titled(host, bypass) for bypass in _bypasses(host, own))
            except ConfigError as error:
                if host.name != "claude":  # the loader reads Claude Code's files, and has reported this already
                    yield from map(_as_warning, error.diagnostics)

    def _servers(self) -> list[ServerDraft]:
        scopes = Scopes(self.plan.place)
        scopes.read_user()
        scopes.read_project(upwards=False)
        scopes.read_private()
        return scopes.servers

    def _read_record(self) -> list[InstallStep]:
        path = self._record_path
        try:
            return (read_versioned(path, _InstallRecord, VERSION) or _InstallRecord(VERSION)).steps
        except (DecodeError, UnicodeError):
            raise CapgraphError(f"{path} is damaged. Delete it; `uninstall` then cannot move servers back.") from None

    def _write_record(self, steps: list[InstallStep]) -> None:
        """The file is private, since it holds the hosts' files as they were, secrets included."""
        if steps:
            write_atomic(self._record_path, json.encode(_InstallRecord(VERSION, steps)), mode=0o600)
        elif os.path.exists(self._record_path):
            os.unlink(self._record_path)


class _InstallRecord(Struct):
    version: int
    steps: list[InstallStep] = []


def _policy_first(step: InstallStep) -> bool:
    return step.host is not None


def _launch(migration: Migration, config: Config) -> LaunchCommand:
    variables = (*migration.variables, *filter(None, [config.store.url_env]))
    return LaunchCommand("capgraph" if shutil.which("capgraph") else program(), variables)


def _faults(host: HostSettings, launch: LaunchCommand, *, is_installed: bool) -> Iterator[Diagnostic]:
    remedy = f"run `capgraph install {host.name}`"
    if is_installed or host.has_hook or host.gateways:
        faults = [Diagnostic("error", *fault, remedy) for fault in (*host.hook_faults(), *host.gateway_faults(launch))]
        faults += host.obstacles()
        yield from faults if is_installed else map(_as_warning, faults)  # a manual setup may be partial on purpose
    else:
        what = "the hook and the gateway are" if host.events else "the gateway is"
        files = f" ({', '.join(map(host.plan.place.name, host.files))})" if host.files else ""
        yield Diagnostic("warning", f"{what} missing, so the policy does not hold there{files}", None, remedy)
    yield from _bypasses(host, host.direct_entries())


def _bypasses(host: HostSettings, entries: Iterable[ServerDraft]) -> Iterator[Diagnostic]:
    for entry in (entry for entry in entries if not entry.amends):
        remedy = f"run `capgraph install {host.name}`, which moves it behind the gateway"
        if why := why_unmovable(entry):
            remedy = f"move it to [mcp] in capgraph.toml by hand: {why}"
        elif not host.events and not entry.file.needs_trust:
            remedy += f", and switch it off in {host.title}"
        yield Diagnostic("warning", f"server `{entry.name}` bypasses the gateway", entry.source, remedy)


def _as_warning(found: Diagnostic) -> Diagnostic:
    return replace(found, level="warning") if found.level == "error" else found


def _titled(host: HostSettings, found: Diagnostic) -> Diagnostic:
    """For a list that mixes hosts. No command has failed there, so an error becomes a warning."""
    return replace(_as_warning(found), message=f"{host.title}: {found.message}")
