"""Tools and queries as an embedding model should read them."""

import re

from capgraph.core.tools import ToolInfo
from capgraph.search.chinese import gloss
from capgraph.search.fields import fields_of
from capgraph.search.words import is_unspaced, parts, words

_CHINESE = re.compile("[\u3400-\u9fff]+")


def sentences(tool: ToolInfo) -> list[tuple[str, float]]:
    """Texts with weights. Their mean vector ranks better than that of any one of them.

    The server is left to the lexical score: its name would draw all of its tools together.
    """
    fields = fields_of(tool)
    name = " ".join(part for word in words(fields.name) for part in ([word] if is_unspaced(word) else parts(word)))
    return [(f"{name}: {fields.description or fields.server}", 1), (fields.description or name, 1), (name, 0.5)]


def in_english(text: str) -> str:
    """The text with its Chinese glossed word by word, for a model that cannot read it."""
    return _CHINESE.sub(lambda run: f" {' '.join(gloss(run[0]))} ", text)
