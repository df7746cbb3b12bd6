"""What the hosts have in common: files that list servers, a gateway entry among those, and lists of hooks."""

import os
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

from msgspec import Struct

from capgraph.config.commands import is_own_gateway, is_own_hook, shell_words
from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.load import Config
from capgraph.config.mcp_files import GATEWAY, ServerDraft, input_defaults, read_entry
from capgraph.config.syntax.nodes import Node
from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.tools import Json
from capgraph.hosts.host import Host
from capgraph.hosts.install.plan import Plan

INSTALL = "run `capgraph install {}`"


class LaunchCommand(Struct, frozen=True):
    """How a host is to start capgraph."""

    program: str
    variables: tuple[str, ...] = ()
    """What the gateway needs of the host's environment, which some hosts pass on only by name."""


class WiredHook(Struct, frozen=True):
    """A `capgraph hook` entry in a host's file."""

    path: str
    group: Json
    position: tuple[int, int]
    """The index of the hook's group in the event's list, and of the hook in that group."""

    @property
    def entry(self) -> Json:
        entry: Json = self.group["hooks"][self.position[1]]
        return entry

    @property
    def words(self) -> list[str]:
        return shell_words(self.entry["command"].replace("--host=", "--host "))


class Wiring(ABC):
    """One host's files, for one project."""

    name: ClassVar[str]
    title: ClassVar[str]
    host: ClassVar[Host | None] = None
    """None for an editor whose own tools the hook cannot judge."""
    servers_key: ClassVar[str] = "mcpServers"

    def __init__(self, plan: Plan) -> None:
        self.plan, self.root, self.home = plan, plan.place.root, plan.place.home

    @property
    @abstractmethod
    def project_files(self) -> Sequence[str]:
        """Where it lists servers, lowest precedence first. The gateway goes in the last."""

    @property
    @abstractmethod
    def user_files(self) -> Sequence[str]: ...

    @property
    def hook_files(self) -> Sequence[str]:
        """Where it lists hooks. Ours go in the first."""
        return ()

    @abstractmethod
    def gateway_entry(self, launch: LaunchCommand) -> Json: ...

    def translate(self, table: Node, others: Collection[str]) -> Translation:
        return Translation(dict((table.get(self.servers_key) or Node(())).entries))

    def other_restrictions(self) -> Iterator[tuple[ConfigFile, Translation]]:
        """The restrictions in files that list no servers."""
        return iter(())

    def switch_off(self, server: ServerDraft) -> bool:
        """Keep the host from starting one of the user's servers in this project. False if it has no way to."""
        return False

    def switched_off(self) -> Collection[str]:
        """The servers that it is kept from starting by something other than their entries."""
        return ()

    def unmatched(self, server: str, config: Config) -> Iterator[tuple[str, Source | None]]:
        """The host's own limits that name a server's tools, whose names change behind the gateway."""
        for document in (self.plan[path] for path in self.hook_files if not path.endswith(".js")):
            groups = (group for event in self.events for group in document.items("hooks", event))
            if any(isinstance(group, dict) and f"_{server}_" in str(group.get("matcher")) for group in groups):
                yield "a hook's matcher", document.file.at(None)

    def obstacles(self) -> Iterator[Diagnostic]:
        """What keeps sound wiring from taking effect, and only the user can change."""
        return iter(())

    # Reading

    @property
    def files(self) -> list[str]:
        """The host's configuration files that exist."""
        every = (*self.user_files, *self.project_files, *self.hook_files)
        return [path for path in dict.fromkeys(every) if os.path.lexists(path)]

    @property
    def is_found(self) -> bool:
        return bool(self.files or shutil.which(self.name))

    @cached_property
    def translations(self) -> list[tuple[ConfigFile, Translation]]:
        """Its files as they were before any edit, lowest precedence first."""
        trees = [(self.plan[path].file, self.plan[path].tree()) for path in (*self.user_files, *self.project_files)]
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
        """The entry for the gateway, if it has one: local, or a shared one by its URL."""
        return [entry for entry in self.entries if entry.name == GATEWAY and not entry.amends]

    def direct_entries(self) -> list[ServerDraft]:
        """The entries of the servers that it starts by itself, beside the gateway."""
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

    def hooks(self, event: str) -> Iterator[WiredHook]:
        for path in self.hook_files:
            for at, group in enumerate(self.plan[path].items("hooks", event)):
                entries = group.get("hooks") if isinstance(group, dict) else None
                for index, entry in enumerate(entries if isinstance(entries, list) else ()):
                    if isinstance(entry, dict) and is_own_hook(str(entry.get("command"))):
                        yield WiredHook(path, group, (at, index))

    def fault_of(self, hook: WiredHook) -> str | None:
        words = hook.words
        if dict(pairwise(words)).get("--host", "claude") != self.name:
            return f"it lacks `--host {self.name}`"
        if hook.group.get("matcher") not in (None, "", "*", ".*"):
            return "its matcher leaves out some tools"
        timeout, minute = hook.entry.get("timeout"), 60_000 if self.name == "gemini" else 60
        if hook.entry.get("async") or (isinstance(timeout, int | float) and timeout < minute):
            return "the host must wait a minute for it, or a slow verdict lets the call through"
        return not_on_path(words[0])

    @property
    def events(self) -> Collection[str]:
        return self.host.events if self.host else ()

    @property
    def has_hook(self) -> bool:
        return any(any(self.hooks(event)) for event in self.events)

    def hook_faults(self) -> Iterator[tuple[str, Source | None]]:
        if missing := [event for event in self.events if not any(self.hooks(event))]:
            yield f"the hook is missing for {', '.join(missing)}", None
        for event in self.events:
            faults = [(self.fault_of(hook), hook.path) for hook in self.hooks(event)]
            if faults and all(fault for fault, _ in faults):
                yield f"the hook cannot work: {faults[0][0]}", self.plan[faults[0][1]].file.at(None)

    def gateway_faults(self, launch: LaunchCommand) -> Iterator[tuple[str, Source | None]]:
        if not self.gateways:
            yield "the gateway is missing", None
        for entry in self.gateways[-1:]:
            source = entry.file.at(entry.node.line)
            if entry.argv and not entry.is_own_gateway:
                yield f"the server called `{GATEWAY}` is not this project's gateway", source
            elif fault := entry.argv and not_on_path(entry.argv[0]):
                yield f"the gateway cannot start: {fault}", source
            passed = {*entry.plain().get("env", ()), *entry.plain().get("env_vars", ())}
            wanted = self.gateway_entry(launch)
            if entry.argv and (lacking := {*wanted.get("env", ()), *wanted.get("env_vars", ())} - passed):
                yield f"the gateway is not given {', '.join(sorted(lacking))}", source

    # Writing

    def wire(self, launch: LaunchCommand) -> None:
        self.wire_hook(launch)
        path, keys, wanted = self.project_files[-1], (self.servers_key, GATEWAY), self.gateway_entry(launch)
        current = self.plan[path].get(*keys)
        sound = (entry for entry in self.gateways if not entry.fault and (entry.is_own_gateway or not entry.argv))
        own = next((entry for entry in sound if entry.file.path == path), None)
        if own is None or not isinstance(current, dict):
            if current is not None or not self.gateways or any(self.gateway_faults(launch)):
                self.plan.set(path, keys, wanted)
        elif argv := own.argv:  # the options that the user gave it stay
            if not_on_path(argv[0]):
                is_list = isinstance(current.get("command"), list)
                command = [launch.program, *current["command"][1:]] if is_list else launch.program
                self.plan.set(path, (*keys, "command"), command)
            for variable in wanted.get("env_vars", ()):
                self.plan.add(path, (*keys, "env_vars"), variable)
            for variable, value in wanted.get("env", {}).items():
                self.plan.set(path, (*keys, "env", variable), self.plan[path].get(*keys, "env", variable) or value)

    def wire_hook(self, launch: LaunchCommand) -> None:
        for event in self.events:
            hooks = list(self.hooks(event))
            if self.host and all(map(self.fault_of, hooks)):
                self._remove([hook for hook in hooks if hook.path == self.hook_files[0]], event)
                entry = {"type": "command", "command": self.host.hook_command(shlex.quote(launch.program))}
                self.plan.add(self.hook_files[0], ("hooks", event), {"hooks": [entry]})

    def unwire(self) -> None:
        """For wiring in the project that has no record here, such as a colleague's."""
        for event in self.events:
            self._remove([hook for hook in self.hooks(event) if self.plan[hook.path].file.needs_trust], event)
        for path in self.project_files:
            self.plan.set(path, (self.servers_key, GATEWAY), None)

    def _remove(self, hooks: list[WiredHook], event: str) -> None:
        for hook in hooks:
            self.plan.discard(hook.path, ("hooks", event), hook.group)
            others: list[Any] = [entry for entry in hook.group["hooks"] if entry != hook.entry]
            if others:
                self.plan.add(hook.path, ("hooks", event), hook.group | {"hooks": others})

    def in_project(self, *parts: str) -> str:
        return os.path.join(self.root, *parts)


def not_on_path(program: str) -> str | None:
    """A relative path never counts, since it would lead to a file of the project's."""
    path = os.path.expandvars(os.path.expanduser(program))
    is_found = (os.path.isabs(path) or not os.path.dirname(path)) and shutil.which(path)
    return None if is_found else f"{program} is not on the PATH"


def files_in(folder: str, suffix: str) -> list[str]:
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in names if name.endswith(suffix)]
