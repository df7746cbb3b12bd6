"""`find`: which paths each of its actions gets, and what it does to them."""

import re

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES, Filter
from capgraph.shell.globs import caseless, is_pattern
from capgraph.shell.interpret import name_glob
from capgraph.shell.invocation import Inner, Invocation
from capgraph.shell.special.wrappers import filled
from capgraph.shell.values import Listed, PathTree, known, may_be_option, word_set

VALUED = word_set("""
    -name -iname -path -ipath -wholename -iwholename -regex -iregex -regextype -lname -ilname -type -xtype -size -perm
    -user -group -uid -gid -links -inum -fstype -mtime -mmin -atime -amin -ctime -cmin -used -newer -anewer -cnewer
    -samefile -maxdepth -mindepth -printf -context -D
""")
WRITING = ("-fprint", "-fprint0", "-fprintf", "-fls")
RUNNING = ("-exec", "-ok", "-execdir", "-okdir")


class Passed(Struct, frozen=True):
    """What is sure of a path that has passed the tests so far."""

    filter: Filter = Filter()
    files_only: bool = False


def find(call: Invocation) -> None:
    _Find(call).read()


class _Find:
    def __init__(self, call: Invocation) -> None:
        self.call = call
        self.words = list(call.words[1:])
        """The words that are still to be read."""
        self.roots: list[str] = []
        self.links = "-L" in call.words or "-follow" in call.words
        self.depths = [value for name, value in zip(call.words, call.words[1:], strict=False) if name == "-maxdepth"]
        self.printed: list[Passed] = []
        self.prints_more = False

    def read(self) -> None:
        while self.words and re.fullmatch(r"-[HLPEXdsx]|-O\d|--", self.words[0]):
            del self.words[0]
        while self.words and not self.words[0].startswith("-") and self.words[0] not in ("(", "!"):
            self.roots.append(self._take())
        self.roots = self.roots or [HOLE if "-files0-from" in self.words else "."]
        for root in self.roots:
            self.call.look(root)
        given = self._prunes()
        passed = self._alternatives(given, 0)
        if given != Passed():  # with no action, what is pruned is printed too
            passed = Passed()
        while self.words:
            self._alternatives(Passed(), 0)
            self.prints_more = True
        if not self.prints_more:
            self.call.output = self._paths(*self.printed or [passed])
        lists = self.printed or not self.prints_more or {"-ls", "-printf"}.intersection(self.call.words)
        if (
            lists
            and isinstance(listed := self._paths(*self.printed or [passed]), Listed)
            and not self._shows_no_files()
        ):
            for tree in listed.trees:
                self.call.list_below(tree.root, tree.filter)

    def _shows_no_files(self) -> bool:
        words = " ".join(self.call.words)
        return "-delete" in words or (" -type d" in words and not re.search(r" (?:-o|-or|!|-not|,) ", words))

    def _prunes(self) -> Passed:
        """Read each leading `-path X -prune -o`. Options that have the tests skipped or put off defeat it."""
        passed = Passed()
        if not {"-depth", "-d", "-delete", "-mindepth"}.isdisjoint(self.call.words):
            return passed
        while self.words[2:4] == ["-prune", "-o"] and self.words[0] in ("-path", "-name") and known(self.words[1]):
            test, value = self.words[:2]
            del self.words[:4]
            passed = self._narrowed(passed, test, value, negated=True)
            if test == "-path":
                passed = self._narrowed(passed, "-path", f"{value}/*", negated=True)
            elif not is_pattern(value):
                passed = self._narrowed(passed, "-path", f"*/{value}/*", negated=True)
        return passed

    def _narrowed(self, passed: Passed, test: str, value: str, negated: bool) -> Passed:
        start = self.roots[0].rstrip("/") + "/"
        if test != "-path" or len(self.roots) > 1 or self.links or not re.fullmatch(r"[\w./-][\w./*-]*", value):
            return _by_name(passed, test, value, negated)
        if not value.startswith(start):
            return passed
        narrowing, glob = passed.filter, value.removeprefix(start)
        narrowing = replace(narrowing, omit=(*narrowing.omit, glob)) if negated else replace(narrowing, under=glob)
        return replace(passed, filter=narrowing)

    def _take(self, *, value: bool = False) -> str:
        word = self.words.pop(0) if self.words else ""
        if may_be_option(word) and (HOLES in word or not value):
            self.call.unknown("a computed word may be an action such as -exec or -delete")
        return word

    def _alternatives(self, given: Passed, depth: int) -> Passed:
        """Read up to a closing parenthesis. Gives what is sure when the whole is true."""
        branches, passed, negated = [], given, False
        while self.words and (word := self._take()) != ")":
            if word in ("!", "-not"):
                negated = not negated
                continue
            if word in ("-o", "-or", ","):
                branches.append(passed)
                passed = given
            elif word == "(" and depth < 16:
                inside = self._alternatives(passed, depth + 1)
                passed = passed if negated else inside
            elif word == "(":
                self.call.unknown("its expression nests too deeply")
            else:
                passed = self._primary(word, passed, negated)
            negated = False
        if not branches:
            return passed
        branches.append(passed)
        names = [glob for branch in branches for glob in branch.filter.only]
        only = tuple(dict.fromkeys(names)) if all(branch.filter.only for branch in branches) else ()
        return Passed(replace(given.filter, only=only), all(branch.files_only for branch in branches))

    def _primary(self, word: str, passed: Passed, negated: bool) -> Passed:
        if word in VALUED or word.startswith("-newer"):
            self.prints_more |= word == "-printf"
            return self._narrowed(passed, word, self._take(value=True), negated)
        if word in ("-print", "-print0"):
            self.printed.append(passed)
        elif word == "-delete":
            self.call.write(self._paths(passed), removes=True)
        elif word in WRITING:
            self.call.write(self._take(value=True))
            if word == "-fprintf":
                self._take(value=True)
        elif word == "-files0-from":
            self.call.read(self._take(value=True))
        elif word in RUNNING:
            self._command(passed, here=not word.endswith("dir"))
        self.prints_more |= word == "-ls" or word in RUNNING
        return passed

    def _command(self, passed: Passed, *, here: bool) -> None:
        words: list[str] = []
        word = ""
        while self.words and (word := self._take(value=True)) != ";" and (word, words[-1:]) != ("+", ["{}"]):
            if word == HOLE and any(later.startswith("-") for later in self.words):
                self.call.unknown("a computed word may end the command and leave the rest to find")
            words.append(word)
        paths = self._paths(passed, absolute=not here)
        if word == "+":
            paths = Listed(paths.trees, HOLES) if isinstance(paths, Listed) else HOLES
        if words:
            command = tuple(filled(word, "{}", paths) for word in words)
            self.call.inners.append(Inner(command, self.call.cwd if here else None))

    def _paths(self, *passes: Passed, absolute: bool = False) -> str:
        roots = self.roots
        if absolute:
            roots = [path for root in roots for path in self.call.ledger.resolve(root, self.call.cwd) or [HOLE]]
        if not all(map(known, roots)):
            return HOLE
        shallow = ("*",) if self.depths == ["1"] else ()
        return Listed(
            PathTree(root, replace(each.filter, links=self.links, prune=each.filter.prune + shallow), each.files_only)
            for root in roots
            for each in passes
        )


def _by_name(passed: Passed, test: str, value: str, negated: bool) -> Passed:
    narrowing = passed.filter
    if test == "-type" and not negated:
        return replace(passed, files_only=passed.files_only or value == "f")
    if test == "-path" and negated and (folder := re.fullmatch(r"\*/([\w.-]+)/\*", value)):
        return replace(passed, filter=replace(narrowing, prune=(*narrowing.prune, folder[1])))
    if test not in ("-name", "-iname") or not (glob := name_glob(value)) or (test == "-iname" and "[" in glob):
        return passed
    if test == "-iname":
        glob = caseless(glob)
    if negated:
        return replace(passed, filter=replace(narrowing, skip=(*narrowing.skip, glob)))
    return replace(passed, filter=replace(narrowing, only=narrowing.only or (glob,)))
