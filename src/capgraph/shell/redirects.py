"""What a command's redirections read and write, and what they feed it."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import HOLE, Reads, Writes
from capgraph.shell.expansion import Expander
from capgraph.shell.state import ShellContext
from capgraph.shell.syntax import Redirect
from capgraph.shell.words import NUMBER, Listed, Pipe


class Redirection(Struct):
    context: ShellContext
    may_fail: bool = False
    """If a redirection fails, the command is not run at all."""
    keeps_output: bool = True
    """Whether the command's stdout, and nothing else, still goes to its pipe."""


def redirect(expander: Expander, redirects: Sequence[Redirect], context: ShellContext) -> Redirection:
    result = Redirection(context)
    for each in redirects:
        descriptor = _descriptor(each)
        if descriptor.startswith("{"):
            expander.assign(descriptor[1:-1], (NUMBER,))
        if each.operator.startswith("<<"):
            _feed(result, expander.path(each.target), descriptor, each.operator)
        else:
            _connect(result, expander, expander.fields([each.target]), descriptor, each.operator)
        result.keeps_output &= descriptor != "1"
    return result


def _descriptor(redirect: Redirect) -> str:
    if redirect.descriptor:
        return redirect.descriptor.lstrip("0") or "0"
    return "0" if redirect.operator.startswith("<") else "1"


def _feed(result: Redirection, text: str, descriptor: str, operator: str) -> None:
    """A here-document or a here-string."""
    if operator == "<<<" and not isinstance(text, Listed):
        text += "\n"
    if descriptor == "0":
        result.context = replace(result.context, stdin=text, piped=False)


def _connect(result: Redirection, expander: Expander, targets: list[str], descriptor: str, operator: str) -> None:
    """A file, or another descriptor."""
    for target in targets:
        _open(expander, descriptor, operator, target)
    discards = targets == ["/dev/null"]
    pipe = targets[0] if len(targets) == 1 and isinstance(targets[0], Pipe) else None
    if pipe is None or operator.endswith("&"):
        result.may_fail |= operator in ("<", "<>") or not (discards or targets in (["1"], ["2"]))
    if descriptor != "0":
        result.keeps_output &= descriptor == "2" and discards
    elif discards or operator != "<":
        result.context = replace(result.context, stdin=None)
    else:
        result.context = replace(result.context, stdin=pipe.output if pipe else HOLE, piped=True)


def _open(expander: Expander, descriptor: str, operator: str, target: str) -> None:
    if operator.endswith("&") and (operator == "<&" or re.fullmatch(rf"[0-9{NUMBER}]+-?|-", target)):
        # After `1<&0`, writing to /dev/stdout reopens the input file for writing.
        if descriptor in ("1", "2") and target.rstrip("-") == "0":
            expander.ledger.unknown(f"{descriptor}{operator}{target}", "it makes its input its output", "write")
        return
    if operator == ">&" and re.search(r"[$`]", target):
        expander.mark_unknown(target, "bash expands the word after >& twice")
    if operator in ("<", "<>"):
        expander.ledger.redirect(Reads(target), expander.state.cwd)
    if operator != "<" or descriptor in ("1", "2"):
        expander.ledger.redirect(Writes(target), expander.state.cwd)
