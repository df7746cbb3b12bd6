"""The report as one file. Its policy lets its own style and script run, by their digests, and nothing load."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from string import Template

from msgspec import json

from capgraph.core.tools import Json

_STYLES = ("base.css", "matrix.css")
_SCRIPTS = ("model.js", "flow.js", "filters.js", "grid.js", "inspector.js", "documents.js", "address.js", "main.js")
"""They become one module, in this order, and so share its scope."""


def page(content: Json) -> bytes:
    style, script = _read(*_STYLES), _read(*_SCRIPTS)
    policy = (
        "default-src 'none'",
        f"style-src {_digest(style)}",
        f"script-src {_digest(script)}",
        "img-src data:",  # the empty icon, without which a browser asks for one
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
    )
    data = json.encode(content).decode().replace("<", "\\u003c")  # no name can end the element, or open a comment
    return (
        Template(_read("page.html"))
        .substitute(policy="; ".join(policy), style=style, script=script, data=data)
        .encode()
    )


def _read(*names: str) -> str:
    return "\n".join(files(__package__).joinpath("assets", name).read_text("utf-8") for name in names)


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
