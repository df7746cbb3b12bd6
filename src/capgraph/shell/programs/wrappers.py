"""Programs that start other commands, such as `env`, `xargs` and the shells, or that print the environment."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES
from capgraph.shell.programs.invocation import Invocation, Readers
from capgraph.shell.programs.roles import apply, apply_options, read_by_table, try_every_start
from capgraph.shell.state import PLAIN_SETTINGS
from capgraph.shell.variables import risk_of
from capgraph.shell.words import NAME, Listed, known, may_be_option, several, single

PLAIN_SHELL_OPTION = r"-[ceuxvnlsC]*o?|--(?:login|norc|noprofile|noediting|verbose)|\+[euxv]*o?"
BASH_ONLY = r"\$['\"]|\[\[|(?<!\$)\(\(|&>|\+=|\bfunction\b"
"""Syntax that a POSIX `sh` reads differently from bash."""
TAKES_INPUT = r"[^|]*\b(?:read|mapfile|readarray|head|dd)\b"
MAX_ITEMS = 64


def env(call: Invocation) -> None:
    """Also `sudo`, which takes `NAME=value` in the same place."""
    arguments = call.arguments(ordered=True)
    if arguments.operands and re.fullmatch(rf"\w+=[^{HOLES}]*", arguments.operands[0]):
        arguments.computed = False  # whatever its value, an assignment is no option
    apply_options(call, call.program, arguments)
    operands = arguments.operands[1:] if arguments.operands[:1] == ["-"] else arguments.operands
    count = next((at for at, word in enumerate(operands) if "=" not in word or HOLES in word), len(operands))
    command = operands[count:]
    if split := arguments.values("-S", "--split-string"):
        call.start_script(" ".join(["env", *split, *operands]), covered=True)
    elif arguments.has("-e", "--edit") and call.family == "sudo":
        for word in command:
            call.write(word)
    elif command:
        call.start(command)
        same = call.nature == "wrapper" and len(operands) == len(call.words) - 1
        call.inners[-1] = replace(call.inners[-1], assignments=tuple(operands[:count]), same_environment=same)
    elif arguments.has("-s", "-i") and call.family == "sudo":
        _script_from_input(call, ())
    if arguments.unlisted:
        try_every_start(call, command)
    if not call.inners:
        call.nature = "other"
        call.variables += [None] if call.family == "env" else []


def printenv(call: Invocation) -> None:
    names = call.arguments().operands
    call.variables += [name if known(name) else None for name in names] or [None]


def ps(call: Invocation) -> None:
    """The BSD option `e` shows each process's environment."""
    if any(re.fullmatch(r"[auxwjl]*e[auxwjl]*", word) for word in read_by_table(call).operands):
        call.variables.append(None)


def envsubst(call: Invocation) -> None:
    template = " ".join(read_by_table(call).operands) or call.stdin or HOLE
    call.variables += re.findall(r"\$\{?(\w+)", template) if known(template) else [None]


def xargs(call: Invocation) -> None:
    arguments = call.arguments(ordered=True)
    apply_options(call, call.program, arguments)
    command = arguments.operands or ["echo"]
    source = HOLE if call.stdin is None or arguments.has("read", "-d", "--delimiter") else call.stdin
    call.stdin = HOLE if arguments.has("read") else None
    items = _items(source)
    marks = [option.value or "{}" for option in arguments.options if option.name in ("-I", "-i", "--replace", "-J")]
    if arguments.unlisted or not all(map(known, marks)):
        try_every_start(call, command)
    if marks:
        whole_lines = known(source) and " " not in source and "\t" not in source and not arguments.has("-0", "--null")
        for item in items if whole_lines else [single(source) if isinstance(source, Listed) else HOLE]:
            call.start([filled(word, marks[-1], item) for word in command])
        if arguments.has("-n", "-L", "-l", "--max-args", "--max-lines"):  # these cancel an earlier `-I`
            call.start([*command, *items], covered=True)
    elif arguments.only("-r -t -P --no-run-if-empty") or not known(source):
        call.start([*command, *items])
    else:  # the options decide how the items are split into batches
        call.start([*command, HOLES])
        for words in (items, *([item] for item in items)):
            call.start([*command, *words], covered=True)


def filled(word: str, mark: str, item: str) -> str:
    return item if word == mark else word.replace(mark, item)


def _items(source: str) -> list[str]:
    if isinstance(source, Listed):
        return [several(source)]
    if source == NAME:
        return [NAME]
    items = source.split()
    return items if known(source) and len(items) <= MAX_ITEMS and not re.search(r"""['"\\]""", source) else [HOLES]


