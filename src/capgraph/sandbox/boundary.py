"""The settings and the policy, read as limits on files. It searches nothing, so it is cheap enough for `check`."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property

from capgraph.core.paths import within, within_any
from capgraph.core.rules import Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.policy.protections import (
    ASKED_READS,
    DENIED_READS,
    OPEN_FOLDERS,
    PROTECTED_FILES,
    PROTECTED_FOLDERS,
    protections,
)
from capgraph.policy.rules.parse import kind_of
from capgraph.sandbox.layout import TEMP, lineage, links_on, outermost, top_in_temp
from capgraph.sandbox.spans import Cover
from capgraph.system.folders import user_folder
from capgraph.system.git import main_git_folder

AT_THE_TOP = (*sorted(PROTECTED_FILES), *(name for name in PROTECTED_FOLDERS if name != ".git"))
"""Guarded in each working directory and writable folder. Deeper down they mostly belong to installed packages."""

AT_ANY_DEPTH = frozenset({".git", ".claude", ".mcp.json", "capgraph.toml", "capgraph.snapshot.json"})
PACKAGES = frozenset({"node_modules", "site-packages"})
"""Below these, only `.git` is guarded."""

_IN_GIT = ("config", "config.worktree", "hooks")
_TOP_NAMES = frozenset(AT_THE_TOP)

LISTS = {
    "allow_write": ("filesystem.allowWrite", "Edit"),
    "deny_write": ("filesystem.denyWrite", "Edit"),
    "allow_read": ("filesystem.allowRead", "Read"),
    "deny_read": ("filesystem.denyRead", "Read"),
    "allowed_domains": ("network.allowedDomains", "WebFetch"),
    "denied_domains": ("network.deniedDomains", "WebFetch"),
}
"""The settings that list paths or hosts, each with its key in a `settings.json` and the tool whose rules it joins."""


class Boundary:
    """The limits on one agent's commands. `lay_out` says what `denied`, `veiled`, `unveiled` and `frozen` mean."""

    def __init__(
        self,
        settings: SandboxSettings,
        workspace: Workspace,
        policy: Policy,
        disallowed: Sequence[Rule] = (),
        *,
        read_only: bool = False,
    ) -> None:
        self.settings, self.workspace, self.policy, self.read_only = settings, workspace, policy, read_only
        self.denies = (*policy.deny, *disallowed)
        root = os.path.realpath(workspace.root)
        self.working = [root, *_resolved(workspace.extra, [root])]
        self.own = [os.path.realpath(user_folder(kind)) for kind in ("state", "cache", "config")]
        """capgraph's folders, which no command may read."""
        self.protected = [path for path in workspace.protected if not within(root, os.path.realpath(path))]

        self.denied = Cover(self.denies_of("read"), workspace)
        self.veiled = Cover(self._listed("deny_read"), workspace)
        self.asked_reads = Cover(policy.asking.of_kind("read"), workspace)

        allowed = policy.allowing.of_kind("domain") + self._listed("allowed_domains")
        self.allowed_domains = [] if read_only else allowed
        """A request can change things, so a read-only command has no network."""
        self.denied_domains = self.denies_of("domain") + self._listed("denied_domains")

    @cached_property
    def frozen(self) -> Cover:
        return Cover(self.denies_of("edit") + self._listed("deny_write"), self.workspace)

    @cached_property
    def asked_writes(self) -> Cover:
        return Cover(self.policy.asking.of_kind("edit"), self.workspace)

    @cached_property
    def closed_by_default(self) -> tuple[Cover, Cover]:
        return Cover(DENIED_READS, self.workspace), Cover(ASKED_READS, self.workspace)

    @cached_property
    def lifted(self) -> Cover:
        """What the user has taken out of `closed_by_default` by a rule that names it."""
        return Cover(protections(self.policy, self.workspace).lifting, self.workspace, granting=True)

    @cached_property
    def can_replace_temp(self) -> bool:
        """Not if the user has opened the host's /tmp to commands."""
        return not within_any(TEMP, self._granted) and TEMP not in self.unveiled and os.path.realpath(TEMP) == TEMP

    @cached_property
    def shared_temp(self) -> list[str]:
        """The entries of the host's /tmp that hold something which the settings name, such as the project."""
        named = (self.workspace.home, *self.workspace.readable, *self.settings.allow_unix_sockets, *self.own)
        paths = (*self._granted, *self.unveiled, *map(os.path.realpath, named))
        return sorted(set(filter(None, map(top_in_temp, paths))))

    @property
    def writable(self) -> list[str]:
        return [] if self.read_only else self._granted

    @cached_property
    def unveiled(self) -> list[str]:
        reopened = Cover(self._listed("allow_read"), self.workspace, granting=True).paths()
        return [path for path in _resolved(reopened, self._granted) if not within_any(path, self.own)]

    @cached_property
    def _granted(self) -> list[str]:
        rules = self.policy.allowing.of_kind("edit") + self._listed("allow_write")
        paths = [*Cover(rules, self.workspace, granting=True).paths(), *main_git_folder(self.working[0])]
        return outermost([*self.working, *_resolved(paths, self.working)])

    def denies_of(self, kind: str) -> list[Rule]:
        return [rule for rule in self.denies if kind_of(rule) == kind]

    def is_in_own_temp(self, path: str) -> bool:
        return within(path, TEMP) and self.can_replace_temp and not within_any(path, self.shared_temp)

    @property
    def working_spaces(self) -> list[str]:
        """The folders inside guarded ones that hold no configuration, such as a host's worktrees."""
        paths = (os.path.join(top, name) for top in self.working for name in OPEN_FOLDERS)
        return [path for path in paths if os.path.isdir(path) and os.path.realpath(path) == path]

    def lifts(self, path: str) -> bool:
        return bool(self.lifted.match(path)) or os.path.realpath(path) in self.unveiled

    def hides(self, path: str) -> Rule | None:
        """The rule that keeps a command from reading a real path, unless its call opens it."""
        if own := next((folder for folder in self.own if within(path, folder)), None):
            is_shown = within_any(path, [*map(os.path.realpath, self.workspace.readable), *self._inside(own)])
            if not is_shown:
                return Rule(f"the privacy of {own}", "Read", f"/{own}")
        is_reopened = within_any(path, self.unveiled)
        listed = None if is_reopened else self.veiled.match(path)
        defaults, is_dir = protections(self.policy, self.workspace), os.path.isdir(path)
        store, env_file = (None if is_reopened else defaults.on_read(kind, path, is_dir) for kind in ("deny", "ask"))
        return self.denied.match(path) or listed or store or self.asked_reads.match(path) or env_file

    def asks_to_read(self, path: str) -> Rule | None:
        """The rule that hides a path, if an approval opens it."""
        rule = self.hides(path)
        return rule if rule and (rule in ASKED_READS or rule in self.policy.asking.of_kind("read")) else None

    def forbids_writing(self, path: str) -> bool:
        """Whether no approval opens it."""
        return bool(self.frozen.match(path) or (self.hides(path) and not self.asks_to_read(path)))

    def rule_closing(self, path: str) -> Rule | None:
        return self.hides(path) or self.frozen.match(path) or self.asked_writes.match(path)

    def closes(self, path: str) -> bool:
        """Whether a command is kept from writing a path in a writable folder."""
        return bool(self.guarded(path) or self.rule_closing(path))

    def guarded(self, path: str) -> str | None:
        """The guarded file or folder that is or holds a real path, going by its name."""
        if not within_any(path, self.writable):
            return None
        for place in reversed([*lineage(path)]):
            folder, name = os.path.split(place.casefold())
            if name in AT_ANY_DEPTH - {".git"} and PACKAGES.isdisjoint(folder.split("/")):
                is_guarded = not any(within(top, place) for top in self.working)
            elif name in _IN_GIT:
                is_guarded = "/.git/" in f"{folder}/" and os.path.lexists(os.path.join(os.path.dirname(place), "HEAD"))
            else:
                tops = (top for top in (*self.working, *self.writable) if place.startswith(f"{top}/"))
                is_guarded = place in self.protected or any(place[len(top) + 1 :] in _TOP_NAMES for top in tops)
            if is_guarded and not any(within(path, at) and within(at, place) for at in self.working_spaces):
                return place
        return None

    def unenforced(self, *, holds_to_proxy: bool) -> tuple[Rule, ...]:
        """The rules that would hold for no call, or not everywhere."""
        spans = (span for cover in (self.denied, self.veiled, self.asked_reads) for span in cover.spans)
        domains = (*self.denied_domains, *self.allowed_domains) if self.allowed_domains and not holds_to_proxy else ()
        return (*dict.fromkeys(span.rule for span in spans if span.is_boundless), *domains)

    def _inside(self, folder: str) -> list[str]:
        return [top for top in self.working if within(top, folder)]

    def _listed(self, field: str) -> list[Rule]:
        return list(as_rules(self.settings, field).values())


def as_rules(settings: SandboxSettings, field: str) -> dict[str, Rule]:
    """Each path or host of one of the `LISTS` as a rule, so that it is matched, compared and cited as rules are."""
    key, tool = LISTS[field]
    anchor = "" if tool == "WebFetch" else "/"  # a rule's absolute path starts with two slashes
    sources = {value: source for name, value, source in settings.sources if name == field}
    return {
        value: Rule(f"sandbox.{key} {value}", tool, anchor + value, sources.get(value, settings.source))
        for value in getattr(settings, field)
    }


def _resolved(grants: Iterable[str], writable: Sequence[str]) -> list[str]:
    """The real path of each grant, unless it passes through a link that a command could have made."""
    real = {path: os.path.realpath(path) for path in grants}
    open_to_commands = [*writable, *real.values()]
    return [
        target
        for path, target in real.items()
        if not any(within_any(os.path.dirname(link), open_to_commands) for link in links_on(path))
    ]


def cite(rule: Rule) -> str:
    return f"{rule} ({rule.source})" if rule.source else str(rule)
