"""A host's own settings files: the servers that they list, the gateway's entry, and the hooks.

`HostSettings` reads and edits those files through an `EditPlan`, so nothing is written until the user has seen the
changes. Each host's module has a subclass that says where its files are, and how that host differs.
"""

from __future__ import annotations

import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from capgraph.config.commands import is_own_gateway, is_own_hook, shell_words
from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.load import Config
from capgraph.config.mcp_files import GATEWAY, ServerDraft, input_defaults, read_entry
from capgraph.config.syntax.nodes import Node
from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.tools import Json

if TYPE_CHECKING:  # every hook imports this module, and only `install` needs the TOML editor
    from capgraph.hosts.edits import Document, EditPlan

Fault = tuple[str, Source | None]
"""What is wrong with a host's settings, and where. `capgraph install` mends every such fault."""


class SettingsPaths(Struct, frozen=True):
    project: Sequence[str]
    """The project's files that list servers, lowest precedence first. The gateway goes in the last."""
    user: Sequence[str] = ()
    hooks: Sequence[str] = ()
    """The files that list hooks. Ours go in the first."""


class LaunchCommand(Struct, frozen=True):
    """How a host is to start capgraph."""

    program: str
    variables: tuple[str, ...] = ()
    """The environment variables that the gateway needs. Some hosts pass on only those that are named."""


class Exemption(Struct, frozen=True):
    """A file of the user's that lets the host run the `capgraph exec` to which the hook rewrites a command."""

    path: str
    text: str
    if_absent: str
    """What is wrong without it."""