def make(call: Invocation) -> None:
    """`NAME=value` overrides what the recipes say."""
    operands = apply(call, call.program, call.words[1:]).operands
    for name, _, value in (word.partition("=") for word in operands if "=" in word):
        if name.endswith("!") or "$" in value or risk_of(name.rstrip(":+?"), value) == "hijacks":
            call.mark_risky(f"{name}=")


def package_manager(call: Invocation) -> None:
    """pnpm, yarn and bun run an unknown subcommand as a script, as `run` does, or else as a package's program."""
    read_by_table(call)
    words = call.arguments(ordered=True).operands
    after_run = words[:1] == ["run"]
    words = words[1:] if after_run else words
    if not words or not known(words[0]) or call.program.has_command(words[0]):
        return
    call.spellings += [(call.name, *words), (call.name, "run", *words)]
    if not after_run:
        call.start(words, covered=True)


def input_runner(call: Invocation) -> None:
    """`at`, `batch` and `su`, which run their input unless they are given a command."""
    read_by_table(call)
    if not call.inners and call.stdin is not None:
        _script_from_input(call, ())


def parallel(call: Invocation) -> None:
    """Its command is a script, run once for each word after `:::`, or else for each line of its input."""
    source = HOLE if call.stdin is None else call.stdin
    input_runner(call)
    operands = call.arguments(ordered=True).operands
    marks = [at for at, word in enumerate(operands) if word.startswith(":::")]
    if not marks:
        command, items = operands, _items(source)
    else:
        command, (mark, *items) = operands[: marks[0]], operands[marks[0] :]
        if mark != ":::" or len(marks) > 1 or len(items) > MAX_ITEMS:
            items = [HOLES]
    script, places = re.subn(r"\{[\d./]*\}", '"$@"', " ".join(command))
    for item in items if command else ():
        call.start_script(script if places else f'{script} "$@"', [call.name, item], covered=True)


def shell(call: Invocation) -> None:
    words, letters = list(call.words[1:]), ""
    while words and words[0].startswith(("-", "+")):
        option = words.pop(0)
        if option in ("-", "--"):
            break
        if option in ("--version", "--help"):
            call.nature = "reads"
            return
        letters += "" if option.startswith("--") else option
        takes_value = option in ("--rcfile", "--init-file") or (option[1:2] != "-" and "o" in option.lower())
        setting = words.pop(0) if takes_value and words else PLAIN_SETTINGS[0]
        if not re.fullmatch(PLAIN_SHELL_OPTION, option) or setting not in PLAIN_SETTINGS:
            call.guess(setting)
            call.unknown(f"{option} changes how the shell reads its script")
    call.ledger.traces |= "x" in letters or "xtrace" in call.words
    if "c" in letters and words:
        _script(call, words[0], words[1:])
    elif words and "s" not in letters and words[0] not in ("/dev/stdin", "/dev/fd/0"):
        script_file(call, words)
    else:
        _script_from_input(call, words if "s" in letters else words[1:])


def script_file(call: Invocation, words: Sequence[str]) -> None:
    """A script file is judged as a program of that name. A pipe in its place is computed code."""
    call.nature = "other"
    call.read(words[0])
    paths = call.ledger.resolve(words[0], call.cwd)
    if may_be_option(words[0]) or any(path.startswith(("/dev/", "/proc/")) for path in paths):
        call.unknown("its script comes from a pipe, or its name is computed")
        call.start_script(getattr(words[0], "output", None) or call.stdin or "", covered=True)
    elif known(words[0]):
        call.start([words[0] if "/" in words[0] else f"./{words[0]}", *words[1:]], covered=True)


def _script_from_input(call: Invocation, arguments: Sequence[str]) -> None:
    if call.stdin is None:
        call.nature = "other"
        call.unknown("it starts a shell that takes its commands from its input")
        return
    _script(call, call.stdin, [call.name, *arguments])
    if call.context.piped:
        call.unknown("its script comes from a pipe")
    elif any(re.match(TAKES_INPUT, line) and "<" not in line for line in call.stdin.splitlines()[:-1]):
        call.unknown("its script may read its own next lines as data")


def _script(call: Invocation, script: str, arguments: list[str]) -> None:
    call.start_script(script, arguments)
    if call.name not in ("bash", "sh", "dash", "ash") and call.family == "bash":
        call.unknown(f"{call.name} has a syntax of its own")
    elif call.name != "bash" and re.search(BASH_ONLY, script):
        call.unknown(f"{call.name} may read this script differently from bash")


READERS: Readers = {
    **dict.fromkeys(("env", "sudo"), env),
    **dict.fromkeys(("at", "batch", "su"), input_runner),
    "xargs": xargs,
    "parallel": parallel,
    "bash": shell,
    "make": make,
    "pnpm": package_manager,
    "printenv": printenv,
    "ps": ps,
    "envsubst": envsubst,
}
