"""`grep`, `rg`, `fd` and `find`: which files they search, which they name, and what they run on those."""

import re

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES, Filter
from capgraph.shell.globs import caseless, is_pattern
from capgraph.shell.programs.invocation import Inner, Invocation, Readers
from capgraph.shell.programs.options import Arguments
from capgraph.shell.programs.outputs import same_lines
from capgraph.shell.programs.roles import apply, apply_options, filter_of, name_glob, read_by_table
from capgraph.shell.programs.wrappers import filled
from capgraph.shell.words import NUMBER, Listed, PathTree, known, may_be_option, single, word_set

FILE_TYPES = {
    "py": "*.py *.pyi", "python": "*.py *.pyi", "rust": "*.rs", "go": "*.go", "ts": "*.ts *.tsx *.cts *.mts",
    "js": "*.js *.jsx *.cjs *.mjs *.vue", "java": "*.java *.jsp *.jspx *.properties", "toml": "*.toml Cargo.lock",
    "md": "*.md *.mdx *.markdown *.mdown *.mdwn *.mkd *.mkdn", "yaml": "*.yaml *.yml", "css": "*.css *.scss",
    "html": "*.html *.htm *.ejs", "c": "*.[chH] *.[chH].in *.cats", "sql": "*.sql *.psql", "kotlin": "*.kt *.kts",
    "json": "*.json *.sarif composer.lock", "php": "*.php *.php[3-8] *.pht *.phtml", "cs": "*.cs", "csharp": "*.cs",
    "cpp": "*.[ChH] *.[ch]pp *.[ch]xx *.cc *.hh *.inl *.in", "swift": "*.swift", "scala": "*.scala *.sbt",
    "ruby": "*.rb *.rbw *.rake *.gemspec .irbrc Gemfile Rakefile config.ru", "dart": "*.dart", "lua": "*.lua",
}  # fmt: skip
GREP_SELECTS = "-v -i -E -F -e -w -x"
GREP_NAMES = "-l -L --files-with-matches -r -R -i -E -F -e -w -I -Z -s -n -H --null --include --exclude --exclude-dir"


def grep(call: Invocation) -> None:
    recurses = any(word.endswith(("recurse", "=rec")) for word in call.words) or call.name == "rgrep"
    implied = ("-r",) if recurses else ()
    arguments = apply(call, call.program, (*implied, *call.words[1:]))
    call.plain = call.plain[len(implied) :]
    files = arguments.subjects
    one_input = len(files) < 2 and HOLES not in "".join(files)
    if not files and arguments.only(GREP_SELECTS):
        call.output = _matching(same_lines(call), arguments)
    elif arguments.has("-c") and arguments.only(f"{GREP_SELECTS} -c") and one_input:
        call.output = NUMBER
    elif arguments.has("-l", "-L", "--files-with-matches") and arguments.only(GREP_NAMES):
        call.output = _named(["."] if not files and arguments.has("recursive") else files, filter_of(arguments))


def _matching(lines: str, arguments: Arguments) -> str:
    """The paths that get through `grep '\\.py$'`, or `grep -E '\\.(py|go)$'`."""
    endings = r"\\\.(?:(\w+)|\((\w+(?:\|\w+)*)\))\$"
    found = arguments.only("-E") and re.fullmatch(endings, " ".join(arguments.operands))
    if not found or not isinstance(lines, Listed) or (found[2] and not arguments.has("-E")):
        return lines
    only = tuple(f"*.{ending}" for ending in (found[1] or found[2]).split("|"))
    return Listed((_ending_in(tree, only) for tree in lines.trees), str(lines))


def _ending_in(tree: PathTree, only: tuple[str, ...]) -> PathTree:
    narrowing = tree.filter or Filter()
    return replace(tree, filter=replace(narrowing, only=narrowing.only or only))


def fd(call: Invocation) -> None:
    """Read simple uses of `fd`, in which `-e` filters and hidden files are skipped. Other uses go by the table."""
    words = call.words[1:]
    at = next((at for at, word in enumerate(words) if word in call.program.command.split()), len(words))
    arguments, command = Arguments(call.program, words[:at]), words[at + 1 :]
    roots, endings = arguments.operands[1:] or ["."], arguments.values("-e", "--extension")
    if (
        not arguments.only("-e --extension -t --type -d -0")
        or not all(map(str.isalnum, endings))
        or any(not known(word) or word == ";" or ("{" in word and word != "{}") for word in (*roots, *command))
    ):
        read_by_table(call)
        return
    narrowing = Filter(only=tuple(f"*.{caseless(ending)}" for ending in endings), skip=(".*",), prune=(".*",))
    paths = Listed((PathTree(root, narrowing) for root in roots), HOLES)
    for root in roots:
        call.look(root)
    if command:
        call.start([paths if word == "{}" else word for word in (command if "{}" in command else (*command, "{}"))])
    else:
        call.output = single(paths)


