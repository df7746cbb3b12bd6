"""Reading a call's words by the roles that its program's entry gives to each option and operand."""

import re
from collections.abc import Sequence

from capgraph.core.actions import HOLE, HOLES, Filter
from capgraph.shell.globs import portable
from capgraph.shell.programs.entries import UNFAMILIAR, Program
from capgraph.shell.programs.invocation import Invocation
from capgraph.shell.programs.options import Arguments, Option, without_dashes
from capgraph.shell.programs.outputs import output_of
from capgraph.shell.programs.spellings import add_spellings, add_synonyms, attached
from capgraph.shell.words import Argv, known

MAX_STARTS = 8
MAX_TASKS = 64
HARMLESS = frozenset({"switches", "harmless", "folder", "attached"})
UNFORMATTED = (".*", "node_modules")
"""The folders that a formatter is taken to leave alone."""
ROOT_IF_UNSET = rf"[{HOLE}{HOLES}]/+(?:\.?[{HOLE}{HOLES}])?"
"""`"$X"/`, `"$X"/*` and `"$X"/.*`."""


def read_by_table(call: Invocation) -> Arguments:
    """All that the table says of a call. Gives the arguments after its last subcommand."""
    arguments = apply(call, *enter_subcommands(call, call.program, call.words[1:]))
    add_spellings(call, arguments)
    call.output = output_of(call, arguments)
    return arguments


def enter_subcommands(call: Invocation, program: Program, words: Argv, path: Argv = ()) -> tuple[Program, Argv, Argv]:
    while program.commands and (arguments := Arguments(program, words, ordered=True)).operands:
        program, words, path = enter_subcommand(call, program, arguments, path)
    return program, words, path


def enter_subcommand(
    call: Invocation, program: Program, arguments: Arguments, path: Argv
) -> tuple[Program, Argv, Argv]:
    """Apply the options before a subcommand. Returns its entry, the remaining words, and the path of subcommands."""
    harmless = apply_options(call, program, arguments) and call.caveat is None
    operands = _from_subcommand(call, program, arguments)
    if not known(operands[0]) and any(each.nature == "runner" for each in program.commands.values()):
        call.unknown("its subcommand is computed")
    length = 2 if program.aliases.get(" ".join(operands[:2])) in program.commands else 1  # `docker container ls`
    given, rest = operands[:length], operands[length:]
    name = program.aliases.get(" ".join(given))
    meant = name.split() if name else given
    subcommand = program.commands.get(name or given[0], UNFAMILIAR)
    if subcommand is UNFAMILIAR:
        call.guess(given[0])
    call.nature = subcommand.nature if harmless or subcommand.nature == "runner" else "other"

    # Deny rules always look past the options. Allow rules, which see `call.plain`, do so only if they are harmless.
    if arguments.options or not harmless:
        call.spellings.append((call.name, *path, *(attached(arguments) if harmless else ()), *meant, *rest))
    if any(option.name.isalpha() for option in arguments.options):  # a rule may be on `gcloud beta` itself
        call.spellings.append(call.words)
    path = (*path, *meant) if harmless else call.plain[: len(call.plain) - len(rest)]
    call.plain = (*path, *rest)
    return subcommand, tuple(rest), path


def _from_subcommand(call: Invocation, program: Program, arguments: Arguments) -> list[str]:
    """The words from the subcommand on. The first operand may instead be the value of an unlisted option."""
    first, *rest = arguments.operands
    if arguments.unlisted and not program.has_command(first):
        later = Arguments(program, rest, ordered=True)
        if later.operands and program.has_command(later.operands[0]):
            call.guess(first)
            apply_options(call, program, later)
            return later.operands
    return arguments.operands


def apply(call: Invocation, program: Program, words: Sequence[str], path: Argv = ()) -> Arguments:
    """Read the words by one entry. `path` is the subcommands that led to that entry."""
    starts_another = program.operands.endswith(("command", "script")) or bool(program.command)
    arguments = Arguments(program, words, ordered=starts_another)
    call.plain = (*path, *arguments.words)
    apply_options(call, program, arguments)
    if program.tasks or program.nature == "runner":
        _drop_leading_options(call, Arguments(program, words, ordered=True), path)
    if program.tasks and len(arguments.operands) > 1:  # every task runs, wherever it stands
        call.spellings += [(call.name, *path, task) for task in arguments.operands[:MAX_TASKS]]
    if len(call.words) == 2 and "informs" in program.options.get(call.words[1], ()):
        call.nature = "reads"
        return arguments
    if program.strict and arguments.unlisted:
        call.nature = "other"
    if command := arguments.values("command"):
        call.start([*command, *arguments.operands])
    else:
        _apply_operands(call, program, arguments)
    if starts_another and arguments.unlisted and not program.command:
        try_every_start(call, arguments.operands)
    if call.program is UNFAMILIAR:
        call.start(_launched(call, words), covered=True)
    if call.nature == "wrapper" and not call.inners:
        call.nature = "other"
    return arguments


