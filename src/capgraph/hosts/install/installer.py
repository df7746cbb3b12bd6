"""Planning an install or an uninstall, and checking what is installed."""

import os
import shutil
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from capgraph.config.files import Place
from capgraph.config.load import Config
from capgraph.config.mcp_files import ServerDraft
from capgraph.config.scopes import Scopes
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic
from capgraph.hosts.host import program
from capgraph.hosts.install.claude import ClaudeCode
from capgraph.hosts.install.codex import Codex
from capgraph.hosts.install.editors import Cursor, VsCode
from capgraph.hosts.install.gemini import GeminiCli
from capgraph.hosts.install.opencode import OpenCode
from capgraph.hosts.install.plan import InstallStep, Plan
from capgraph.hosts.install.record import read_steps, undo, write_steps
from capgraph.hosts.install.servers import Importer, why_unmovable
from capgraph.hosts.install.wiring import INSTALL, LaunchCommand, Wiring

WIRINGS: dict[str, type[Wiring]] = {
    each.name: each for each in (ClaudeCode, Codex, GeminiCli, OpenCode, Cursor, VsCode)
}


class Installer:
    """Plan once, look at `plan`, and then `commit`."""

    def __init__(self, place: Place) -> None:
        self.plan = Plan(place)
        self.wirings = {name: wiring(self.plan) for name, wiring in WIRINGS.items()}
        self._record: list[InstallStep] = []

    @property
    def found(self) -> list[Wiring]:
        return [wiring for wiring in self.wirings.values() if wiring.is_found]

    def install(self, names: Sequence[str], config: Config) -> list[Wiring]:
        """By default, in the hosts that it finds."""
        plan, earlier = self.plan, read_steps(self.plan.place.root)
        if plan.place.root == plan.place.home:
            raise CapgraphError("This is your home folder. Run `capgraph install` in a project.")
        wirings = [wiring for name, wiring in self.wirings.items() if name in names] or self.found
        if not wirings:
            raise CapgraphError(f"No host was found. Name one of {', '.join(WIRINGS)}.")
        moving = {entry.source for wiring in wirings for entry in wiring.direct_entries()}
        importer = Importer(plan, config, (entry for entry in self._servers() if entry.source not in moving))
        for wiring in wirings:
            importer.bring(wiring)
        launch = _launch(importer, config)
        # A host that was wired earlier may now have to pass on more variables.
        for wiring in dict.fromkeys([*wirings, *(self.wirings[step.host] for step in earlier if step.host)]):
            plan.host = wiring.name
            wiring.wire(launch)
        if os.path.isabs(launch.program) and plan.steps:
            message = "capgraph is not on the PATH, so the files name it by its path on this machine"
            plan.note("note", message, None, "to share them, put it on the PATH and install again")
        for wiring in wirings:
            plan.notes += (_about(wiring, found) for found in wiring.obstacles())
        plan.steps.sort(key=lambda step: step.host is not None)
        self._record = [*earlier, *plan.steps]
        plan.check()
        return wirings

    def uninstall(self, names: Sequence[str]) -> None:
        """What was added to the policy goes with the last host, since any host may be using it."""
        plan, steps = self.plan, read_steps(self.plan.place.root)
        leaving: set[str | None] = {*(names or WIRINGS)}
        if all(step.host in leaving for step in steps if step.host):
            leaving.add(None)
        self._record = [step for step in steps if step.host not in leaving]
        for step in sorted(steps, key=lambda step: step.host is not None)[::-1]:
            if step.host in leaving:
                undo(plan, step)
        for name in (name for name in WIRINGS if name in leaving and all(step.host != name for step in steps)):
            before = len(plan.steps)
            self.wirings[name].unwire()
            if len(plan.steps) > before:
                message = f"{self.wirings[name].title} was wired elsewhere, so its servers stay in capgraph.toml"
                plan.note("note", message, None, "git has its files as they were")
        plan.check()

    def commit(self) -> None:
        """While files are being written the record covers both states, so that a crash loses no way back."""
        root = self.plan.place.root
        earlier = read_steps(root)
        write_steps(root, max(earlier, self._record, key=len))
        self.plan.write()
        write_steps(root, self._record)

    def check(self, config: Config) -> Iterator[tuple[Wiring, list[Diagnostic]]]:
        """Each host that is found, with what is wrong with its wiring."""
        launch = _launch(Importer(self.plan, config, self._servers()), config)
        installed = {step.host for step in read_steps(self.plan.place.root)}
        for wiring in self.wirings.values():
            if wiring.is_found or wiring.name in installed:
                try:
                    yield wiring, list(dict.fromkeys(_faults(wiring, launch, wiring.name in installed)))
                except ConfigError as error:
                    yield wiring, [replace(found, level="warning") for found in error.diagnostics]

    def bypasses(self) -> Iterator[Diagnostic]:
        """Servers that stand beside the gateway in the project's own files."""
        for wiring in self.wirings.values():
            try:
                if any(map(os.path.lexists, wiring.project_files)) and wiring.gateways:
                    found = [entry for entry in wiring.direct_entries() if entry.file.needs_trust]
                    yield from (_about(wiring, bypass) for bypass in _bypasses(wiring, found))
            except ConfigError as error:
                if wiring.name != "claude":  # its files are the loader's, which has reported them
                    yield from (replace(found, level="warning") for found in error.diagnostics)

    def _servers(self) -> list[ServerDraft]:
        scopes = Scopes(self.plan.place)
        scopes.read_user()
        scopes.read_project(upwards=False)
        scopes.read_private()
        return scopes.servers


def _launch(importer: Importer, config: Config) -> LaunchCommand:
    variables = [*importer.variables, *([config.store.url_env] if config.store.url_env else [])]
    return LaunchCommand("capgraph" if shutil.which("capgraph") else program(), tuple(variables))


def _faults(wiring: Wiring, launch: LaunchCommand, installed: bool) -> Iterator[Diagnostic]:
    remedy = INSTALL.format(wiring.name)
    if installed or wiring.has_hook or wiring.gateways:
        faults = (*wiring.hook_faults(), *wiring.gateway_faults(launch))
        for found in (*(Diagnostic("error", *fault, remedy) for fault in faults), *wiring.obstacles()):
            # Whoever wired it by hand may have meant to wire only part.
            yield found if installed or found.level == "note" else replace(found, level="warning")
    else:
        files = ", ".join(map(wiring.plan.place.name, wiring.files))
        what = "the hook and the gateway are" if wiring.host else "the gateway is"
        yield Diagnostic(
            "warning",
            f"{what} missing, so the policy does not hold there" + (f" ({files})" if files else ""),
            None,
            remedy,
        )
    yield from _bypasses(wiring, wiring.direct_entries())


def _bypasses(wiring: Wiring, entries: list[ServerDraft]) -> Iterator[Diagnostic]:
    for entry in (entry for entry in entries if not entry.amends):
        remedy = f"{INSTALL.format(wiring.name)}, which moves it behind the gateway"
        if why := why_unmovable(entry):
            remedy = f"move it to [mcp] in capgraph.toml by hand: {why}"
        elif not wiring.host and not entry.file.needs_trust:
            remedy += f", and switch it off in {wiring.title}"
        yield Diagnostic("warning", f"server `{entry.name}` bypasses the gateway", entry.source, remedy)


def _about(wiring: Wiring, found: Diagnostic) -> Diagnostic:
    """For a list in which the host would not be clear. Nothing has failed yet, so an error is a warning there."""
    return replace(
        found, level="note" if found.level == "note" else "warning", message=f"{wiring.title}: {found.message}"
    )
