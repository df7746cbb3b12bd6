"""Descriptions of a function and of its parameters, from a docstring in Google, NumPy or Sphinx style."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from textwrap import dedent
from typing import Any

_HEADING = r"(?:Args|Arguments|Parameters|Keyword Args|参数)"
_BLOCK = r"(?:\n*^[ \t]+.*)*"
"""The indented lines that go on from the line before."""

_GOOGLE = re.compile(rf"^{_HEADING}[:：][ \t]*$({_BLOCK})\n?", re.MULTILINE)
_GOOGLE_ENTRY = re.compile(rf"^(\w+)(?: *[(（].*?[)）])?[:：](.*{_BLOCK})", re.MULTILINE)
_NUMPY = re.compile(rf"^{_HEADING}\n-{{3,}}$((?:\n(?!.+\n-{{3,}}$).*)*)\n?", re.MULTILINE)
_NUMPY_ENTRY = re.compile(rf"^(\w+)(?: *:.*)?$({_BLOCK})", re.MULTILINE)
_SPHINX_ENTRY = re.compile(rf"^:param (?:[^:\n]* )?(\w+):(.*{_BLOCK})\n?", re.MULTILINE)
_SPHINX_TYPE = re.compile(r"^:r?type\b.*\n?", re.MULTILINE)


def parse_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The docstring without its parameters, and what it says of each of those."""
    while isinstance(function, partial):
        function = function.func
    text = inspect.getdoc(function) or ""
    entries = _SPHINX_ENTRY.findall(text)
    for section, entry in ((_GOOGLE, _GOOGLE_ENTRY), (_NUMPY, _NUMPY_ENTRY)):
        for body in section.findall(text):
            entries += entry.findall(dedent(body))
    for pattern in (_GOOGLE, _NUMPY, _SPHINX_ENTRY, _SPHINX_TYPE):
        text = pattern.sub("", text)
    return re.sub(r"\n{3,}", "\n\n", text).strip(), {name: " ".join(note.split()) for name, note in entries}