def _launched(call: Invocation, words: Sequence[str]) -> Sequence[str]:
    """The command that an unknown program seems to start: `NAME run -- COMMAND`, `NAME git ...`, `NAME sh -c ...`."""
    ahead = words[: words.index("--")] if "--" in words else ()
    if ahead and (ahead[0] == "x" or "run" in ahead or "exec" in ahead):
        return words[len(ahead) + 1 :]
    if len(words) < 2:
        return ()
    is_script = call.programs.family(words[0]) == "bash" and re.fullmatch(r"-[a-z]*c", words[1])
    return words if is_script or call.programs.get(words[0]).commands else ()


def apply_options(call: Invocation, program: Program, arguments: Arguments) -> bool:
    """Record what each option does, and return whether all of them are harmless."""
    for folder in arguments.values("folder"):
        call.enter(folder)
    for option in arguments.options:
        _apply_option(call, option)
    if program is UNFAMILIAR or call.nature in ("other", "runner"):
        for word in arguments.words:
            if len(word) > 3 and word[0] == "-" != word[1] and not word[1:].isalnum():
                call.guess(word)
    if arguments.computed:
        _suppose_any_option(call, program)
    add_synonyms(call, program, arguments)
    return _are_harmless(call, arguments)


def _apply_option(call: Invocation, option: Option) -> None:
    roles, value = option.roles, option.value
    if "risky" in roles:
        call.mark_risky(option.name)
    if value is None:
        return
    if not roles or "output" in roles:
        call.guess(value)
    if "output" in roles and _looks_like_a_path(call, value):
        call.write(value, guess=True)
    if "read" in roles:
        call.read(value)
    if "write" in roles and value != "-":
        call.write(value)
    if "script" in roles:
        call.start_script(value)
    if "listing" in roles:
        call.read(value)
        call.unknown(f"{option.name} takes the names of files from elsewhere", "read")


def _are_harmless(call: Invocation, arguments: Arguments) -> bool:
    """Whether the entry lists every option as harmless, and none changes to a folder outside the workspace."""
    listed = all(option.roles and option.roles <= HARMLESS for option in arguments.options)
    return listed and not arguments.computed and (not arguments.has("folder") or call.ledger.is_inside(call.cwd))


def _drop_leading_options(call: Invocation, leading: Arguments, path: Argv) -> None:
    if leading.operands != leading.words and _are_harmless(call, leading):
        call.plain = (*path, *leading.operands)
        call.spellings.append((call.name, *attached(leading), *call.plain))


def _looks_like_a_path(call: Invocation, word: str) -> bool:
    """The `json` in `--output json` names a format, and no file."""
    return "." in word or "/" in word or call.ledger.exists(word, call.cwd)


def _apply_operands(call: Invocation, program: Program, arguments: Arguments) -> None:
    roles = program.operands.split()[1 if arguments.has("instead") else 0 :]
    operands = arguments.operands
    if not (operands or program.implied):
        return
    if roles and roles[-1] in ("command", "script"):
        operands, rest = operands[: len(roles) - 1], operands[len(roles) - 1 :]
        _start(call, program, roles.pop(), rest)
        if any(HOLES in word for word in operands):
            call.unknown("where the command that it starts begins is computed")
    recursive = arguments.has("recursive")
    assigned = _assign(roles, operands)
    if len(operands) > len(roles) and "*" not in program.operands and call.nature != "runner":
        call.nature = "other"
    if program.implied and roles and (recursive or roles[-1] != "read*"):  # a plain `grep x` reads its input
        last = roles[-1].rstrip("*")
        if all(HOLES in word for role, word in assigned if role == last):
            assigned.append((last, program.implied))
    in_place, fixes, dry = (arguments.has(key) for key in ("in_place", "fixes", "dry"))
    narrowing = filter_of(arguments)
    for role, word in assigned:
        _touch(call, role, word, recursive, narrowing)
        if not dry and (role == "edit" or (in_place and role in ("read", "tree", "path"))):
            _rewrite(call, program, word, recursive or role == "tree")
        elif fixes and not dry and role == "path":
            call.write(word, guess=True)