class HostSettings(ABC):
    """One host's files, for one project. This class wires in the gateway, and a subclass adds the hook."""

    servers_key: ClassVar[str] = "mcpServers"

    def __init__(self, plan: EditPlan, name: str, title: str, events: Collection[str] = ()) -> None:
        self.plan, self.name, self.title, self.events = plan, name, title, events
        self.root, self.home = plan.place.root, plan.place.home
        self.paths = self.locate()

    # What differs between hosts

    @abstractmethod
    def locate(self) -> SettingsPaths: ...

    @abstractmethod
    def gateway_entry(self, launch: LaunchCommand) -> Json: ...

    def translate(self, table: Node, servers: Collection[str]) -> Translation:
        """One file's servers and restrictions in our terms. `servers` are those of all the host's files."""
        return Translation(dict((table.get(self.servers_key) or Node(())).entries))

    def other_restrictions(self) -> Iterator[tuple[ConfigFile, Translation]]:
        """The restrictions in files that list no servers."""
        return iter(())

    def switch_off(self, server: ServerDraft) -> bool:
        """Keep the host from starting one of the user's servers in this project. False if the host has no such key."""
        return False

    def switched_off(self) -> Collection[str]:
        """The servers that are switched off by a setting outside their own entries."""
        return ()

    def references_to(self, server: str, config: Config) -> Iterator[Fault]:
        """The host's own settings that name a server's tools, and will not match the gateway's names for them."""
        return iter(())

    def obstacles(self) -> Iterator[Diagnostic]:
        """What keeps correct settings from taking effect and only the user can change, such as folder trust."""
        return iter(())

    @property
    def has_hook(self) -> bool:
        return False

    def hook_faults(self) -> Iterator[Fault]:
        return iter(())

    # Reading

    @property
    def files(self) -> list[str]:
        """The host's settings files that exist."""
        every = (*self.paths.user, *self.paths.project, *self.paths.hooks)
        return [path for path in dict.fromkeys(every) if os.path.lexists(path)]

    @property
    def is_found(self) -> bool:
        """An editor counts only if its files exist, since many people install the editor and never use its agent."""
        return bool(self.files or (self.events and self.plan.finds_program(self.name)))

    @cached_property
    def translations(self) -> list[tuple[ConfigFile, Translation]]:
        """The files that list servers, as they were before any edit, lowest precedence first."""
        trees = [(each.file, each.tree()) for each in self.plan.documents(*self.paths.user, *self.paths.project)]
        names = {name for _, tree in trees for name in self.translate(tree, ()).servers} - {GATEWAY}
        return [(file, self.translate(tree, names)) for file, tree in trees]

    @cached_property
    def entries(self) -> list[ServerDraft]:
        return [
            read_entry(name, node, file, inputs)
            for file, translation in self.translations
            for inputs in [input_defaults(self.plan[file.path].tree())]
            for name, node in translation.servers.items()
        ]

    @property
    def gateways(self) -> list[ServerDraft]:
        """The entries with the gateway's name. Each may be a local command or a shared gateway's URL."""
        return [entry for entry in self.entries if entry.name == GATEWAY and not entry.amends]

    def direct_entries(self) -> list[ServerDraft]:
        """The entries of the servers that the host starts itself, and which so bypass the gateway."""
        is_on: dict[str, bool] = {}
        for entry in self.entries:
            given = entry.plain()
            if not entry.amends or {"enabled", "disabled"} & given.keys():
                is_on[entry.name] = given.get("enabled") is not False and given.get("disabled") is not True
        return [
            entry
            for entry in self.entries
            if is_on.get(entry.name, True)
            and entry.name not in (GATEWAY, *self.switched_off())
            and all(translation.admits(entry.name) for _, translation in self.translations)
            and not is_own_gateway(entry.argv, self.root)
        ]

    def gateway_faults(self, launch: LaunchCommand) -> Iterator[Fault]:
        if not self.gateways:
            yield "the gateway is missing", None
        elif (entry := self.gateways[-1]).argv:
            source = entry.file.at(entry.node.line)
            if not entry.is_own_gateway:
                yield f"the server called `{GATEWAY}` is not this project's gateway", source
            elif fault := self.not_on_path(entry.argv[0]):
                yield f"the gateway cannot start: {fault}", source
            if lacking := _variables(self.gateway_entry(launch)) - _variables(entry.plain()):
                yield f"the gateway is not given {', '.join(sorted(lacking))}", source

    def not_on_path(self, program: str) -> str | None:
        return None if self.plan.finds_program(program) else f"{program} is not on the PATH"

    # Writing

    def install(self, launch: LaunchCommand) -> None:
        """Add the gateway, or mend its entry. An entry that works keeps the options that the user gave it."""
        path, keys, wanted = self.paths.project[-1], (self.servers_key, GATEWAY), self.gateway_entry(launch)
        current = self.plan[path].get(*keys)
        sound = (entry for entry in self.gateways if not entry.fault and (entry.is_own_gateway or not entry.argv))
        own = next((entry for entry in sound if entry.file.path == path), None)
        if own is None or not isinstance(current, dict):
            if current is not None or any(self.gateway_faults(launch)):
                self.plan.set(path, keys, wanted)
        elif own.argv:
            if self.not_on_path(own.argv[0]):
                is_list = isinstance(current.get("command"), list)
                command = [launch.program, *current["command"][1:]] if is_list else launch.program
                self.plan.set(path, (*keys, "command"), command)
            for variable in wanted.get("env_vars", ()):
                self.plan.add(path, (*keys, "env_vars"), variable)
            for variable, value in wanted.get("env", {}).items():
                self.plan.set(path, (*keys, "env", variable), self.plan[path].get(*keys, "env", variable) or value)

    def uninstall(self) -> None:
        """Edit capgraph out of the project's files. For an install that left no record here, such as a colleague's."""
        for path in self.paths.project:
            self.plan.set(path, (self.servers_key, GATEWAY), None)


class HookEntry(Struct, frozen=True):
    """A `capgraph hook` command in a host's file."""

    document: Document
    group: Json
    """The matcher and its list of hooks."""
    entry: Json
    position: tuple[int, int]
    """The index of the group in the event's list, and of the entry in the group."""


