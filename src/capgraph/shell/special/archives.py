"""`tar` and `unzip`. What an archive holds is not known, so unpacking may write anything below its folder."""

import re
from posixpath import join

from capgraph.core.actions import HOLE, Filter
from capgraph.shell.calls import Call
from capgraph.shell.interpret import apply_options, interpret, name_glob
from capgraph.shell.options import Arguments


def unzip(call: Call) -> None:
    arguments = interpret(call)
    if arguments.has("dry") and arguments.only(f"{call.program.dry} -q"):
        call.nature = "reads"
        return
    folder = (arguments.values("-d") or ["."])[-1]
    call.write(HOLE if arguments.has("-:") or arguments.computed else folder, recursive=True)
    for member in arguments.operands[1:]:
        call.write(join(folder, member), guess=True)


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
        for member in arguments.operands:
            call.write(member, guess=True)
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
