"""A rough second reading of text that could not be followed. It can only add denials: the whole is unknown anyway."""

import re
from collections.abc import Iterator

from capgraph.shell.syntax import Node, Quoted, Redirect, Simple

MAX_PIECES = 2000
LEADERS = r"(?:\s|(?:if|then|elif|else|while|until|do|time|coproc|eval|[!{])\s|\w+=\S*)*"


def salvage(source: str) -> Iterator[Node]:
    """Each stretch between two operators, with its quotes dropped, as a command."""
    text = re.sub(r"""\\\n|['"\\]""", "", source)
    pieces = dict.fromkeys(piece.strip() for piece in re.split(r"\$?\(|[;&|)`\n]", text))
    for piece in list(pieces)[:MAX_PIECES]:
        piece = re.sub(LEADERS, "", piece, count=1)
        files = re.findall(r"([<>])\s*([^\s<>$]+)", piece.partition("<<")[0])
        words = re.sub(r"(?:\b\d)?[<>]+\s*[^\s<>]*", " ", piece).split()
        if words or files:
            redirects = tuple(Redirect("", operator, (Quoted(path),)) for operator, path in files)
            yield Simple((), tuple((Quoted(word),) for word in words), redirects)
