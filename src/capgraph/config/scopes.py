"""Where configuration lives, and in what order it counts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config.agents import AgentDraft, read_agent_file
from capgraph.config.dialects.detect import translated
from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile, Place
from capgraph.config.mcp_files import (
    ServerDraft,
    named_entries,
    read_claude_state,
    read_entry,
    read_mcp_file,
    server_entries,
)
from capgraph.config.schema import Setting
from capgraph.config.settings_file import CAPGRAPH, VARIABLES, read_settings, read_variable
from capgraph.config.syntax.nodes import MAX_DEPTH, Node
from capgraph.config.trust import approvals_store
from capgraph.core.diagnostics import Diagnostic, Level, Scope
from capgraph.core.settings import FLAGS
from capgraph.core.tools import Platform
from capgraph.policy.rules.parse import split_rules
from capgraph.system.folders import private_folder, user_folder

PROJECT_FILE = "capgraph.toml"
SNAPSHOT_FILE = "capgraph.snapshot.json"

MANAGED_FOLDERS: Mapping[Platform, str] = {
    "linux": "/etc/claude-code",
    "macos": "/Library/Application Support/ClaudeCode",
    "windows": r"C:\Program Files\ClaudeCode",
}
"""No variable can move these folders, or any user could escape the managed policy."""

_POLICY_FILES = (PROJECT_FILE, os.path.join(".claude", "settings.json"))


class Overrides(Struct, frozen=True, kw_only=True):
    """What the command line adds. Relative paths are from the project, or else from the working directory."""

    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    settings_files: Sequence[str] = ()
    mcp_files: Sequence[str] = ()
    mode: str | None = None
    flags: Mapping[str, bool] = {}
    tool_search: str | None = None
    model: str | None = None


class Scopes:
    """Gathers settings, servers and agents from one scope after another, lowest precedence first."""

    def __init__(self, place: Place, *, agent_files: bool = True) -> None:
        self.place = place
        self._agent_files = agent_files
        self.settings: list[Setting] = []
        self.servers: list[ServerDraft] = []
        self.agents: list[AgentDraft] = []
        self.diagnostics: list[Diagnostic] = []
        self.consulted: list[str] = []
        """Every path that was looked at, whether or not it exists."""
        self.named: list[str] = []
        """Files and folders that an option or a variable made part of the configuration."""
        self.managed_servers: ConfigFile | None = None
        """`managed-mcp.json` if it exists, since it then excludes all other servers."""
        self._user_paths: set[str] = set()
        self._local_servers: list[ServerDraft] = []

    def read_all(self, overrides: Overrides, managed_folder: str) -> None:
        """The order here is the order of precedence, lowest first."""
        self.read_user()
        self.read_project(upwards=True)
        self.read_private()
        self._read_approvals()
        self._read_variables()
        self._read_options(overrides)
        self._read_managed(managed_folder)

    def read_user(self) -> None:
        moved, claude = os.environ.get("CLAUDE_CONFIG_DIR"), self.place.claude_folder
        if moved:
            self.named.append(claude)
        state = self.file(self.place.claude_state, "user")
        self.consulted.append(state.path)
        servers, self._local_servers, switches = read_claude_state(state)
        self.servers += servers
        self._add_settings(switches, state)
        self._read_settings(self.file(os.path.join(claude, "settings.json"), "user", base=claude))
        self._read_agents(self.file(os.path.join(claude, "agents"), "user"))
        self._read_settings(self.file(user_folder("config", PROJECT_FILE), "user", base=user_folder("config")))
        self._user_paths = set(map(os.path.realpath, self.consulted))

    def read_project(self, *, upwards: bool) -> None:
        """`upwards` also reads what Claude Code takes from the folders above, up to the top of the repository."""
        root = self.place.root
        if not os.path.isdir(root):
            self.file(root, "cli").report("error", "there is no such folder", None, "check the project's path")
        above = _folders_above(root, self.place.home) if upwards else []
        self._read_settings(self._project_file("project", root, ".claude", "settings.json"))
        self._read_servers(self._project_file("project", root, ".mcp.json"), "warning")
        for folder in (*above, root):
            self._read_agents(self._project_file("project", folder, ".claude", "agents"))
        self._read_settings(self._project_file("project", root, PROJECT_FILE))
        for folder in (*above[:1], root):
            self._read_settings(self._project_file("local", folder, ".claude", "settings.local.json"))
        self.servers += self._local_servers
        if upwards:
            self._report_policy_above()

    def read_private(self) -> None:
        self._read_settings(self.file(private_settings(self.place.root), "local"))

    def _read_approvals(self) -> None:
        store = approvals_store(self.place.root)
        file = self.file(store.path, "local")
        self.consulted.append(store.path)
        with file.reporting("warning", "remembered approvals are ignored"):
            store.read()  # checks the format, before the file is read again for its lines
            if table := file.parse("warning"):
                self._set(file, "permissions.allow", table.at("allow"))

    def _read_variables(self) -> None:
        for name in VARIABLES:
            if value := os.environ.get(name, "").strip():
                self.settings += read_variable(name, Node(value), self.file(f"${name}", "cli"))

    def _read_options(self, overrides: Overrides) -> None:
        for file, table in self._named_files(overrides.settings_files, lists_servers=False):
            self._add_settings(table, replace(file, base=os.path.dirname(file.path)))
        for file, table in self._named_files(overrides.mcp_files, lists_servers=True):
            self.servers += server_entries(table, file)
        for option, key, value in (
            ("--allow", "permissions.allow", _rules(overrides.allow)),
            ("--deny", "permissions.deny", _rules(overrides.deny)),
            ("--mode", "permissions.default_mode", overrides.mode),
            ("--tool-search", "tool_search.mode", overrides.tool_search),
            ("--model", "model.id", overrides.model),
            *(("--flag" if on else "--no-flag", f"flags.{name}", on) for name, on in overrides.flags.items()),
        ):
            if value is not None:
                self._set(self.file(option, "cli"), key, Node(value))

    def _read_managed(self, folder: str) -> None:
        drop_ins = os.path.join(folder, "managed-settings.d")
        self.consulted.append(drop_ins)
        self._read_settings(self.file(os.path.join(folder, "managed-settings.json"), "managed"))
        for name in self.file(drop_ins, "managed").list_folder():
            if name.endswith(".json"):
                self._read_settings(self.file(os.path.join(drop_ins, name), "managed"))
        self._read_agents(self.file(os.path.join(folder, ".claude", "agents"), "managed"))
        self._read_settings(self.file(os.path.join(folder, PROJECT_FILE), "managed"))
        servers = self.file(os.path.join(folder, "managed-mcp.json"), "managed")
        self._read_servers(servers, "error")
        self.managed_servers = servers if os.path.lexists(servers.path) else None

    def file(self, path: str, scope: Scope, base: str | None = None) -> ConfigFile:
        return ConfigFile(path=path, scope=scope, place=self.place, diagnostics=self.diagnostics, base=base)

    def _project_file(self, scope: Scope, *parts: str) -> ConfigFile:
        return replace(self.file(os.path.join(*parts), scope), needs_trust=True)

    def _named_files(self, paths: Iterable[str], *, lists_servers: bool) -> Iterator[tuple[ConfigFile, Node]]:
        """The files that an option names, parsed. Another product's file is translated and added here instead."""
        for given in map(os.fspath, paths):
            candidates = (self.place.absolute(given), os.path.abspath(given))
            file = self.file(next(filter(os.path.lexists, candidates), candidates[0]), "cli")
            self.named.append(file.path)
            self.consulted.append(file.path)
            if not os.path.lexists(file.path):
                file.report("error", "there is no such file", None, "check the path given on the command line")
            if not (table := file.parse()):
                continue
            if translation := translated(table, file.path, lists_servers=lists_servers):
                self._add_translation(translation, file)
            else:
                yield file, table

    def _is_new(self, file: ConfigFile) -> bool:
        """False if the project is the home folder, and the file has already been read as the user's."""
        return not (file.needs_trust and os.path.realpath(file.path) in self._user_paths)

    def _read_settings(self, file: ConfigFile) -> None:
        self.consulted.append(file.path)
        if self._is_new(file) and (table := file.parse()):
            self._add_settings(table, file)

    def _add_translation(self, found: Translation, file: ConfigFile) -> None:
        for name, entry in found.servers.items():
            switched_off = Node((*entry.entries, ("enabled", Node(False, entry.line))), entry.line)
            self.servers.append(read_entry(name, entry if found.admits(name) else switched_off, file))
        for verdict, rule in found.rules:
            self._set(file, f"permissions.{verdict}", rule)
        for gap in found.gaps:
            file.report("warning", str(gap.value), gap.line, "add a rule to capgraph.toml if it matters")

    def _add_settings(self, table: Node, file: ConfigFile) -> None:
        for setting in read_settings(table, file):
            if setting.field.key == "mcp":
                self.servers += named_entries(setting.name, setting.node, file)
            elif setting.field.key == "agents":
                self.agents.append(AgentDraft(setting.name, setting.node, file))
            else:
                self.settings.append(setting)

    def _read_servers(self, file: ConfigFile, level: Level) -> None:
        self.consulted.append(file.path)
        self.servers += read_mcp_file(file, level)

    def _read_agents(self, folder: ConfigFile) -> None:
        for file in self._markdown_files(folder, set()) if self._is_new(folder) else ():
            self.consulted.append(file.path)
            if self._agent_files and (draft := read_agent_file(file)):
                self.agents.append(draft)

    def _markdown_files(self, folder: ConfigFile, seen: set[str], depth: int = 0) -> Iterator[ConfigFile]:
        self.consulted.append(folder.path)
        real = os.path.realpath(folder.path)
        if real in seen or depth > MAX_DEPTH:
            return
        seen.add(real)
        for name in folder.list_folder():
            below = replace(folder, path=os.path.join(folder.path, name))
            if os.path.isdir(below.path):
                yield from self._markdown_files(below, seen, depth + 1)
            elif name.lower().endswith(".md"):
                yield below

    def _set(self, file: ConfigFile, key: str, node: Node) -> None:
        """Add a value from outside a settings file. A scalar comes from an option, so any fault is an error."""
        if (known := CAPGRAPH.field(key)) is None:
            file.report("error", f"unknown flag `{key.partition('.')[2]}`", None, f"the flags are {', '.join(FLAGS)}")
        else:
            self.settings += (known if known.each else replace(known, closed=True)).settings(key, node, file)

    def _report_policy_above(self) -> None:
        """Warn if a folder above has a policy file, since starting in a subfolder would silently lose its denies."""
        if _policy_file(self.place.root):
            return
        for folder in reversed(_path_to(self.place.root, self.place.home)):
            if path := _policy_file(folder):
                message = f"this file is above the project {self.place.root}, so it does not apply"
                self.file(path, "project").report("warning", message, None, f"pass -C {folder}")
                return