class ListedHookSettings(HostSettings):
    """For a host that lists its hooks as Claude Code does: under `hooks.EVENT`, in groups that each have a matcher."""

    minute: ClassVar[int] = 60
    """In the unit of a hook's `timeout`."""

    def exemption(self, name: str) -> Exemption | None:
        """The file that exempts `capgraph exec`, if the host needs that. `name` is its name without a suffix."""
        return None

    def hooks(self, event: str) -> Iterator[HookEntry]:
        for document in self.plan.documents(*self.paths.hooks):
            for at, group in enumerate(document.items("hooks", event)):
                entries = group.get("hooks") if isinstance(group, dict) else None
                for index, entry in enumerate(entries if isinstance(entries, list) else ()):
                    if isinstance(entry, dict) and is_own_hook(str(entry.get("command"))):
                        yield HookEntry(document, group, entry, (at, index))

    @property
    def has_hook(self) -> bool:
        return any(any(self.hooks(event)) for event in self.events)

    def hook_faults(self) -> Iterator[Fault]:
        if missing := [event for event in self.events if not any(self.hooks(event))]:
            yield f"the hook is missing for {', '.join(missing)}", None
        for event in self.events:
            if (hooks := list(self.hooks(event))) and all(map(self._fault_of, hooks)):
                yield f"the hook cannot work: {self._fault_of(hooks[0])}", hooks[0].document.file.at(None)
        if self.has_hook and (exemption := self._exemption) and self.plan[exemption.path].text != exemption.text:
            yield exemption.if_absent, None

    def references_to(self, server: str, config: Config) -> Iterator[Fault]:
        for document in self.plan.documents(*self.paths.hooks):
            groups = (group for event in self.events for group in document.items("hooks", event))
            if any(isinstance(group, dict) and f"_{server}_" in str(group.get("matcher")) for group in groups):
                yield "a hook's matcher", document.file.at(None)

    def install(self, launch: LaunchCommand) -> None:
        # A host lets the call go on after any status but 2, including the shell's status for a missing program.
        entry = {"type": "command", "command": f"{shlex.quote(launch.program)} hook --host {self.name} || exit 2"}
        path = self.paths.hooks[0]
        for event in self.events:
            if all(map(self._fault_of, hooks := list(self.hooks(event)))):
                self._remove([hook for hook in hooks if hook.document.file.path == path], event)
                self.plan.add(path, ("hooks", event), {"hooks": [entry]})
        super().install(launch)
        if exemption := self._exemption:
            self.plan.put(exemption.path, exemption.text)

    def uninstall(self) -> None:
        for event in self.events:
            self._remove([hook for hook in self.hooks(event) if hook.document.file.needs_trust], event)
        super().uninstall()

    @property
    def _exemption(self) -> Exemption | None:
        """It holds a local path, so the user has one for each project."""
        return self.exemption(f"capgraph-{sha256(os.fsencode(self.root)).hexdigest()[:12]}")

    def _fault_of(self, hook: HookEntry) -> str | None:
        words, timeout = shell_words(hook.entry["command"].replace("--host=", "--host ")), hook.entry.get("timeout")
        if dict(pairwise(words)).get("--host", "claude") != self.name:
            return f"it lacks `--host {self.name}`"
        if hook.group.get("matcher") not in (None, "", "*", ".*"):
            return "its matcher leaves out some tools"
        if hook.entry.get("async") or (isinstance(timeout, int | float) and timeout < self.minute):
            return "the host must wait a minute for it, or a slow verdict lets the call through"
        return self.not_on_path(words[0])

    def _remove(self, hooks: list[HookEntry], event: str) -> None:
        for hook in hooks:
            self.plan.discard(hook.document.file.path, ("hooks", event), hook.group)
            if others := [entry for entry in hook.group["hooks"] if entry != hook.entry]:
                self.plan.add(hook.document.file.path, ("hooks", event), hook.group | {"hooks": others})


def _variables(entry: Json) -> set[str]:
    return {*entry.get("env", ()), *entry.get("env_vars", ())}
