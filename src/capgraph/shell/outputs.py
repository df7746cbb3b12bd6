"""What a few programs print, where that is plain from their words. It feeds substitutions, `xargs` and `read`."""

import re
from collections.abc import Callable
from posixpath import basename, dirname

from capgraph.core.actions import HOLE, Filter
from capgraph.shell.calls import Call
from capgraph.shell.options import Arguments
from capgraph.shell.values import NAME, NUMBER, Listed, Tree, known, single


def output_of(call: Call, arguments: Arguments) -> str:
    return PRINTERS[call.family](call, arguments) if call.family in PRINTERS else HOLE


def same_lines(call: Call) -> str:
    """Some of the input's lines, in some order."""
    return call.stdin if isinstance(call.stdin, Listed) else HOLE


def _selecting(options: str) -> Callable[[Call, Arguments], str]:
    return lambda call, arguments: same_lines(call) if arguments.only(options) and not arguments.operands else HOLE


def _echo(call: Call, arguments: Arguments) -> str:
    words = call.words[1:]
    if len(words) == 1 and isinstance(words[0], Listed):
        return single(words[0])
    text = single(" ".join(words))
    return HOLE if text.startswith("-") or "\\" in text else text + "\n"


def _printf(call: Call, arguments: Arguments) -> str:
    form, *values = call.words[1:] or ("",)
    if form in ("%s", "%s\\n") and values:
        ending = "" if form == "%s" else "\n"
        return "".join(single(value) + ending for value in values)
    text = form.replace("\\n", "\n")
    return text if known(text) and not re.search(r"^-|[%\\]", text) else HOLE


def _cat(call: Call, arguments: Arguments) -> str:
    return call.stdin if call.stdin is not None and len(call.words) == 1 else HOLE


def _of_path(part: Callable[[str], str]) -> Callable[[Call, Arguments], str]:
    def printer(call: Call, arguments: Arguments) -> str:
        plain = (
            len(call.words) == 2 and re.fullmatch(r"[\w.][\w./-]*(?<!/)", call.words[1]) and "//" not in call.words[1]
        )
        return (part(call.words[1]) or ".") + "\n" if plain else HOLE

    return printer


def _date(call: Call, arguments: Arguments) -> str:
    """Each run of digits in a format such as `+%Y-%m-%d` is one number."""
    digits = arguments.only("-u") and re.fullmatch(
        r"\+%[YymdHMSsNFj]([-_T]?%[YymdHMSsNFj])*", " ".join(arguments.operands)
    )
    return NUMBER if digits else HOLE


def _ls(call: Call, arguments: Arguments) -> str:
    if not arguments.only("-1 -t -r -S -d"):
        return HOLE
    if not arguments.operands:
        return Listed([Tree(".", Filter(skip=(".*",), prune=("*",)))])
    if all(known(word) and not call.ledger.is_folder(word, call.cwd) for word in arguments.operands):
        return Listed(Tree(word, files_only=True) for word in arguments.operands)
    return HOLE


PRINTERS: dict[str, Callable[[Call, Arguments], str]] = {
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    "ls": _ls,
    "date": _date,
    "basename": _of_path(basename),
    "dirname": _of_path(dirname),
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
    "mktemp": lambda call, arguments: "/tmp/tmp.XXXXXXXXXX" if call.words[1:] in ((), ("-d",)) else HOLE,
}
