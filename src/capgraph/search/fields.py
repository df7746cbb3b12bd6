"""The text of a tool that is worth searching, for the lexical index and for an embedding model."""

from itertools import islice

from capgraph.core.tools import ToolInfo
from capgraph.search.terms import is_unspaced, parts, words

_MAX_TEXT = 4_000
_MAX_ITEMS = 50


def own_name(tool: ToolInfo) -> str:
    """The name without its server's prefix."""
    return tool.raw_name or tool.spec.name


def fields_of(tool: ToolInfo) -> tuple[str, str, str, str]:
    """Name, server, description and parameters. Each is cut short, so that no definition can make indexing slow."""
    properties, texts = tool.spec.input_schema.get("properties"), []
    for name, schema in islice(properties.items(), _MAX_ITEMS) if isinstance(properties, dict) else ():
        texts.append(name)
        if isinstance(schema, dict):
            if isinstance(about := schema.get("description"), str):
                texts.append(about)
            if isinstance(choices := schema.get("enum"), list):
                texts += [each for each in choices[:_MAX_ITEMS] if isinstance(each, str)]
    server, description = tool.server or "", tool.spec.description
    return own_name(tool)[:_MAX_TEXT], server[:_MAX_TEXT], description[:_MAX_TEXT], " ".join(texts)[:_MAX_TEXT]


def sentences(tool: ToolInfo) -> list[tuple[str, float]]:
    """Texts to embed, with weights. Their mean vector ranks better than that of any one of them.

    The server is left to the lexical score: its name would draw all of its tools together.
    """
    name, server, description, _ = fields_of(tool)
    name = " ".join(part for word in words(name) for part in ([word] if is_unspaced(word) else parts(word)))
    return [(f"{name}: {description or server}", 1), (description or name, 1), (name, 0.5)]