def private_settings(root: str) -> str:
    """The user's own settings for one project. They are kept outside it, so they may hold secrets."""
    return private_folder(root, PROJECT_FILE)


def find_root(start: str | os.PathLike[str]) -> str:
    """The nearest folder with a policy file, or else `.mcp.json`, up to the top of the repository. Else `start`."""
    start = os.path.realpath(start)
    folders = (start, *reversed(_folders_above(start, Place.of(start).home)))
    with_servers = (folder for folder in folders if os.path.lexists(os.path.join(folder, ".mcp.json")))
    return next(filter(_policy_file, folders), None) or next(with_servers, start)


def _policy_file(folder: str) -> str | None:
    return next(filter(os.path.lexists, (os.path.join(folder, name) for name in _POLICY_FILES)), None)


def _folders_above(root: str, home: str) -> list[str]:
    """From the top of the git repository down to the parent of `root`. Empty outside a repository."""
    folders = _path_to(root, home)
    return folders[:-1] if os.path.exists(os.path.join(folders[0], ".git")) else []


def _path_to(root: str, home: str) -> list[str]:
    """The folders that lead down to `root`: from the top of its repository, or else from below `home` or from `/`."""
    folders = [root]
    while not os.path.exists(os.path.join(folders[0], ".git")):
        parent = os.path.dirname(folders[0])
        if parent in (folders[0], home):
            break
        folders.insert(0, parent)
    return folders


def _rules(options: Iterable[str]) -> list[Node]:
    return [Node(text) for option in options for text in split_rules(option) or [option]]
