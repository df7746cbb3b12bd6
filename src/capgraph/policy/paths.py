"""The one path matcher: for calls, for filtering results, and for the sandbox."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from capgraph.core.paths import posix, within
from capgraph.core.rules import Rule
from capgraph.core.workspace import Workspace
from capgraph.policy import globs
from capgraph.policy.rules import pattern_of

_MOST_ENTRIES = 500_000
_FOLDERS_KEPT = 4_096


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


def placements(rule: Rule, workspace: Workspace, *, granting: bool) -> Iterator[Placed]:
    """Every reading of a rule's anchor. A list that restricts takes the wider ones too."""
    pattern = pattern_of(rule).removeprefix("!") if rule.argument else "//**"
    if posix(pattern) != pattern:
        pattern = "/" + posix(pattern)
    names = tuple(name for name in pattern.split("/") if name not in ("", "."))
    if pattern.startswith("//"):
        yield Placed("/", names)
    elif pattern.startswith("/"):
        yield Placed(rule.base or workspace.root, names)
        if not granting and names and names[0].strip("*"):  # nobody means the whole disk by `/**`
            yield Placed("/", names)
    elif names[:1] == ("~",) and not pattern.startswith("./"):
        yield Placed(workspace.home, names[1:])
    else:
        bare = len(names) == 1 or (not granting and names[1:2] == ("**",))
        floats = bare and not pattern.startswith("./") and names[0] != ".."
        names = ("**", *names) if floats else names
        everywhere = not granting and names[:1] == ("**",)
        for folder in workspace.folders if everywhere else (workspace.root,):
            yield Placed(folder, names, relative=True)


class _Ending(Struct, frozen=True):
    """What it means that a path has reached the end of a pattern."""

    rule: Rule
    position: int
    exempts: bool
    relative: bool
    folders_only: bool

    def is_lifted_by(self, other: "_Ending") -> bool:
        return other.exempts and self.relative and other.position > self.position and _file(other) == _file(self)


def _file(ending: _Ending) -> tuple[str, str] | None:
    source = ending.rule.source
    return (source.file, source.scope) if source else None


_Nodes = Sequence[globs.Node[_Ending]]


class PathRules:
    """An index over the path rules of one list. A rule with no argument covers every path.

    A `granting` list must match both a link and its target. Any other matches on either.
    """

    def __init__(self, rules: Iterable[Rule], workspace: Workspace, *, granting: bool) -> None:
        self.rules = tuple(rules)
        self._workspace = workspace
        self._granting = granting
        self._root: globs.Node[_Ending] = globs.Node()
        self._has_exemptions = any(pattern_of(rule).startswith("!") for rule in self.rules)
        self._anchors: dict[str, str] = {}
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
        if (rule is None) == self._granting:
            return rule
        real = real or self._workspace.files.real(path)
        return rule if real == path else self._covering(real, is_dir)

    def below(self, folder: str, *, links: bool = False) -> Iterator[tuple[str, Rule]]:
        """What the rules cover of the files now below a folder. May raise `TooManyFiles`.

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
        """Spares `below` a look at the disk for nearly every entry."""
        folder, _, name = posix(path).rpartition("/")
        return any(node.values for node in globs.step(self._enter(folder)[1], self._spelt(name)))

    def _covering(self, path: str, is_dir: bool) -> Rule | None:
        folder, _, name = posix(path).rstrip("/").rpartition("/")
        rule, nodes = self._enter(folder)
        return rule or self._standing(globs.step(nodes, self._spelt(name)) if name else nodes, is_dir)

    def _enter(self, folder: str) -> tuple[Rule | None, _Nodes]:
        """The first rule met on the way into a folder, and the nodes there. A search asks for the same one often."""
        entered = self._entered.get(folder)
        if entered is None:
            nodes = globs.start(self._root)
            rule = self._standing(nodes, True)
            for name in self._names(folder):
                nodes = globs.step(nodes, name)
                rule = rule or self._standing(nodes, True)
            if len(self._entered) >= _FOLDERS_KEPT:
                self._entered.clear()
            entered = self._entered[folder] = (rule, nodes)
        return entered

    def _standing(self, nodes: _Nodes, is_dir: bool) -> Rule | None:
        """The first rule that ends at these nodes and that no `!` lifts."""
        here = [end for node in nodes for end in node.values if is_dir or not end.folders_only]
        for ending in sorted(here, key=lambda end: end.position) if len(here) > 1 else here:
            if not ending.exempts and not any(ending.is_lifted_by(other) for other in here):
                return ending.rule
        return None

    def _add(self, rule: Rule, position: int, placed: Placed) -> None:
        pattern = pattern_of(rule)
        exempts = pattern.startswith("!")
        ending = _Ending(rule, position, exempts, placed.relative, folders_only=pattern.endswith("/"))
        # `d/**` shuts `d` itself, so no `!` opens a file in it. `**` names no folder, and leaves `!` its use.
        names_a_folder = not self._granting and not (placed.relative and set(placed.names) == {"**"})
        grants_subfolders = self._granting and ending.folders_only  # `d/**/`, as git reads it
        covers_folder = not (exempts or grants_subfolders) and (names_a_folder or not self._has_exemptions)
        folders, names = self._fixed_part(placed)
        for folder in folders:
            node = self._root
            for name in self._names(folder):
                node = node.literal(name)
            for name in names[:-1]:
                node = node.pattern(self._spelt(name))
            if names and names[-1] == "**":
                if covers_folder:
                    node.values.append(_Ending(rule, position, False, placed.relative, folders_only=True))
                node = node.pattern("**").pattern("*")
            elif names:
                node = node.pattern(self._spelt(names[-1]))
            node.values.append(ending)

    def _fixed_part(self, placed: Placed) -> tuple[set[str], tuple[str, ...]]:
        """Each spelling of the path that a pattern starts with, and the rest of the pattern."""
        count = next((at for at, name in enumerate(placed.names) if globs.is_glob(name)), len(placed.names))
        if placed.folder not in self._anchors:
            self._anchors[placed.folder] = self._workspace.files.real(placed.folder)
        anchors = (placed.folder, self._anchors[placed.folder])
        folders = {posixpath.normpath(posixpath.join(posix(at), *placed.names[:count])) for at in anchors}
        # A link that came with the project must not widen a grant.
        if count and not (self._granting and any(within(at, self._workspace.root) for at in folders)):
            folders |= {self._workspace.files.real(folder) for folder in folders}
        return folders, placed.names[count:]

    def _names(self, path: str) -> list[str]:
        return [name for name in self._spelt(posix(path)).split("/") if name]

    def _spelt(self, text: str) -> str:
        return text.casefold() if self._folds else text


def _at_the_top(rule: Rule, placed: Placed, workspace: Workspace) -> Placed | None:
    """`.env` read as `./.env` too, so that it covers the target if that file is a link."""
    if placed.names[:1] != ("**",) or len(placed.names) < 2 or pattern_of(rule).startswith("!"):
        return None
    name = placed.names[1]
    if globs.is_glob(name) or workspace.files.kind(posixpath.join(placed.folder, name)) is None:
        return None
    return Placed(placed.folder, placed.names[1:], placed.relative)


def _ignores_case(workspace: Workspace) -> bool:
    swapped = workspace.root.swapcase()
    return swapped != workspace.root and workspace.files.kind(swapped) is not None
