"""The settings and the policy, read as limits on files. It searches nothing, so it is cheap enough for `check`."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property

from capgraph.core.paths import within, within_any
from capgraph.core.rules import Rule
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.policy.rules import kind_of
from capgraph.sandbox.backend import Backend
from capgraph.sandbox.layout import links_on, outermost
from capgraph.sandbox.repositories import shared_with_worktree
from capgraph.sandbox.spans import Cover
from capgraph.system.folders import user_folder

_PROVIDER_LOGINS = (".claude/.credentials.json", ".codex/auth.json")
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
        self.logins = [os.path.join(workspace.home, name) for name in _PROVIDER_LOGINS]

        self.denied = Cover(self.denies_of("read"), workspace)
        self.veiled = Cover(self._listed("deny_read"), workspace)

        allowed = policy.allowing.of_kind("domain") + self._listed("allowed_domains")
        self.allowed_domains = [] if read_only else allowed
        """With none, there is no network. A request can change things, so a read-only command has none."""
        self.denied_domains = self.denies_of("domain") + self._listed("denied_domains")

    @cached_property
    def frozen(self) -> Cover:
        return Cover(self.denies_of("edit") + self._listed("deny_write"), self.workspace)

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
        paths = [*Cover(rules, self.workspace, granting=True).paths(), *shared_with_worktree(self.working[0])]
        return outermost([*self.working, *_resolved(paths, self.working)])

    def denies_of(self, kind: str) -> list[Rule]:
        return [rule for rule in self.denies if kind_of(rule) == kind]

    def unenforced(self, backend: Backend) -> tuple[Rule, ...]:
        """The rules that would not hold, or not everywhere."""
        hiding = [*self.denied.spans, *self.veiled.spans]
        spans = [span for span in hiding if span.is_boundless]
        others: list[Rule] = []
        if not backend.carves:
            spans += (span for span in (*hiding, *self.frozen.spans) if any(map(span.cuts_into, self.writable)))
            exposed = (folder for folder in self.own if within_any(folder, self.writable))
            others += (Rule(f"the privacy of {folder}", "Read", f"/{folder}") for folder in exposed)
        if self.allowed_domains and not backend.holds_to_proxy:
            others += (*self.denied_domains, *self.allowed_domains)
        return (*dict.fromkeys(span.rule for span in spans), *others)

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
