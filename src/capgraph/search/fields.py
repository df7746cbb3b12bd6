"""The text of a tool that is worth searching."""

from itertools import islice
from typing import Any, NamedTuple

from capgraph.core.tools import ToolInfo

_MAX_TEXT = 4_000
_MAX_ITEMS = 50


class Fields(NamedTuple):
    name: str
    server: str
    description: str
    parameters: str


def own_name(tool: ToolInfo) -> str:
    """The name without its server's prefix."""
    return tool.raw_name or tool.name


def fields_of(tool: ToolInfo) -> Fields:
    """Each field is cut short, so that one enormous definition cannot make indexing slow."""
    properties = tool.spec.input_schema.get("properties")
    described = islice(properties.items(), _MAX_ITEMS) if isinstance(properties, dict) else ()
    parameters = " ".join(f"{name} {_about(schema)}" for name, schema in described)
    return Fields(
        *(text[:_MAX_TEXT] for text in (own_name(tool), tool.server or "", tool.spec.description, parameters))
    )


def _about(schema: Any) -> str:
    if not isinstance(schema, dict):
        return ""
    choices = schema.get("enum")
    texts = [schema.get("description"), *(choices[:_MAX_ITEMS] if isinstance(choices, list) else ())]
    return " ".join(text for text in texts if isinstance(text, str))
