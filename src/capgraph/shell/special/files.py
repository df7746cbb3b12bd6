"""Programs that copy, link, list, search and archive files."""

import re
from posixpath import basename, dirname, join

from capgraph.core.actions import HOLE, HOLES, Filter
from capgraph.shell.calls import Call
from capgraph.shell.interpret import apply, apply_options, filter_of, interpret, name_glob
from capgraph.shell.options import Arguments
from capgraph.shell.outputs import output_of, same_lines
from capgraph.shell.values import NUMBER, Listed, Tree, known

FILE_TYPES = {
    "py": "*.py *.pyi", "python": "*.py *.pyi", "rust": "*.rs", "go": "*.go", "ts": "*.ts *.tsx *.cts *.mts",
    "js": "*.js *.jsx *.cjs *.mjs *.vue", "java": "*.java *.jsp *.jspx *.properties", "toml": "*.toml Cargo.lock",
}  # fmt: skip
GREP_SELECTS = "-v -i -E -F -e -w -x"
GREP_NAMES = "-l -L --files-with-matches -r -R -i -E -F -e -w -I -Z -s --include --exclude --exclude-dir"


def copy(call: Call) -> None:
    """`cp`, `mv`, `ln`, `install`, `rsync` and `git mv`."""
    transfer(call, call.family, Arguments(call.program, call.words[1:]))


def transfer(call: Call, verb: str, arguments: Arguments) -> None:
    apply_options(call, call.program, arguments)
    folders = arguments.values("-t") + arguments.values("--target-directory")
    sources = list(arguments.operands)
    if verb == "install" and arguments.has("-d", "--directory"):
        sources, folders = [], []
        for word in arguments.operands:
            call.write(word)
    if arguments.computed or (sources and HOLES in sources[-1] and not folders):
        call.write(HOLE)
    targets = folders or [sources.pop() if len(sources) > 1 else "."]
    recursive = verb == "mv" or arguments.has("recursive")
    symbolic = verb in ("ln", "cp") and arguments.has("-s", "--symbolic", "--symbolic-link")
    hard = not symbolic and (verb == "ln" or (verb == "cp" and arguments.has("-l", "--link")))
    for source in sources:
        if not symbolic:
            call.read(source, recursive=recursive, filter=Filter(links=True) if arguments.has("follow") else None)
        if hard or verb == "mv" or arguments.has("--remove-source-files"):  # a hard link is a way to write it later
            call.write(source, recursive=recursive, removes=not hard)
        whole = recursive and (not known(source) or call.ledger.is_folder(source, call.cwd))
        for place in (place for target in targets for place in _places(call, verb, source, target, arguments)):
            call.write(place, recursive=whole)
            for suffix in arguments.values("-S") + arguments.values("--suffix"):
                call.write(place + suffix)
            if symbolic or verb == "mv" or recursive or arguments.has("-P", "-d"):
                _note_link(call, source, place, symbolic=symbolic)


def _places(call: Call, verb: str, source: str, target: str, arguments: Arguments) -> list[str]:
    """Where a source may end up. A target that is no folder now may be one by then."""
    if arguments.has("-T", "--no-target-directory") or (verb == "rsync" and source.endswith("/")):
        return [target]
    is_folder = target.endswith("/") or call.ledger.is_folder(target, call.cwd) or arguments.has("-t")
    if isinstance(source, Listed) and known(target):
        return [place for tree in source.trees for place in _places_of_tree(call, verb, tree, target, arguments)]
    keeps_path = arguments.has("--parents") or (verb == "rsync" and arguments.has("-R", "--relative"))
    inside = join(target, source.lstrip("/") if keeps_path else basename(source.rstrip("/")))
    if is_folder and not arguments.has("-n", "--no-dereference"):
        return [inside]
    made = known(target) and call.cwd is not None and call.ledger.was_written(join(call.cwd, target))
    return [target, inside] if made or is_folder else [target]


def _places_of_tree(call: Call, verb: str, tree: Tree, target: str, arguments: Arguments) -> list[str]:
    if tree.filter is None and not call.ledger.is_folder(tree.root, call.cwd):
        return _places(call, verb, tree.root, target, arguments)
    return [Listed([Tree(target, Filter(only=tree.filter.only if tree.filter else ()), files_only=True)])]


def _note_link(call: Call, source: str, place: str, *, symbolic: bool) -> None:
    """A link that is made, moved or copied leads elsewhere for the rest of the command."""
    places = call.ledger.resolve(place, call.cwd)
    if not symbolic:
        paths = call.ledger.resolve(source, call.cwd)
        files = call.ledger.workspace.files
        ends = paths[1:] + [
            real for path in paths if (real := files.real(path)) != join(files.real(dirname(path)), basename(path))
        ]
        call.links += [(path, end) for path in places for end in ends]
    elif not places or not known(source):
        call.read(HOLE)
        call.write(HOLE)
    else:
        for path in places:
            call.links += [(path, join(start, source)) for start in (dirname(path), call.cwd or "/")]
            call.guess(join(dirname(path), source))


