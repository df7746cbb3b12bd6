"""`Read(path)` and `Edit(path)`: rules on files. One matcher serves calls, search results and the sandbox."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import Action, Reads, Writes
from capgraph.core.paths import posix, within
from capgraph.core.rules import Rule, Verdict
from capgraph.core.text import composed
from capgraph.core.workspace import Workspace
from capgraph.policy import globs
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.rules.matcher import Advice, Entry, Key, Matcher, fixed_start, unusual_spelling, without_field

_MOST_ENTRIES = 500_000
_FOLDERS_KEPT = 4_096
_SYSTEM_FOLDERS = frozenset(
    {"etc", "home", "Users", "usr", "var", "tmp", "opt", "root", "mnt", "private", "proc", "dev", "srv", "Volumes"}
)


class PathMatcher(Matcher):
    """A gitignore pattern. `PathRules` does the matching, since a `!` rule changes what its neighbours match."""

    def __init__(self, tool: str, argument: str) -> None:
        super().__init__(tool, without_field(argument))
        self.exempts = self.pattern.startswith("!")
        self.folders_only = self.pattern.endswith("/")

    @classmethod
    def covers(cls, wide: Entry, narrow: Entry, workspace: Workspace) -> bool:
        outer, inner = _absolute_patterns(wide, workspace), _absolute_patterns(narrow, workspace)
        if wide.holes:
            return outer == inner and set(wide.holes) <= set(narrow.holes)
        return all(any(_includes(one, other) for one in outer) for other in inner)

    @classmethod
    def suggest(cls, action: Action, workspace: Workspace) -> list[str]:
        """A rule for the path and one for its target, since a grant must cover both."""
        if not isinstance(action, Reads | Writes) or isinstance(action, Reads) != (cls.kind == "read"):
            return []
        paths = (action.path, workspace.files.real(action.path))
        return [f"{cls.kind.title()}({_pattern_for(path, workspace)})" for path in paths]

    def why_not_granting(self) -> Advice | None:
        if self.exempts:
            return "`!` exempts only in deny and ask lists", "put the path in the deny or ask list"
        return None

    def warnings(self, rule: Rule, verdict: Verdict) -> Iterable[Advice]:
        yield from unusual_spelling(rule, f"{self.kind.title()}({self.pattern})")
        top = self.pattern[1:].partition("/")[0] if self.pattern.startswith("/") else ""
        if top and (top in _SYSTEM_FOLDERS or (rule.base or "").startswith(f"/{top}/")):
            reading = "is not an absolute path" if verdict == "allow" else "is also read as an absolute path"
            message = f"{rule} {reading}: a single / starts at {rule.base or 'the project root'}"
            yield message, f"write {self.kind.title()}(/{self.pattern}) for the absolute path"

    @classmethod
    def keys(cls, entry: Entry, workspace: Workspace) -> list[Key]:
        return [fixed_start("/", *names) for names in _absolute_patterns(entry, workspace)]


class ReadMatcher(PathMatcher):
    kind = "read"


class EditMatcher(PathMatcher):
    kind = "edit"


class TooManyFiles(Exception):
    """A folder is too large to search for what the rules cover."""


def shown(path: str, workspace: Workspace) -> str:
    """The path as the user would name it."""
    for folder, prefix in ((workspace.root, ""), (workspace.home, "~/")):
        if within(path, folder):
            return prefix + posix(path)[len(posix(folder)) :].lstrip("/") or "."
    return path


class Placed(Struct, frozen=True):
    """One reading of a path rule: a real folder, and the patterns for the names below it."""

    folder: str
    names: tuple[str, ...]
    relative: bool = False
    """The rule's pattern has no anchor of its own. Only such a rule can have exceptions made to it by `!`."""

    def split(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names before the first that holds a wildcard, and the rest."""
        for at, name in enumerate(self.names):
            if globs.is_glob(name):
                return self.names[:at], self.names[at:]
        return self.names, ()


def placements(rule: Rule, workspace: Workspace, *, granting: bool) -> Iterator[Placed]:
    """Every reading of where a rule's pattern starts. A list that restricts takes the wider readings too."""
    pattern = PathMatcher.of(rule).pattern.removeprefix("!") if rule.argument else "//**"
    if posix(pattern) != pattern:
        pattern = "/" + posix(pattern)
    names = tuple([name for name in pattern.split("/") if name not in ("", ".")])
    if pattern.startswith("//"):
        yield Placed("/", names)
    elif pattern.startswith("/"):
        yield Placed(rule.base or workspace.root, names)
        if not granting and names and names[0].strip("*"):  # nobody means the whole disk by `/**`
            yield Placed("/", names)
    elif names[:1] == ("~",) and not pattern.startswith("./"):
        yield Placed(workspace.home, names[1:])
    else:
        # As in gitignore, a lone name matches at any depth. To restrict, so does `name/**`, in every working folder.
        bare = len(names) == 1 or (not granting and names[1:2] == ("**",))
        floats = bare and not pattern.startswith("./") and names[0] != ".."
        names = ("**", *names) if floats else names
        everywhere = not granting and names[:1] == ("**",)
        for folder in workspace.folders if everywhere else (workspace.root,):
            yield Placed(folder, names, relative=True)


class _PatternEnd(Struct, frozen=True):
    """The value of a node in the automaton where a rule's pattern ends."""

    rule: Rule
    position: int
    exempts: bool
    relative: bool
    folders_only: bool

    def is_lifted_by(self, other: "_PatternEnd") -> bool:
        """As in gitignore, a `!` rule makes exceptions only to the rules above it in its own file."""
        return other.exempts and self.relative and other.position > self.position and _file(other) == _file(self)


def _file(end: _PatternEnd) -> tuple[str, str] | None:
    source = end.rule.source
    return (source.file, source.scope) if source else None


_Node = globs.GlobNode[_PatternEnd]
_Nodes = Sequence[_Node]


class _Anchor(Struct, frozen=True):
    """A folder that patterns start at. Many rules share one, so the disk is asked about it once."""

    spellings: dict[str, _Node]
    """The folder and its real path, each with its node."""
    entries: frozenset[str]


class PathRules:
    """An index over the path rules of one list. A rule with no argument covers every path.

    A `granting` list must match both a link and its target. A list that restricts matches on either.
    """

    def __init__(self, rules: Iterable[Rule], workspace: Workspace, *, granting: bool) -> None:
        self.rules = tuple(rules)
        self._workspace = workspace
        self._granting = granting
        self._root: _Node = globs.GlobNode()
        self._has_exemptions = any(PathMatcher.of(rule).exempts for rule in self.rules)
        self._anchors: dict[str, _Anchor] = {}
        self._entered: dict[str, tuple[Rule | None, _Nodes]] = {}
        self._folds = bool(self.rules) and not granting and _ignores_case(workspace)
        for position, rule in enumerate(self.rules):
            for placed in placements(rule, workspace, granting=granting):
                self._add(rule, position, placed)
                if not granting and (top := _at_the_top(rule, placed, workspace)):
                    self._add(rule, position, top)

    def __bool__(self) -> bool:
        return bool(self.rules)

    def match(self, path: str, is_dir: bool = False, *, real: str | None = None) -> Rule | None:
        """The rule that covers the path or a folder above it. Pass `real` if the links are already resolved."""
        if not self.rules:
            return None
        rule = self._covering(path, is_dir)
        if (rule is None) == self._granting:  # the link alone has failed a grant, or met a restriction
            return rule
        real = real or self._workspace.files.real(path)
        return rule if real == path else self._covering(real, is_dir)

    def below(self, folder: str, *, links: bool = False) -> Iterator[tuple[str, Rule]]:
        """Each path now below a folder that a rule covers, with that rule. May raise `TooManyFiles`.

        With `links`, that includes whatever the links below it lead to.
        """
        files = self._workspace.files
        tops = list(dict.fromkeys((folder, files.real(folder)))) if self.rules else []
        for top in tops:
            for count, (path, is_link) in enumerate(files.walk(top) if links else self._entries(top)):
                if count > _MOST_ENTRIES:
                    raise TooManyFiles(folder)
                followed = links and is_link
                if not (followed or self._may_end_at(path)):
                    continue
                is_dir = files.kind(path) == "folder"
                if rule := self.match(path, is_dir, real=None if followed else path):
                    yield path, rule
                elif followed and is_dir and not any(within(files.real(path), seen) for seen in tops):
                    tops.append(files.real(path))

    def _entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """The entries below a folder, less the branches that no pattern leads into."""
        files, nodes = self._workspace.files, self._enter(folder)[1]
        if any(node.repeats for node in nodes):
            yield from files.walk(folder)
        elif nodes:
            for name in files.names(folder):
                if globs.step(nodes, self._spelt(name)):
                    yield posixpath.join(folder, name), False
                    yield from self._entries(posixpath.join(folder, name))

    def _may_end_at(self, path: str) -> bool:
        """Whether any pattern ends at the path. This spares `below` a look at the disk for nearly every entry."""
        folder, _, name = posix(path).rpartition("/")
        return any(node.values for node in globs.step(self._enter(folder)[1], self._spelt(name)))

    def _covering(self, path: str, is_dir: bool) -> Rule | None:
        folder, _, name = posix(path).rstrip("/").rpartition("/")
        rule, nodes = self._enter(folder)
        if rule or not nodes:
            return rule
        return self._rule_ending_at(globs.step(nodes, self._spelt(name)) if name else nodes, is_dir)

    def _enter(self, folder: str) -> tuple[Rule | None, _Nodes]:
        """The first rule met on the way into a folder, and the nodes there. Cached, since a search asks often."""
        entered = self._entered.get(folder)
        if entered is None:
            nodes = globs.start(self._root)
            rule = self._rule_ending_at(nodes, True)
            for name in self._names(folder):
                nodes = globs.step(nodes, name)
                rule = rule or self._rule_ending_at(nodes, True)
            if len(self._entered) >= _FOLDERS_KEPT:
                self._entered.clear()
            entered = self._entered[folder] = (rule, nodes)
        return entered

    def _rule_ending_at(self, nodes: _Nodes, is_dir: bool) -> Rule | None:
        """The first rule that ends at these nodes and that no `!` lifts."""
        here = [end for node in nodes for end in node.values if is_dir or not end.folders_only]
        for end in sorted(here, key=lambda end: end.position) if len(here) > 1 else here:
            if not end.exempts and not any(end.is_lifted_by(other) for other in here):
                return end.rule
        return None

    def _add(self, rule: Rule, position: int, placed: Placed) -> None:
        matcher = PathMatcher.of(rule)
        end = _PatternEnd(rule, position, matcher.exempts, placed.relative, matcher.folders_only)
        fixed, rest = placed.split()
        for node in self._nodes_at(placed.folder, fixed):
            for name in rest[:-1]:
                node = node.pattern(self._spelt(name))
            if rest[-1:] == ("**",):
                if self._covers_own_folder(matcher, placed):
                    node.values.append(replace(end, folders_only=True))
                node = node.pattern("**").pattern("*")
            elif rest:
                node = node.pattern(self._spelt(rest[-1]))
            node.values.append(end)

    def _covers_own_folder(self, matcher: PathMatcher, placed: Placed) -> bool:
        """Whether `d/**` covers `d` itself. In a restriction it does, so that no `!` opens a file in `d`.

        A lone `**` names no folder, so `!` still works under it. An allow of `d/**/` is for the subfolders, as in git.
        """
        if matcher.exempts or (self._granting and matcher.folders_only):
            return False
        names_a_folder = not self._granting and not (placed.relative and set(placed.names) == {"**"})
        return names_a_folder or not self._has_exemptions

    def _nodes_at(self, folder: str, fixed: tuple[str, ...]) -> list[_Node]:
        """The node for each spelling of the path that a pattern starts with: as written, and with links resolved."""
        files = self._workspace.files
        if folder not in self._anchors:
            spellings = {at: self._node_at(posixpath.normpath(posix(at))) for at in (folder, files.real(folder))}
            self._anchors[folder] = _Anchor(spellings, frozenset(files.names(folder)))
        anchor = self._anchors[folder]
        # A path that is not there has no links to resolve. The listing is for dangling links, which `kind` misses.
        if not fixed or not (".." in fixed or fixed[0] in anchor.entries or files.kind(f"{folder}/{fixed[0]}")):
            names = [*map(self._spelt, fixed)]
            return [reduce(globs.GlobNode.literal, names, node) for node in anchor.spellings.values()]
        paths = {posixpath.normpath(posixpath.join(posix(at), *fixed)) for at in anchor.spellings}
        # A link that came with the project must not widen a grant.
        if not (self._granting and any(within(path, self._workspace.root) for path in paths)):
            paths |= set(map(files.real, paths))
        return [*map(self._node_at, paths)]

    def _node_at(self, path: str) -> _Node:
        return reduce(globs.GlobNode.literal, self._names(path), self._root)

    def _names(self, path: str) -> list[str]:
        return [name for name in self._spelt(posix(path)).split("/") if name]

    def _spelt(self, text: str) -> str:
        """A restriction ignores Unicode forms, and case too where the file system does."""
        text = text if self._granting else composed(text)
        return text.casefold() if self._folds else text


def _at_the_top(rule: Rule, placed: Placed, workspace: Workspace) -> Placed | None:
    """A restriction on `.env` is read as `./.env` too, so that it covers the target if that file is a link."""
    if placed.names[:1] != ("**",) or len(placed.names) < 2 or PathMatcher.of(rule).exempts:
        return None
    name = placed.names[1]
    if globs.is_glob(name) or workspace.files.kind(posixpath.join(placed.folder, name)) is None:
        return None
    return Placed(placed.folder, placed.names[1:], placed.relative)


def _ignores_case(workspace: Workspace) -> bool:
    swapped = workspace.root.swapcase()
    return swapped != workspace.root and workspace.files.kind(swapped) is not None


# Suggesting and comparing rules


def _pattern_for(path: str, workspace: Workspace) -> str:
    """The pattern that matches just this file, or all that is in this folder."""
    name = globs.escape(posix(shown(path, workspace)))
    if within(path, workspace.root):
        name = name if name == "." else f"./{name}"
    elif name.startswith("/"):
        name = f"/{name}"
    return posixpath.join(name, "**") if workspace.files.kind(path) == "folder" else name


def stays_in_project(entry: Entry, workspace: Workspace) -> bool:
    return all(within("/" + "/".join(names), workspace.root) for names in _absolute_patterns(entry, workspace))


@lru_cache(maxsize=4096)
def _absolute_patterns(entry: Entry, workspace: Workspace) -> frozenset[tuple[str, ...]]:
    """Each reading of a path rule, as patterns for the names from the root of the disk."""
    readings = set()
    for placed in placements(entry.rule, workspace, granting=entry.granting):
        fixed, rest = placed.split()
        start = posixpath.normpath(posixpath.join(posix(placed.folder), *fixed))
        if PathMatcher.of(entry.rule).folders_only and rest[-1:] != ("**",):
            rest += ("**",)
        follows_links = not (entry.granting and within(start, workspace.root))
        for folder in {start, posix(workspace.files.real(start)) if follows_links else start}:
            readings.add((*(globs.escape(name) for name in folder.split("/") if name), *rest))
    return frozenset(readings)


def _includes(wide: tuple[str, ...], narrow: tuple[str, ...]) -> bool:
    """Whether one pattern matches all that another does. A pattern that matches a folder covers all that is in it."""
    reached = {0}
    for position, name in enumerate(wide):
        if name == "**" and position == len(wide) - 1:
            return any(at < len(narrow) for at in reached)
        if name == "**":
            reached = set(range(min(reached, default=len(narrow) + 1), len(narrow) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(narrow) and _name_includes(name, narrow[at])}
    return bool(reached)


def _name_includes(wide: str, narrow: str) -> bool:
    plain = not globs.is_glob(wide.replace("*", "")) and not set(narrow) & set("[\\")
    return wide == narrow or (plain and narrow != "**" and wildcard_matches(wide, narrow))
