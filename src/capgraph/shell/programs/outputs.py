"""What a few programs print, where that is plain from their words. The output feeds `$(...)`, `xargs` and `read`."""

import re
from collections.abc import Callable
from posixpath import basename, dirname

from capgraph.core.actions import HOLE, Filter
from capgraph.shell.programs.invocation import Invocation
from capgraph.shell.programs.options import Arguments
from capgraph.shell.words import NAME, NUMBER, Listed, PathTree, known, single, without_markers

PLAIN_PATH = r"[\w.][\w.-]*(?:/[\w.-]+)*"
"""A relative path with no leading, trailing or doubled slash."""


def output_of(call: Invocation, arguments: Arguments) -> str:
    return PRINTERS[call.family](call, arguments) if call.family in PRINTERS else HOLE


def same_lines(call: Invocation) -> str:
    """The output of a program that prints some of its input's lines, in any order."""
    return call.stdin if isinstance(call.stdin, Listed) else HOLE


def _selecting(options: str) -> Callable[[Invocation, Arguments], str]:
    return lambda call, arguments: same_lines(call) if arguments.only(options) and not arguments.operands else HOLE


def _echo(call: Invocation, arguments: Arguments) -> str:
    words = call.words[1:]
    if len(words) == 1 and isinstance(words[0], Listed):
        return single(words[0])
    text = single(" ".join(words))
    return HOLE if text.startswith("-") or "\\" in text else text + "\n"


def _printf(call: Invocation, arguments: Arguments) -> str:
    form, *values = call.words[1:] or ("",)
    if form in ("%s", "%s\\n") and values:
        ending = "" if form == "%s" else "\n"
        return "".join(single(value) + ending for value in values)
    text = form.replace("\\n", "\n")
    return text if known(text) and not re.search(r"^-|[%\\]", text) else HOLE


def _cat(call: Invocation, arguments: Arguments) -> str:
    return call.stdin if call.stdin is not None and len(call.words) == 1 else HOLE


def _basename(call: Invocation, arguments: Arguments) -> str:
    if not _are_plain_paths(call, most=2):
        return HOLE
    name, suffix = basename(call.words[1]), "".join(call.words[2:])
    return (name.removesuffix(suffix) or name) + "\n"


def _dirname(call: Invocation, arguments: Arguments) -> str:
    return (dirname(call.words[1]) or ".") + "\n" if _are_plain_paths(call, most=1) else HOLE


def _realpath(call: Invocation, arguments: Arguments) -> str:
    paths = call.ledger.resolve(call.words[1], call.cwd) if _are_plain_paths(call, most=1) else []
    if len(paths) != 1 or not call.ledger.workspace.files.kind(paths[0]) or call.ledger.may_have_removed:
        return HOLE
    return without_markers(call.ledger.workspace.files.real(paths[0])) + "\n"


def _are_plain_paths(call: Invocation, most: int) -> bool:
    words = call.words[1:]
    return 0 < len(words) <= most and all(re.fullmatch(PLAIN_PATH, word) for word in words)


def _mktemp(call: Invocation, arguments: Arguments) -> str:
    """The template itself stands for the new name."""
    template, *more = arguments.operands or ["tmp.XXXXXXXXXX"]
    if more or not known(template) or not arguments.only("-d -q -t --directory"):
        return HOLE
    return f"/tmp/{template}" if arguments.has("-t") or not arguments.operands else template


def _date(call: Invocation, arguments: Arguments) -> str:
    """Each run of digits in a format such as `+%Y-%m-%d` is one number."""
    digits = arguments.only("-u") and re.fullmatch(
        r"\+%[YymdHMSsNFj]([-_T]?%[YymdHMSsNFj])*", " ".join(arguments.operands)
    )
    return NUMBER if digits else HOLE


def _ls(call: Invocation, arguments: Arguments) -> str:
    if not arguments.only("-1 -t -r -S -d"):
        return HOLE
    if not arguments.operands:
        return Listed([PathTree(".", Filter(skip=(".*",), prune=("*",)))])
    if all(known(word) and not call.ledger.is_folder(word, call.cwd) for word in arguments.operands):
        return Listed(PathTree(word, files_only=True) for word in arguments.operands)
    return HOLE


PRINTERS: dict[str, Callable[[Invocation, Arguments], str]] = {
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    "ls": _ls,
    "date": _date,
    "basename": _basename,
    "dirname": _dirname,
    "realpath": _realpath,
    "pwd": lambda call, arguments: call.cwd if call.cwd and len(call.words) == 1 else HOLE,
    "sort": _selecting("-r -n -u -f -V -k -t -h -z"),
    "uniq": _selecting("-d -u -i"),
    "head": _selecting("-n -N"),
    "tail": _selecting("-n -N"),
    "wc": lambda call, arguments: NUMBER if len(call.words) == 2 and call.words[1] in ("-l", "-c", "-w") else HOLE,
    "seq": lambda call, arguments: NUMBER if arguments.only("-w") else HOLE,
    "nproc": lambda call, arguments: NUMBER if arguments.only("--all") else HOLE,
    "id": lambda call, arguments: NUMBER if call.words[1:] in (("-u",), ("-g",)) else HOLE,
    "whoami": lambda call, arguments: NAME if arguments.only("") else HOLE,
    "mktemp": _mktemp,
}
