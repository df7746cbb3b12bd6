"""A report gets passed around. So its text holds no secret, no home folder, and no character that cannot be seen."""

import os
import re
from collections.abc import Iterable
from typing import Any

from capgraph.config.load import Config
from capgraph.core.redaction import Redactor
from capgraph.core.text import escaped
from capgraph.review.reach import every_server

_LONGEST = 2_000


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
