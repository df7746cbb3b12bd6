"""The report as one HTML file, which is safe to pass around.

Its Content Security Policy runs only its own style and script, by their digests, and lets nothing load. Its text holds
no secret, no home folder and no invisible character.
"""

import os
import re
from base64 import b64encode
from collections.abc import Iterable
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from msgspec import json

from capgraph.config.load import Config
from capgraph.core.redaction import Redactor
from capgraph.core.text import escaped
from capgraph.core.tools import Json
from capgraph.review.reach import every_server

_STYLES = ("base.css", "matrix.css")
_SCRIPTS = ("model.js", "flow.js", "filters.js", "grid.js", "inspector.js", "documents.js", "address.js", "main.js")
"""The scripts are joined into one module, in this order, and so share a scope."""

_LONGEST = 2_000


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


class Sanitizer:
    def __init__(self, config: Config, names: Iterable[str]) -> None:
        self._redactor = Redactor(os.environ, every_server(config), names=names)
        folders = ((config.workspace.root, "."), (config.workspace.home, "~"))
        self._folders = [
            (re.compile(rf"(?<![\w.~-])/?{re.escape(folder)}(?![\w-])"), short)
            for folder, short in folders
            if os.path.dirname(folder) != folder
        ]

    def apply(self, value: Any) -> Any:
        """The same JSON value, with every string in it fit to show."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {key: self.apply(item) for key, item in value.items()}
        return [self.apply(item) for item in value] if isinstance(value, list | tuple) else value

    def _text(self, text: str) -> str:
        text = self._redactor.text(text)
        for folder, short in self._folders:
            text = folder.sub(short, text)
        if len(text) > _LONGEST:
            text = f"{text[:_LONGEST]}… ({len(text) - _LONGEST:,} more characters)"
        return escaped(text.replace("\r\n", "\n").expandtabs(4), keep="\n")
