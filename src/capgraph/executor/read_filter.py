"""Keeping what Read rules cover out of the results of a search."""

import os
import stat

from capgraph.core.rules import Decision
from capgraph.policy.judges.steps import CallCheck
from capgraph.policy.rules.index import RuleList


class ReadFilter:
    """Which paths a search may show. `passes` runs for every file, so it makes only one `lstat` in most cases."""

    def __init__(self, check: CallCheck, decision: Decision | None) -> None:
        # An ask rule withholds files too, unless the user approved this call under that rule.
        approved = {reason.rule for reason in decision.reasons} if decision else set()
        asking = check.policy.asking
        if approved.intersection(check.policy.ask):
            asking = RuleList(rule for rule in check.policy.ask if rule not in approved)
        lists = (*check.denies, asking)
        self._denies_all = any(rules.every_path("read") for rules in lists)
        self._matchers = [paths for rules in lists if (paths := rules.paths("read", check.workspace))]
        self._defaults = check.defaults
        self._approved = approved
        self._real_folders: dict[str, str] = {}

    def passes(self, path: str) -> bool:
        if self._denies_all:
            return False
        real, is_dir = self._real_and_is_dir(path)
        if any(paths.match(path, is_dir, real=real) for paths in self._matchers):
            return False
        asks = self._defaults.on_read("ask", path, is_dir, real)
        return (asks is None or asks in self._approved) and not self._defaults.on_read("deny", path, is_dir, real)

    def _real_and_is_dir(self, path: str) -> tuple[str, bool]:
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            mode = 0
        if stat.S_ISLNK(mode):
            return os.path.realpath(path), os.path.isdir(path)
        folder, name = os.path.split(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name), stat.S_ISDIR(mode)
