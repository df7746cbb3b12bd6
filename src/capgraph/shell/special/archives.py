"""`tar` and `unzip`. What an archive holds is not known, so unpacking may write anything below its folder."""

import re
from collections.abc import Sequence
from posixpath import join

from capgraph.core.actions import HOLE, Filter
from capgraph.shell.interpret import apply_options, interpret, name_glob
from capgraph.shell.invocation import Invocation
from capgraph.shell.options import Arguments
from capgraph.shell.programs import Program


def unzip(call: Invocation) -> None:
    arguments = interpret(call)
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
