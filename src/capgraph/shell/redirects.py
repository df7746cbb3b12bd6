"""What a command's redirections read and write, and what they feed it."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import HOLE, Reads, Writes
from capgraph.shell.expansion import Expander
from capgraph.shell.launch import Context
from capgraph.shell.syntax import Redirect
from capgraph.shell.values import NUMBER, Listed, Pipe


class Redirection(Struct):
    context: Context
    may_fail: bool = False
    """If a redirection fails, the command is not run at all."""
    keeps_output: bool = True
    """Whether what it prints, and nothing else, still goes to its pipe."""


def redirect(expander: Expander, redirects: Sequence[Redirect], context: Context) -> Redirection:
    result = Redirection(context)
    for each in redirects:
        descriptor = each.descriptor.lstrip("0") or ("0" if each.descriptor or each.operator[0] == "<" else "1")
        if descriptor.startswith("{"):
            expander.assign(descriptor[1:-1], (NUMBER,))
        if each.operator.startswith("<<"):
            text = expander.path(each.target)
            stdin, piped = text if isinstance(text, Listed) or each.operator != "<<<" else text + "\n", False
        else:
            targets = expander.fields([each.target])
            for target in targets:
                _open(expander, descriptor, each.operator, target)
            discards = targets == ["/dev/null"]
            result.may_fail |= not (discards or targets in (["1"], ["2"])) or each.operator in ("<", "<>")
            result.keeps_output &= descriptor == "0" or (descriptor == "2" and discards)
            stdin, piped = targets[0].output if targets and isinstance(targets[0], Pipe) else HOLE, True
            if descriptor == "0" and (discards or each.operator != "<"):
                result.context = replace(result.context, stdin=None)
                continue
        if descriptor == "0":
            result.context = replace(result.context, stdin=stdin, piped=piped)
        elif descriptor == "1":
            result.keeps_output = False
    return result


def _open(expander: Expander, descriptor: str, operator: str, target: str) -> None:
    if operator.endswith("&") and (operator == "<&" or re.fullmatch(rf"[0-9{NUMBER}]+-?|-", target)):
        # /dev/stdout opens anew whatever file the descriptor has come to mean, even one that was opened to read.
        if descriptor in ("1", "2") and target.rstrip("-") == "0":
            expander.ledger.unknown(f"{descriptor}{operator}{target}", "it makes its input its output", "write")
        return
    if operator == ">&" and re.search(r"[$`]", target):
        expander.distrust(target, "bash expands the word after >& twice")
    if operator in ("<", "<>"):
        expander.ledger.redirect(Reads(target), expander.state.cwd)
    if operator != "<" or descriptor in ("1", "2"):
        expander.ledger.redirect(Writes(target), expander.state.cwd)
