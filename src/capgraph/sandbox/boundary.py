"""An agent's rules and settings, read as limits on its commands. Nothing here searches a folder tree."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property

from msgspec import Struct

from capgraph.core.paths import ancestors, within, within_any
from capgraph.core.rules import Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy import globs
from capgraph.policy import protections as defaults
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import kind_of
from capgraph.policy.rules.paths import PathMatcher, PathRules, placements
from capgraph.sandbox.layout import TEMP, links_on, outermost, temp_entry
from capgraph.system.folders import user_folder
from capgraph.system.git import main_git_folder

PROTECTED_AT_THE_TOP = (*sorted(defaults.PROTECTED_FILES), *(at for at in defaults.PROTECTED_FOLDERS if at != ".git"))
"""Protected in each working directory and writable folder. Deeper down, these names mostly belong to packages."""
PROTECTED_AT_ANY_DEPTH = frozenset({".git", ".claude", ".mcp.json", "capgraph.toml", "capgraph.snapshot.json"})
PACKAGE_FOLDERS = frozenset({"node_modules", "site-packages"})
"""Below these, only `.git` is protected."""
_PROTECTED_IN_GIT = ("config", "config.worktree", "hooks")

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
    """The limits on one agent's commands. A path is *closed* if a command may not write it, or not even read it."""

    def __init__(
        self,
        settings: SandboxSettings,
        workspace: Workspace,
        policy: Policy,
        disallowed: Sequence[Rule],
        read_only: bool,
    ) -> None:
        self.settings, self.workspace, self.policy, self.read_only = settings, workspace, policy, read_only
        self._defaults = defaults.protections(policy, workspace)
        root = os.path.realpath(workspace.root)
        self.working_dirs = [root, *_real_grants(workspace.extra, [root])]
        self.private_folders = [os.path.realpath(user_folder(kind)) for kind in ("state", "cache", "config")]
        """capgraph's own folders, which no command may read."""
        self.protected_paths = [path for path in workspace.protected if not within(root, os.path.realpath(path))]

        def denies(kind: str) -> list[Rule]:
            return [*policy.denying.of_kind(kind), *(rule for rule in disallowed if kind_of(rule) == kind)]

        self.read_denies = RulePaths(denies("read"), workspace)
        self.read_asks = RulePaths(policy.asking.of_kind("read"), workspace)
        self.deny_read = RulePaths(self._listed("deny_read"), workspace)
        """Unlike a Read deny, this setting lets `allow_read` reopen a path inside it."""
        self.write_denies = RulePaths(denies("edit") + self._listed("deny_write"), workspace)
        self.write_asks = RulePaths(policy.asking.of_kind("edit"), workspace)
        self.hidden_by_default = RulePaths(defaults.DENIED_READS, workspace), RulePaths(defaults.ASKED_READS, workspace)

        self.allowed_domains = [] if read_only else policy.allowing.of_kind("domain") + self._listed("allowed_domains")
        """A request can change things, so a read-only command has no network."""
        self.denied_domains = denies("domain") + self._listed("denied_domains")

    @cached_property
    def lifted(self) -> "RulePaths":
        """The paths that the user's allow rules take out of `hidden_by_default`."""
        return RulePaths(self._defaults.lifting, self.workspace, granting=True)

    @cached_property
    def allow_read(self) -> list[str]:
        listed = RulePaths(self._listed("allow_read"), self.workspace, granting=True).paths()
        return [path for path in _real_grants(listed, self.granted) if not within_any(path, self.private_folders)]

    @property
    def writable(self) -> list[str]:
        return [] if self.read_only else self.granted

    @cached_property
    def granted(self) -> list[str]:
        """What a command may write unless it is read-only."""
        rules = self.policy.allowing.of_kind("edit") + self._listed("allow_write")
        paths = [*RulePaths(rules, self.workspace, granting=True).paths(), *main_git_folder(self.working_dirs[0])]
        return outermost([*self.working_dirs, *_real_grants(paths, self.working_dirs)])

    @property
    def unprotected(self) -> list[str]:
        """The subfolders of protected folders that hold no configuration, such as a host's worktrees."""
        paths = (os.path.join(top, name) for top in self.working_dirs for name in defaults.OPEN_FOLDERS)
        return [path for path in paths if os.path.isdir(path) and os.path.realpath(path) == path]

    @cached_property
    def can_replace_temp(self) -> bool:
        """False if the user has opened the real /tmp to commands."""
        return not within_any(TEMP, self.granted) and TEMP not in self.allow_read and os.path.realpath(TEMP) == TEMP

    @cached_property
    def shared_temp(self) -> list[str]:
        """The entries of the real /tmp that hold something which the settings name, such as the project."""
        workspace = self.workspace
        named = (workspace.home, *workspace.readable, *self.settings.allow_unix_sockets, *self.private_folders)
        paths = (*self.granted, *self.allow_read, *map(os.path.realpath, named))
        return sorted(set(filter(None, map(temp_entry, paths))))

    def is_in_session_temp(self, path: str) -> bool:
        return within(path, TEMP) and self.can_replace_temp and not within_any(path, self.shared_temp)

    def holds_working_dir(self, path: str) -> bool:
        return any(within(top, path) for top in self.working_dirs)

    def hides(self, path: str) -> Rule | None:
        """The rule that keeps a command from reading a real path, unless its call opens the path."""
        return self._read_deny(path) or self._read_ask(path)

    def asks_to_read(self, path: str) -> Rule | None:
        """The rule that hides a path, if an approval would open it."""
        rule = self._read_ask(path)
        return rule if rule and not self._read_deny(path) else None

    def forbids_writing(self, path: str) -> bool:
        """Whether the path is closed even to an approved call."""
        return bool(self.write_denies.match(path) or self._read_deny(path))

    def rule_closing(self, path: str) -> Rule | None:
        return self.hides(path) or self.write_denies.match(path) or self.write_asks.match(path)

    def closes(self, path: str) -> bool:
        """Whether a command is kept from writing a path in a writable folder."""
        return bool(self.protecting(path) or self.rule_closing(path))

    def protecting(self, path: str) -> str | None:
        """The protected path that equals or contains this real path, going by names alone."""
        if not within_any(path, self.writable):
            return None
        for place in reversed([*ancestors(path)]):
            folder, name = os.path.split(place.casefold())
            if name in PROTECTED_AT_ANY_DEPTH - {".git"} and PACKAGE_FOLDERS.isdisjoint(folder.split("/")):
                is_protected = not self.holds_working_dir(place)
            elif name in _PROTECTED_IN_GIT:
                is_protected = "/.git/" in f"{folder}/" and os.path.lexists(f"{os.path.dirname(place)}/HEAD")
            else:
                tops = (top for top in (*self.working_dirs, *self.writable) if place.startswith(f"{top}/"))
                is_at_top = any(place[len(top) + 1 :] in PROTECTED_AT_THE_TOP for top in tops)
                is_protected = is_at_top or place in self.protected_paths
            if is_protected and not any(within(path, at) and within(at, place) for at in self.unprotected):
                return place
        return None

    def unenforced(self, *, enforces_proxy: bool) -> tuple[Rule, ...]:
        """The rules that the sandbox cannot enforce everywhere, whatever the call."""
        patterns = (each for paths in (self.read_denies, self.deny_read, self.read_asks) for each in paths.patterns)
        domains = (*self.denied_domains, *self.allowed_domains) if self.allowed_domains and not enforces_proxy else ()
        return (*dict.fromkeys(pattern.rule for pattern in patterns if pattern.is_unbounded), *domains)

    def _read_deny(self, path: str) -> Rule | None:
        if private := next((folder for folder in self.private_folders if within(path, folder)), None):
            projects = (top for top in self.working_dirs if within(top, private))
            if not within_any(path, [*map(os.path.realpath, self.workspace.readable), *projects]):
                return Rule(f"the privacy of {private}", "Read", f"/{private}")
        rule = self.deny_read.match(path) or self._defaults.on_read("deny", path, os.path.isdir(path))
        return self.read_denies.match(path) or self._unless_reopened(rule, path)

    def _read_ask(self, path: str) -> Rule | None:
        rule = self._defaults.on_read("ask", path, os.path.isdir(path))
        return self.read_asks.match(path) or self._unless_reopened(rule, path)

    def _unless_reopened(self, rule: Rule | None, path: str) -> Rule | None:
        return rule if rule and not within_any(path, self.allow_read) else None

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