def filter_of(arguments: Arguments) -> Filter | None:
    if not arguments.has("only", "skip", "prune", "follow"):
        return None
    only, skip, prune = ([name_glob(value) for value in arguments.values(key)] for key in ("only", "skip", "prune"))
    # Ignore the name filters if their order would matter, or if links are followed to files of other names.
    mixed = arguments.computed or bool(only and skip) or arguments.has("follow")
    return Filter(
        only=() if mixed or not all(only) else tuple(only),
        skip=() if mixed else tuple(filter(None, skip)),
        prune=tuple(filter(None, prune)),
        links=arguments.has("follow"),
    )


def name_glob(pattern: str) -> str:
    """Convert a program's glob for a `Filter`. Empty if it matches more than a file's name."""
    return (portable(pattern) or "") if known(pattern) and not any(char in pattern for char in "/\\{") else ""


def try_every_start(call: Invocation, operands: Sequence[str]) -> None:
    """An unlisted option may take a value, so the inner command may start at any of the first few words."""
    if call.nature == "wrapper":
        call.unknown("it has an option that is not known, so the command that it starts is not either")
    for at, word in enumerate(operands[:MAX_STARTS]):
        if not word.startswith("-") and known(word):
            call.start(operands[at:], covered=True)
            if call.programs.get(word) is not UNFAMILIAR:
                break
            call.guess(word)


def _start(call: Invocation, program: Program, role: str, words: Sequence[str]) -> None:
    words = without_dashes(words)
    if len(words) > 1 and "script" in program.options.get(words[0], ()):
        call.start_script(words[1])
    elif role == "command":
        call.start(words)
    elif words:
        call.start_script(" ".join(words))


def _assign(roles: list[str], operands: Sequence[str]) -> list[tuple[str, str]]:
    """Each operand with its role. An operand that may split into several words gets each role it could have."""
    names = [role.rstrip("*") for role in roles]
    star = next((at for at, role in enumerate(roles) if role.endswith("*")), None)
    spare = len(operands) - len(roles) + 1
    if star is None:
        spread, star = names + ["path"] * spare, len(names)
    else:
        spread = names[:star] + [names[star]] * spare + names[star + 1 :]
    assigned = list(zip(spread, operands, strict=False))
    for at, word in enumerate(operands):
        if HOLES in word:
            assigned += [(role, word) for role in names[min(at, star) :]]
    return assigned


def _touch(call: Invocation, role: str, word: str, recursive: bool, narrowing: Filter | None) -> None:
    match role:
        case "path":
            call.guess(word)
        case "output":
            call.guess(word)
            call.write(word, guess=True)
        case "script":
            call.start_script(word)
        case "list":
            call.look(word)
        case "read" if not recursive and call.ledger.is_plain_folder(word, call.cwd):
            pass  # without recursion a folder's files are not read, as in `grep x *`
        case "read" | "tree" | "edit":
            call.read(word, recursive=recursive or role == "tree", filter=narrowing)
        case "write" | "remove":
            call.write(word, recursive=recursive, removes=role == "remove")
    if role == "remove" and re.fullmatch(ROOT_IF_UNSET, word):
        call.write("/", recursive=recursive, removes=True)


def _rewrite(call: Invocation, program: Program, word: str, recursive: bool) -> None:
    if program.files and call.ledger.is_folder(word, call.cwd):
        call.write(word, recursive=True, filter=Filter(only=tuple(program.files.split()), prune=UNFORMATTED))
    else:
        call.write(word, recursive=recursive)


def _suppose_any_option(call: Invocation, program: Program) -> None:
    """A computed word may be any option. That matters only where no rule is needed, since a rule's `*` covers it."""
    why = "a computed word may be an option that makes it "
    if call.nature == "wrapper" or (call.nature == "reads" and (program.script or program.risky)):
        call.unknown(why + "run something")
    elif call.nature == "reads" and (program.write or program.in_place):
        call.unknown(why + "write", "write")
    elif call.nature == "reads" and (program.read or program.listing):
        call.read(HOLE)