def _choices(glob: str) -> list[str]:
    found = re.fullmatch(r"([^{}]*)\{([^{}]*)\}([^{}]*)", glob)
    return [found[1] + choice + found[3] for choice in found[2].split(",")] if found else [glob]


def ripgrep(call: Invocation) -> None:
    arguments = call.arguments()
    apply_options(call, call.program, arguments)
    call.plain = tuple(arguments.words)
    roots = arguments.subjects
    roots += [word for word in arguments.operands[:1] if HOLES in word]
    if all(HOLES in root for root in roots) and (call.stdin is None or arguments.has("--files")):
        roots.append(".")
    narrowing = _ripgrep_filter(arguments)
    for root in roots if not arguments.has("--version", "--type-list", "--help") else ():
        if arguments.has("--files"):
            call.look(root)
        else:
            call.read(root, recursive=True, filter=narrowing)
    naming = "-l --files --files-with-matches -i -F -w -e -g --glob -t --type -0 --hidden"
    if arguments.has("-l", "--files", "--files-with-matches") and arguments.only(naming):
        call.output = _named(roots, narrowing)


def _ripgrep_filter(arguments: Arguments) -> Filter:
    """Hidden files are passed over, unless an option or a glob or type that matches them brings them in."""
    globs = [glob.removeprefix("**/") for glob in arguments.values("-g", "--glob")]
    wanted = [name_glob(each) for glob in globs if not glob.startswith("!") for each in _choices(glob)]
    unwanted = [name_glob(re.sub(r"^!(\*\*/)?", "", glob)) for glob in globs if glob.startswith("!")]
    for name in arguments.values("-t", "--type"):
        wanted += FILE_TYPES.get(name, "").split() or [""]
    links = arguments.has("follow")
    redefined = arguments.has("--iglob", "--type-add", "--glob-case-insensitive", "--ignore-file")
    if links or redefined or arguments.computed:
        return Filter(links=links)
    if wanted:
        return Filter(only=tuple(wanted) if all(wanted) else ())
    folders = [name_glob(found[1]) for glob in globs if (found := re.fullmatch(r"!(?:\*\*/)?([^/]+)/", glob))]
    hidden = [] if arguments.has("--hidden", "-.", "-u", "--unrestricted") else [".*"]
    skip = tuple(filter(None, unwanted + hidden))
    return Filter(skip=skip, prune=skip + tuple(filter(None, folders)))


def _named(roots: list[str], narrowing: Filter | None) -> str:
    trees = [root.trees if isinstance(root, Listed) else [PathTree(root, narrowing, files_only=True)] for root in roots]
    plain = roots and all(isinstance(root, Listed) or known(root) for root in roots)
    return Listed(tree for some in trees for tree in some) if plain else HOLE


# find

VALUED = word_set("""
    -name -iname -path -ipath -wholename -iwholename -regex -iregex -regextype -lname -ilname -type -xtype -size -perm
    -user -group -uid -gid -links -inum -fstype -mtime -mmin -atime -amin -ctime -cmin -used -newer -anewer -cnewer
    -samefile -maxdepth -mindepth -printf -context -D
""")
WRITING = ("-fprint", "-fprint0", "-fprintf", "-fls")
RUNNING = ("-exec", "-ok", "-execdir", "-okdir")


class Passed(Struct, frozen=True):
    """What is known of a path that has passed the tests so far."""

    filter: Filter = Filter()
    files_only: bool = False


class _Find:
    """Reads the expression of `find`, to learn which paths each of its actions gets."""

    def __init__(self, call: Invocation) -> None:
        self.call = call
        self.words = list(call.words[1:])
        """The words that are still to be read."""
        self.roots: list[str] = []
        self.links = "-L" in call.words or "-follow" in call.words
        self.depths = [value for name, value in zip(call.words, call.words[1:], strict=False) if name == "-maxdepth"]
        self.printed: list[Passed] = []
        self.prints_more = False
        """Whether the output holds anything but paths."""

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
        paths = self._paths(*self.printed or [passed])
        if not self.prints_more:
            self.call.output = paths
        lists = self.printed or not self.prints_more or {"-ls", "-printf"}.intersection(self.call.words)
        if lists and isinstance(paths, Listed) and not self._shows_no_files():
            for tree in paths.trees:
                self.call.list_below(tree.root, tree.filter)

    def _shows_no_files(self) -> bool:
        words = " ".join(self.call.words)
        return "-delete" in words or (" -type d" in words and not re.search(r" (?:-o|-or|!|-not|,) ", words))

    def _prunes(self) -> Passed:
        """Read each leading `-path X -prune -o`. Some options skip or delay the tests, and so prune nothing."""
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
        """Read up to a closing parenthesis. Returns what is known of a path that satisfies the group."""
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


READERS: Readers = {"grep": grep, "rg": ripgrep, "fd": fd, "find": lambda call: _Find(call).read()}