def cite(rule: Rule) -> str:
    return f"{rule} ({rule.source})" if rule.source else str(rule)


def _real_grants(grants: Iterable[str], writable: Sequence[str]) -> list[str]:
    """The real path of each grant, unless it passes through a link that a command could have made."""
    real = {path: os.path.realpath(path) for path in grants}
    open_to_commands = [*writable, *real.values()]
    return [
        target
        for path, target in real.items()
        if not any(within_any(os.path.dirname(link), open_to_commands) for link in links_on(path))
    ]


class _RulePattern(Struct, frozen=True):
    """One reading of a path rule, split at its first wildcard."""

    rule: Rule
    prefix: str
    globs: tuple[str, ...]

    @property
    def is_recursive(self) -> bool:
        return "**" in self.globs

    @property
    def is_unbounded(self) -> bool:
        """Only a search of every disk could find all its matches."""
        return self.is_recursive and self.prefix == "/"


class RulePaths:
    """The paths that some rules cover. The patterns only narrow the search: the policy's own matcher decides."""

    def __init__(self, rules: Sequence[Rule], workspace: Workspace, *, granting: bool = False) -> None:
        self.rules, self._workspace, self._granting = rules, workspace, granting

    def match(self, path: str) -> Rule | None:
        return self._matcher.match(path, os.path.isdir(path)) if self.rules else None

    @cached_property
    def patterns(self) -> list[_RulePattern]:
        real = cache(os.path.realpath)  # most rules share an anchor
        return [pattern for rule in self._positive for pattern in self._patterns_of(rule, real)]

    @property
    def search_roots(self) -> set[str]:
        """The folders to search at any depth. An unbounded rule is looked for in the working directories."""
        recursive = (pattern for pattern in self.patterns if pattern.is_recursive)
        roots = (self._workspace.folders if pattern.is_unbounded else [pattern.prefix] for pattern in recursive)
        return set(map(os.path.realpath, {root for some in roots for root in some}))

    @cached_property
    def search_names(self) -> frozenset[str]:
        """The names to look for below `search_roots`."""
        return frozenset(_widened(pattern.globs[-1]) for pattern in self.patterns if pattern.is_recursive)

    def paths(self, found: Iterable[str] = ()) -> Iterator[str]:
        """The covered paths that exist, with links unresolved. `found` is a search for `search_names`."""
        roots, has_exemptions = self.search_roots, len(self._positive) < len(self.rules)
        candidates = {path for path in found if within_any(path, roots)} if roots else set()
        candidates.update(
            at for each in self.patterns if not each.is_recursive for at in _glob(each.prefix, each.globs)
        )
        # `d/**` with `!d/keep` covers what is in `d`, but not `d` itself.
        descends = has_exemptions and any((rule.argument or "").endswith("**") for rule in self._positive)
        pending = list(filter(_may_exist, candidates))
        while pending:
            path = pending.pop()
            if path in self._spelt_out or self._matcher.match(path, os.path.isdir(path) or not os.path.lexists(path)):
                yield path
            elif descends and os.path.isdir(path) and not os.path.islink(path):
                pending += (os.path.join(path, name) for name in self._workspace.files.names(path))

    @cached_property
    def _matcher(self) -> PathRules:
        return PathRules(self.rules, self._workspace, granting=self._granting)

    @cached_property
    def _positive(self) -> list[Rule]:
        return [rule for rule in self.rules if not PathMatcher.of(rule).exempts]

    @cached_property
    def _spelt_out(self) -> set[str]:
        """The paths that a restriction names exactly, for which the matcher need not be built."""
        if self._granting or len(self._positive) < len(self.rules):
            return set()
        literal = (pattern for pattern in self.patterns if not pattern.globs)
        return {pattern.prefix for pattern in literal if not (pattern.rule.argument or "").endswith(("/", "*"))}

    def _patterns_of(self, rule: Rule, real: Callable[[str], str]) -> Iterator[_RulePattern]:
        for placed in placements(rule, self._workspace, granting=self._granting):
            names = placed.names
            while names[-1:] == ("**",):
                names = names[:-1]
            # A restriction matches a name in either Unicode form, so a name that is not ASCII is searched for too.
            varies = [globs.is_glob(name) or not (self._granting or name.isascii()) for name in names]
            fixed = varies.index(True) if any(varies) else len(names)
            yield _RulePattern(rule, os.path.normpath(os.path.join(real(placed.folder), *names[:fixed])), names[fixed:])


def _may_exist(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _glob(path: str, names: Sequence[str]) -> Iterator[str]:
    if not names:
        yield path
        return
    wanted = _widened(names[0]).lower()
    with suppress(OSError):
        for name in os.listdir(path):
            if fnmatchcase(name.lower(), wanted):
                yield from _glob(os.path.join(path, name), names[1:])


def _widened(name: str) -> str:
    """A glob of `*` and `?` alone, which matches at least what the given glob does."""
    return re.sub(r"(?s)\[.*\]|\[|\\|.?[^\x00-\x7f]+", "*", name)
