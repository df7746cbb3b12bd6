"""`grep`, `rg` and `fd`: which files they search, and which they name."""

import re

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES, Filter
from capgraph.shell.globs import caseless
from capgraph.shell.interpret import apply, apply_options, filter_of, interpret, name_glob
from capgraph.shell.invocation import Invocation
from capgraph.shell.options import Arguments
from capgraph.shell.outputs import same_lines
from capgraph.shell.values import NUMBER, Listed, PathTree, known, single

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
    """The plain forms, in which `-e` narrows the paths and hidden ones are left out. The table has the others."""
    words = call.words[1:]
    at = next((at for at, word in enumerate(words) if word in call.program.command.split()), len(words))
    arguments, command = Arguments(call.program, words[:at]), words[at + 1 :]
    roots, endings = arguments.operands[1:] or ["."], arguments.values("-e", "--extension")
    if (
        not arguments.only("-e --extension -t --type -d -0")
        or not all(map(str.isalnum, endings))
        or any(not known(word) or word == ";" or ("{" in word and word != "{}") for word in (*roots, *command))
    ):
        interpret(call)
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
    arguments = Arguments(call.program, call.words[1:])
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
