"""A report gets passed around. So its text holds no secret, no home folder, and no character that cannot be seen."""

import os
import re
from typing import Any

from capgraph.config.load import Config
from capgraph.core.text import escaped
from capgraph.mcp.records import MASK, Recorder
from capgraph.review.reach import every_server

_LONGEST = 2_000
_CREDENTIAL = re.compile(
    r"""(?ix)
    ( (?: bearer | basic ) \s+
    | (?: key | token | secret | passw(?:or)?d | credential ) s? (?: ["']? \s{0,3} [=:] \s{0,3} | \s ) ["']?
    | :// [^/:@\s]{0,100} : (?= [^/@\s]{1,200} @ ) )
    (?= [\w+/.~-]{0,200} \d ) [\w+/.~-]{8,} =*
    """
)
"""What people paste into a rule, such as `Bash(curl -H "Authorization: Bearer ...")`."""


class Sanitizer:
    def __init__(self, config: Config) -> None:
        self._recorder = Recorder(*every_server(config))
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
        text = self._recorder.mask(text)
        for folder, short in self._folders:
            text = folder.sub(short, text)
        text = _CREDENTIAL.sub(rf"\1{MASK}", text)
        if len(text) > _LONGEST:
            text = f"{text[:_LONGEST]}… ({len(text) - _LONGEST:,} more characters)"
        return escaped(text.replace("\r\n", "\n").expandtabs(4), keep="\n")
