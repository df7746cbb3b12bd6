"""Programs that copy, link and list files."""

from collections.abc import Sequence
from posixpath import basename, dirname, join

from capgraph.core.actions import HOLE, HOLES, Filter
from capgraph.shell.interpret import apply_options, interpret
from capgraph.shell.invocation import Invocation
from capgraph.shell.ledger import SINKS
from capgraph.shell.options import Arguments
from capgraph.shell.outputs import output_of
from capgraph.shell.values import Listed, PathTree, known


def copy(call: Invocation) -> None:
    """`cp`, `mv`, `ln`, `install`, `rsync` and `git mv`."""
    transfer(call, call.family, Arguments(call.program, call.words[1:]))


def transfer(call: Invocation, verb: str, arguments: Arguments) -> None:
    apply_options(call, call.program, arguments)
    folders = arguments.values("-t", "--target-directory")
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
            if whole and verb == "rsync" and any(word.startswith("--del") for word in call.words[1:]):
                call.write(place, recursive=True, removes=True)
            for suffix in arguments.values("-S", "--suffix"):
                call.write(place + suffix)
            if symbolic or verb == "mv" or recursive or arguments.has("-P", "-d"):
                _note_link(call, source, place, symbolic=symbolic)


def _places(call: Invocation, verb: str, source: str, target: str, arguments: Arguments) -> list[str]:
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


def _places_of_tree(call: Invocation, verb: str, tree: PathTree, target: str, arguments: Arguments) -> list[str]:
    if tree.filter is None and not call.ledger.is_folder(tree.root, call.cwd):
        return _places(call, verb, tree.root, target, arguments)
    return [Listed([PathTree(target, Filter(only=tree.filter.only if tree.filter else ()), files_only=True)])]


def _note_link(call: Invocation, source: str, place: str, *, symbolic: bool) -> None:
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


def ls(call: Invocation) -> None:
    arguments = interpret(call)
    call.output = output_of(call, arguments)
    if arguments.has("-d", "--directory"):  # it shows no more than the names that it was given
        call.touches.clear()
    elif arguments.has("-R", "--recursive"):
        _list_below(call, arguments, hidden=arguments.has("-a", "-A", "--all", "--almost-all"))


def tree(call: Invocation) -> None:
    arguments = interpret(call)
    if arguments.values("-L") != ["1"] and not arguments.has("-d"):
        ignored = [glob for value in arguments.values("-I") for glob in value.split("|")]
        _list_below(call, arguments, hidden=arguments.has("-a"), ignored=ignored)


def _list_below(call: Invocation, arguments: Arguments, *, hidden: bool, ignored: Sequence[str] = ()) -> None:
    unseen = (*ignored, *(() if hidden else (".*",)))
    for word in arguments.operands or ["."]:
        call.list_below(word, Filter(skip=unseen, prune=unseen))


def tee(call: Invocation) -> None:
    arguments = interpret(call)
    if not arguments.computed and SINKS.issuperset(arguments.operands):
        call.nature = "reads"


def dd(call: Invocation) -> None:
    for word in call.words[1:]:
        key, _, value = word.partition("=")
        if key == "if" or not known(key) or HOLES in value:
            call.read(value if key == "if" else HOLE)
        if key == "of" or not known(key) or HOLES in value:
            call.write(value if key == "of" else HOLE)
