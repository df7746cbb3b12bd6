"""From path rules to the paths that they cover now. This only narrows the search: the policy's matcher decides."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property

from msgspec import Struct

from capgraph.core.paths import within_any
from capgraph.core.rules import Rule
from capgraph.core.workspace import Workspace
from capgraph.policy import globs
from capgraph.policy.rules.paths import PathMatcher, PathRules, placements


class Span(Struct, frozen=True):
    """Where one reading of a rule can match."""

    rule: Rule
    path: str
    """What the pattern starts with, before any wildcard."""
    names: tuple[str, ...]
    """The rest of it."""

    @property
    def is_deep(self) -> bool:
        return "**" in self.names

    @property
    def is_boundless(self) -> bool:
        """Only a search of every disk could find all that it matches."""
        return self.is_deep and self.path == "/"


class Cover:
    """Some path rules, and the means to list what they match."""

    def __init__(self, rules: Sequence[Rule], workspace: Workspace, *, granting: bool = False) -> None:
        self._rules, self._workspace, self._granting = rules, workspace, granting
        plain = [rule for rule in rules if not PathMatcher.of(rule).exempts]
        self._has_exemptions = len(plain) < len(rules) and any((rule.argument or "").endswith("**") for rule in plain)
        real = cache(os.path.realpath)  # most rules share an anchor
        self._is_plain = not granting and len(plain) == len(rules)
        self.spans = [span for rule in plain for span in _spans(rule, workspace, granting, real)]

    @cached_property
    def matcher(self) -> PathRules:
        return PathRules(self._rules, self._workspace, granting=self._granting)

    @cached_property
    def _exact(self) -> set[str]:
        """The paths that a rule spells out, which spare us building the matcher."""
        spelt = (span for span in self.spans if not span.names and not (span.rule.argument or "").endswith(("/", "*")))
        return {span.path for span in spelt} if self._is_plain else set()

    def match(self, path: str) -> Rule | None:
        return self.matcher.match(path, os.path.isdir(path)) if self._rules else None

    @property
    def roots(self) -> set[str]:
        """The folders to search at any depth. A boundless rule is looked for in the working directories."""
        deep = [span for span in self.spans if span.is_deep]
        tops = (top for span in deep for top in (self._workspace.folders if span.is_boundless else [span.path]))
        return set(map(os.path.realpath, tops))

    @cached_property
    def last_names(self) -> frozenset[str]:
        """The names to search those folders for."""
        return frozenset(_widened(span.names[-1]) for span in self.spans if span.is_deep)

    def paths(self, found: Iterable[str] = ()) -> Iterator[str]:
        """The paths that are covered, links unresolved, given what that search found."""
        roots = self.roots
        candidates = {path for path in found if within_any(path, roots)} if roots else set()
        candidates.update(path for span in self.spans if not span.is_deep for path in _expand(span.path, span.names))
        for path in filter(_may_exist, candidates):
            if path in self._exact or self.matcher.match(path, is_dir=os.path.isdir(path) or not os.path.lexists(path)):
                yield path
            elif self._has_exemptions and os.path.isdir(path) and not os.path.islink(path):
                yield from self._inside(path)

    def _inside(self, folder: str) -> Iterator[str]:
        """`d/**` with `!d/keep` covers what is in `d`, but not `d`."""
        for name in self._workspace.files.names(folder):
            path = os.path.join(folder, name)
            if self.matcher.match(path, is_dir=os.path.isdir(path)):
                yield path
            elif os.path.isdir(path) and not os.path.islink(path):
                yield from self._inside(path)


def _may_exist(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _spans(rule: Rule, workspace: Workspace, granting: bool, real: Callable[[str], str]) -> Iterator[Span]:
    for placed in placements(rule, workspace, granting=granting):
        names = placed.names
        while names[-1:] == ("**",):
            names = names[:-1]
        fixed = next((at for at, name in enumerate(names) if _varies(name, granting)), len(names))
        yield Span(rule, os.path.normpath(os.path.join(real(placed.folder), *names[:fixed])), names[fixed:])


def _varies(name: str, granting: bool) -> bool:
    """A restriction matches a name in either Unicode form, so one that is not ASCII must be searched for."""
    return globs.is_glob(name) or not (granting or name.isascii())


def _expand(path: str, names: Sequence[str]) -> Iterator[str]:
    if not names:
        yield path
        return
    wanted = _widened(names[0]).lower()
    with suppress(OSError):
        for name in os.listdir(path):
            if fnmatchcase(name.lower(), wanted):
                yield from _expand(os.path.join(path, name), names[1:])


def _widened(name: str) -> str:
    """A glob of `*` and `?` alone, that matches at least what this one does."""
    return re.sub(r"(?s)\[.*\]|\[|\\|.?[^\x00-\x7f]+", "*", name)
