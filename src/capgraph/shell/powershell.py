"""PowerShell fails closed: only a single plain command is understood."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from posixpath import basename, join

from msgspec.structs import replace

from capgraph.core.actions import Action, Reads, ReadsVariable, Runs, Unknown, Writes
from capgraph.core.workspace import Workspace
from capgraph.shell.analysis import analyse, check_length
from capgraph.shell.globs import expand_glob, is_pattern
from capgraph.shell.ledger import Ledger
from capgraph.shell.programs.entries import UNFAMILIAR, ProgramTable
from capgraph.shell.syntax import NotUnderstood
from capgraph.shell.words import word_set

WORD = r"""[\w./\\:*?=+~-]+|'[ -&(-~]*'|"[ !#%-_a-~]*["]"""
"""PowerShell also takes typographic quotes for quotes, so only ASCII counts as plain inside them."""
PLAIN = rf"[ \t]*[\w./\\:-]+(?:[ \t]+(?:{WORD}))*[ \t\r\n]*"
NAMES = (
    "Remove-Item rm del erase rd ri rmdir", "Get-Content cat gc type", "Set-Content sc", "Add-Content ac",
    "Clear-Content clc", "Copy-Item cp copy cpi", "Move-Item mv move mi", "Rename-Item ren rni", "New-Item ni",
    "Get-ChildItem ls dir gci", "Invoke-WebRequest iwr curl wget", "Invoke-RestMethod irm", "Invoke-Expression iex",
    "Invoke-Command icm", "Start-Process start saps", "Stop-Process kill spps", "Set-Location cd sl chdir",
    "Write-Output echo write", "Select-String sls", "Out-File", "Tee-Object tee",
)  # fmt: skip
EVALUATORS = word_set("invoke-expression invoke-command start-process start-job powershell pwsh cmd bash sh wsl .")
WRITERS = word_set(
    "remove-item set-content add-content clear-content move-item rename-item new-item out-file tee-object"
    " export-csv export-clixml"
)
COPIERS = word_set("copy-item move-item compress-archive expand-archive")
"""Cmdlets that take a source, which they read recursively, and then a destination."""
DESTINATION = r"-(?:des|outf)\w*:?"
"""`-Destination`, `-DestinationPath` and `-OutFile`. PowerShell takes any unambiguous start of a name."""


def analyse_powershell(command: str, *, cwd: str, workspace: Workspace) -> tuple[Action, ...]:
    """Anything but one command with literal words is `Unknown`, beside whatever in it looks like a command."""
    ledger = Ledger(workspace)
    if not check_length(command, ledger):
        return tuple(ledger.actions)
    for name in re.findall(r"(?i)(?<![\w-])env:[\\/]?([\w*?]*)", command):
        ledger.add(ReadsVariable(name.upper() if name.isidentifier() else None))
    try:
        plain = re.fullmatch(PLAIN, command, re.ASCII) is not None
        words = [word[1:-1] if word[0] in "'\"" else word for word in re.findall(WORD, command)] if plain else []
        if plain:
            _command(words, cwd, ledger, guessed=False)
        if not plain or _names(words[0])[0] in EVALUATORS:
            ledger.unknown(command, "only a single plain PowerShell command can be understood")
            for piece in re.split(r"[;|&(){}\r\n='\"]|\s[-/][cC]\w*\s", command.replace("`", "")):
                if words := re.sub(r"^\s*\.\s+(?=\S)", "", piece).split():  # `. x` runs x
                    _command(words, cwd, ledger, guessed=True)
    except NotUnderstood as error:
        ledger.unknown(command, str(error))
    return tuple(ledger.actions)


def _command(words: list[str], cwd: str, ledger: Ledger, *, guessed: bool) -> None:
    ledger.spend(10)
    names = _names(words[0])
    spellings = tuple((name, *words[1:]) for name in names)
    run = Runs(tuple(words), "PowerShell", wrapper=guessed, spellings=spellings)
    is_program = len(names) == 1 and names[0] not in EVALUATORS and ProgramTable().get(names[0]) is not UNFAMILIAR
    if is_program and not guessed:
        run = _program(run, names[0], cwd, ledger)
    ledger.add(run)
    _files(run, names[0], cwd, ledger)


def _files(run: Runs, name: str, cwd: str, ledger: Ledger) -> None:
    """Record each operand as a possible read, and as a write if it is a destination or the cmdlet writes."""
    sources: list[str] = []
    destinations: list[str] = []
    for before, word in pairwise(run.argv):
        option, value = re.split(r"(?<=:)", word, maxsplit=1) if re.match(r"-\w+:", word) else (before, word)
        if not value.startswith("-"):
            (destinations if re.fullmatch(DESTINATION, option.lower()) else sources).append(_as_path(value, ledger))
    if name in COPIERS and not destinations and len(sources) > 1:
        sources, destinations = sources[:1], sources[1:]
    sources = [path for word in sources for path in _expanded(word, cwd, ledger)]
    removes = name == "remove-item"
    for path in sources:
        ledger.touch(Reads(path, recursive=name in COPIERS, guess=True), cwd)
        if name in WRITERS:
            ledger.touch(Writes(path, recursive=removes or name in COPIERS, removes=removes, by=run), cwd)
    for path in (path for word in destinations for path in _expanded(word, cwd, ledger)):
        ledger.touch(Writes(path, recursive=name == "expand-archive", by=run), cwd)
        for source in sources if name in COPIERS and ledger.is_folder(path, cwd) else ():
            ledger.touch(Writes(join(path, basename(source)), by=run), cwd)


def _expanded(word: str, cwd: str, ledger: Ledger) -> Sequence[str]:
    return (expand_glob(word, cwd, ledger, ("dotglob", "nocaseglob")) if is_pattern(word) else []) or [word]


def _program(run: Runs, name: str, cwd: str, ledger: Ledger) -> Runs:
    """A program in the table does with its words what it does under bash. It always needs a rule."""
    words = [_as_path(word, ledger) for word in run.argv[1:]]
    script = " ".join(word if re.fullmatch(r"[\w./*?-]+", word) else shlex.quote(word) for word in (name, *words))
    actions = analyse(script, cwd=cwd, workspace=ledger.workspace)
    own = next((action for action in actions if isinstance(action, Runs)), run)
    spellings = (*run.spellings, *own.spellings, own.plain)
    run = replace(run, caveat=own.caveat, exact=own.exact, spellings=tuple(filter(None, spellings)))
    ledger.add(run)
    for action in actions:
        if isinstance(action, Runs) and action is not own:
            ledger.add(replace(action, shell="PowerShell"))
        elif isinstance(action, Reads | Writes | Unknown):
            ledger.add(replace(action, by=action.by and run))
    return run


def _as_path(word: str, ledger: Ledger) -> str:
    return re.sub(r"^~(?=/|$)", lambda _: ledger.workspace.home, word.replace("\\", "/"))


def _names(word: str) -> list[str]:
    """A command's full name and its aliases, in lower case."""
    name = re.sub(r"\.(?:exe|cmd|bat|ps1)$", "", re.split(r"[/\\]", word.lower())[-1])
    return next((names for group in NAMES if name in (names := group.lower().split())), [name])
