"""How much a command's first words say about it: where its name ends, and whether any code could follow."""

import re
from collections.abc import Sequence
from itertools import takewhile

from capgraph.shell.programs import UNFAMILIAR, Programs
from capgraph.shell.values import program_name, word_set

INTERPRETERS = word_set("""
    python pypy ipython node nodejs deno bun tsx ts-node ruby irb perl php lua luajit rscript julia osascript awk gawk
    mawk tclsh expect pwsh powershell cmd eval exec source . command builtin trap ssh iex invoke-expression
    start-process invoke-command java jshell kotlin scala groovy elixir racket guile runghc swift
""")
"""With the table's wrappers and runners, these run whatever their arguments say."""
CODE_OPTIONS = word_set("-c -e -E -m -p -r -lc --eval --print -command eval run exec")
DESTRUCTIVE = word_set("""
    rm rmdir dd shred chmod chown kill pkill killall curl wget scp rsync mv remove-item psql mysql mariadb sqlite3
    mongosh redis-cli
""")


def stem_of(words: Sequence[str]) -> Sequence[str]:
    """The words that say what the command is, as against what it is applied to. Empty if only the whole will do."""
    name = program_name(words[0])
    if name in DESTRUCTIVE or name.rstrip("0123456789.") in INTERPRETERS:
        return words[:3] if words[1:2] == ("-m",) and len(words) > 2 and words[2].isidentifier() else ()
    verbs = list(takewhile(_is_verb, words[1:]))
    program, count = Programs({}).get(name), 0
    while count < len(verbs) and verbs[count] in program.commands:
        program, count = program.commands[verbs[count]], count + 1
    if program.nature in ("runner", "wrapper"):
        inner = stem_of(words[count + 1 :]) if count < len(verbs) else ()
        return words[: count + 1 + len(inner)] if inner else ()
    if count and not program.commands:
        if verbs[count - 1] == "run" and count < len(verbs):  # `npm run` says too little without the script's name
            count += 1
    elif program.nature == "other":  # with nothing to go by, take up to two words for subcommands
        count = min(len(verbs), 2)
    if not count:  # the bare name would cover every subcommand or task
        has_verbs = program.commands or program.tasks or (program is UNFAMILIAR and any(map(_is_verb, words[1:])))
        return () if has_verbs else words[:1]
    runs_the_rest = "exec" in verbs[:count] or verbs[count - 1] == "run"
    return () if runs_the_rest else words[: count + 1]


def _is_verb(word: str) -> bool:
    return re.fullmatch(r"[a-z][a-z0-9:_-]*", word) is not None


def runs_anything(words: Sequence[str]) -> bool:
    words = [word for word in words if not re.match(r"\w+=", word)] or ["env"]
    name, rest = program_name(words[0]), words[1:]
    programs = Programs({})
    if name in INTERPRETERS or name.rstrip("0123456789.") in INTERPRETERS or programs.family(name) == "bash":
        return all(word in CODE_OPTIONS or re.fullmatch("-[a-zA-Z]{1,2}", word) for word in rest) and "-n" not in rest
    program = programs.get(name)
    while rest and rest[0] in program.commands:
        program, rest = program.commands[rest[0]], rest[1:]
    if program.nature not in ("wrapper", "runner"):
        return False
    inner = [word for word in rest if not re.match(r"-|\d", word)]
    return runs_anything(inner) if inner else True
