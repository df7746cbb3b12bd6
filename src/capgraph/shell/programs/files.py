"""Programs that copy, link, list, pack and unpack files."""

import re
from collections.abc import Sequence
from posixpath import basename, dirname, join

from capgraph.core.actions import HOLE, HOLES, Filter
from capgraph.shell.ledger import SINKS
from capgraph.shell.programs.entries import Program
from capgraph.shell.programs.invocation import Invocation, Readers
from capgraph.shell.programs.options import Arguments
from capgraph.shell.programs.roles import apply_options, name_glob, read_by_table
from capgraph.shell.words import Listed, PathTree, known


def copy(call: Invocation) -> None:
    """`cp`, `mv`, `ln`, `install` and `rsync`."""
    transfer(call, call.family, call.arguments())


def transfer(call: Invocation, verb: str, arguments: Arguments) -> None:
    """Copy, move or link each source to its target. `git mv` comes here too."""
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
        if hard or verb == "mv" or arguments.has("--remove-source-files"):  # a hard link can modify its source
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
    """Record a link that is made, moved or copied, so that later steps resolve paths through it."""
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
    arguments = read_by_table(call)
    if arguments.has("-d", "--directory"):  # it shows no more than the names that it was given
        call.touches.clear()
    elif arguments.has("-R", "--recursive"):
        _list_below(call, arguments, hidden=arguments.has("-a", "-A", "--all", "--almost-all"))


def tree(call: Invocation) -> None:
    arguments = read_by_table(call)
    if arguments.values("-L") != ["1"] and not arguments.has("-d"):
        ignored = [glob for value in arguments.values("-I") for glob in value.split("|")]
        _list_below(call, arguments, hidden=arguments.has("-a"), ignored=ignored)


def _list_below(call: Invocation, arguments: Arguments, *, hidden: bool, ignored: Sequence[str] = ()) -> None:
    unseen = (*ignored, *(() if hidden else (".*",)))
    for word in arguments.operands or ["."]:
        call.list_below(word, Filter(skip=unseen, prune=unseen))


def tee(call: Invocation) -> None:
    arguments = read_by_table(call)
    if not arguments.computed and SINKS.issuperset(arguments.operands):
        call.nature = "reads"


def dd(call: Invocation) -> None:
    for word in call.words[1:]:
        key, _, value = word.partition("=")
        if key == "if" or not known(key) or HOLES in value:
            call.read(value if key == "if" else HOLE)
        if key == "of" or not known(key) or HOLES in value:
            call.write(value if key == "of" else HOLE)


# What an archive holds is not known, so unpacking may write anything below its folder.


def unzip(call: Invocation) -> None:
    arguments = read_by_table(call)
    if arguments.has("dry") and arguments.only(f"{call.program.dry} -q"):
        call.nature = "reads"
        return
    folder = (arguments.values("-d") or ["."])[-1]
    call.write(HOLE if arguments.has("-:") or arguments.computed else folder, recursive=True)
    for member in arguments.operands[1:]:
        call.write(join(folder, member), guess=True)


def tar(call: Invocation) -> None:
    words = _with_dashes(call.program, call.words[1:])
    arguments = Arguments(call.program, words)
    lists = arguments.has("-t", "--list")
    adds = arguments.has("-c", "--create", "-r", "--append", "-u", "--update", "-A", "--concatenate", "--delete")
    extracts = arguments.has("-x", "--extract", "--get") or not (lists or adds)
    call.nature = "other" if adds or extracts or arguments.computed else "reads"
    for archive in arguments.values("-f", "--file"):
        if archive != "-":
            (call.write if adds else call.read)(archive)
    for action in arguments.values("--checkpoint-action"):
        call.start_script(action.partition("exec=")[2])
    folders = [call.cwd]
    apply_options(call, call.program, arguments)
    for folder in arguments.values("-C", "--directory"):
        call.enter(folder)
        folders.append(call.cwd)
    if extracts and not arguments.has("-O", "--to-stdout"):
        call.write(HOLE if arguments.has("-P", "--absolute-names") else ".", recursive=True)
        for member in arguments.operands:
            call.write(member, guess=True)
    if adds:
        _pack(call, arguments, folders)


def _with_dashes(program: Program, words: Sequence[str]) -> list[str]:
    """`tar cfv x` as `tar -c -f x -v`: in the old form, the values follow all of the letters."""
    if not words or not re.fullmatch(r"[A-Za-z]+", words[0]):
        return list(words)
    spelt, rest = [], list(words[1:])
    for letter in words[0]:
        spelt.append(f"-{letter}")
        if rest and program.takes_value(f"-{letter}"):
            spelt.append(rest.pop(0))
    return spelt + rest


def _pack(call: Invocation, arguments: Arguments, folders: list[str | None]) -> None:
    """`--exclude` and `-C` hold only for the operands after them."""
    words = arguments.words
    first = next((at for at, word in enumerate(words) if word in arguments.operands), len(words))
    late = words[first:]
    excluded = tuple(filter(None, map(name_glob, arguments.values("--exclude"))))
    if any(word.startswith("--exclude") for word in late):
        excluded = ()
    narrowing = Filter(skip=excluded, prune=excluded, links=arguments.has("follow"))
    for folder in folders if any(word.startswith(("-C", "--dir")) for word in late) else folders[-1:]:
        call.cwd = folder
        for word in arguments.operands:
            call.read(word, recursive=True, filter=narrowing)
            if arguments.has("--remove-files"):
                call.write(word, recursive=True, removes=True)


READERS: Readers = {"ls": ls, "tree": tree, "tee": tee, "dd": dd, "tar": tar, "unzip": unzip}
READERS |= dict.fromkeys(("cp", "mv", "ln", "install", "rsync"), copy)