def ls(call: Call) -> None:
    arguments = interpret(call)
    call.output = output_of(call, arguments)
    if arguments.has("-d", "--directory"):  # it shows no more than the names that it was given
        call.touches.clear()


def dd(call: Call) -> None:
    for word in call.words[1:]:
        key, _, value = word.partition("=")
        if key == "if" or not known(key) or HOLES in value:
            call.read(value if key == "if" else HOLE)
        if key == "of" or not known(key) or HOLES in value:
            call.write(value if key == "of" else HOLE)


def grep(call: Call) -> None:
    recurses = any(word.endswith(("recurse", "=rec")) for word in call.words) or call.name == "rgrep"
    arguments = apply(call, call.program, ("-r",) * recurses + call.words[1:])
    call.plain = call.plain[recurses:]
    files = arguments.operands[0 if arguments.has("instead") else 1 :]
    if not files and arguments.only(GREP_SELECTS):
        call.output = same_lines(call)
    elif (
        arguments.has("-c") and arguments.only(GREP_SELECTS + " -c") and len(files) < 2 and HOLES not in "".join(files)
    ):
        call.output = NUMBER
    elif arguments.has("-l", "-L", "--files-with-matches") and arguments.only(GREP_NAMES):
        call.output = _named(files or ["."] * arguments.has("recursive"), filter_of(arguments))


def ripgrep(call: Call) -> None:
    arguments = Arguments(call.program, call.words[1:])
    apply_options(call, call.program, arguments)
    call.plain = tuple(arguments.words)
    roots = arguments.operands[0 if arguments.has("instead") else 1 :]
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
    globs = [glob.removeprefix("**/") for glob in arguments.values("-g") + arguments.values("--glob")]
    wanted = [name_glob(glob) for glob in globs if not glob.startswith("!")]
    unwanted = [name_glob(re.sub(r"^!(\*\*/)?", "", glob)) for glob in globs if glob.startswith("!")]
    for name in arguments.values("-t") + arguments.values("--type"):
        wanted += FILE_TYPES.get(name, "").split() or [""]
    links = arguments.has("follow")
    if (
        links
        or arguments.computed
        or arguments.has("--iglob", "--type-add", "--glob-case-insensitive", "--ignore-file")
    ):
        return Filter(links=links)
    if wanted:
        return Filter(only=tuple(wanted) if all(wanted) else ())
    folders = [name_glob(found[1]) for glob in globs if (found := re.fullmatch(r"!(?:\*\*/)?([^/]+)/", glob))]
    hidden = [] if arguments.has("--hidden", "-.", "-u", "--unrestricted") else [".*"]
    skip = tuple(filter(None, unwanted + hidden))
    return Filter(skip=skip, prune=skip + tuple(filter(None, folders)))


def _named(roots: list[str], narrowing: Filter | None) -> str:
    trees = [root.trees if isinstance(root, Listed) else [Tree(root, narrowing, files_only=True)] for root in roots]
    plain = roots and all(isinstance(root, Listed) or known(root) for root in roots)
    return Listed(tree for some in trees for tree in some) if plain else HOLE


def tar(call: Call) -> None:
    words = list(call.words[1:])
    if words and re.fullmatch(r"[A-Za-z]+", words[0]):  # in `tar cf x`, the values follow all of the letters
        letters, rest, words = words[0], words[1:], []
        for letter in letters:
            takes_value = not call.program.options.get("-" + letter, {"switches"}) <= {"switches", "follow"}
            words += ["-" + letter, *([rest.pop(0)] if takes_value and rest else [])]
        words += rest
    arguments = Arguments(call.program, words)
    lists = arguments.has("-t", "--list")
    adds = arguments.has("-c", "--create", "-r", "--append", "-u", "--update", "-A", "--concatenate", "--delete")
    extracts = arguments.has("-x", "--extract", "--get") or not (lists or adds)
    call.nature = "other" if adds or extracts or arguments.computed else "reads"
    for archive in arguments.values("-f") + arguments.values("--file"):
        if archive != "-":
            (call.write if adds else call.read)(archive)
    for action in arguments.values("--checkpoint-action"):
        call.start_script(action.partition("exec=")[2])
    places = [call.cwd]
    apply_options(call, call.program, arguments)
    for folder in arguments.values("-C") + arguments.values("--directory"):
        call.enter(folder)
        places.append(call.cwd)
    if extracts and not arguments.has("-O", "--to-stdout"):
        call.write(HOLE if arguments.has("-P", "--absolute-names") else ".", recursive=True)
    elif not adds:
        return
    excluded = tuple(filter(None, map(name_glob, arguments.values("--exclude"))))
    first = next((at for at, word in enumerate(words) if word in arguments.operands), len(words))
    early = all(at < first for at, word in enumerate(words) if word.startswith("--exclude"))
    narrowing = Filter(skip=excluded * early, prune=excluded * early, links=arguments.has("follow"))
    entered_first = all(at < first for at, word in enumerate(words) if word.startswith(("-C", "--dir")))
    for call.cwd in places[-1:] if entered_first else places:
        for word in arguments.operands * adds:
            call.read(word, recursive=True, filter=narrowing)
            if arguments.has("--remove-files"):
                call.write(word, recursive=True, removes=True)
