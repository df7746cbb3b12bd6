"""Masking credentials in what is logged. It knows the usual names and shapes, and cannot know every secret."""

import os
import re
from functools import cached_property
from itertools import pairwise

from capgraph.core.text import encodable

MASK = "***"

_LONGEST_TEXT = 4_000
_MOST_ITEMS = 200
_DEEPEST = 16

_NAME = (
    r"(?:pass(?:word|wd|phrase)|secret|token(?!s|iz)|(?:api|access|private)[_-]?key|credential|authorization|cookie)"
)
_SECRET_NAME = re.compile(rf"{_NAME}|(?:^|[_-]|(?-i:(?<=[a-z])(?=[A-Z])))(?:key|pass|pwd|auth)$", re.IGNORECASE)
_VALUE = r"""(?:"(?:\\.|[^"\\])*"?|'[^']*'?|(?!\$\()[^\s"'&;,]+)"""
_SOME_WORDS = r"\s(?:[^|;&\n]{0,200}?\s)?"
_LABELS = (
    rf"""{_NAME}[\w-]{{0,40}}["']?\s*[=:]\s*(?:(?:bearer|basic|token)\s+)?""",  # password=, "api_key":
    r"""_(?:key|pass|pwd)=|(?-i:_(?:KEY|PASS|PWD))["']?\s*[=:]\s*""",  # STRIPE_KEY =
    r"[?&;](?:key|pwd|sig|[\w-]{0,20}signature)=",  # in a URL or a connection string
    r"\bbearer\s+",
    rf"--(?:[\w-]{{0,40}}{_NAME}|pass)\s+",
    r"""\s(?:-u\s?|--user[\s=])["']?[^\s:]{1,80}:""",  # curl -u name:
    rf"\b(?:config|configure)\s+set\s+\S{{0,80}}{_NAME}\s+",
    rf"\b(?:mysql\w*|mariadb|sshpass|login){_SOME_WORDS}(?-i:-p)\s?",
    rf"\bredis-cli{_SOME_WORDS}-a\s",
)
"""What comes just before a secret."""

# Group 1, where there is one, is kept.
_LABELLED = re.compile(f"({'|'.join(_LABELS)}){_VALUE}", re.IGNORECASE)
_SHAPED = re.compile(
    r"(://[^/\s:@]{0,80}:)[^/\s]+(?=@)"
    r"|(?<=://)[\w-]{20,}(?=@)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)"
    r"|\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|pypi-|AIza|A[KS]IA)[\w-]{16,}"
    r"|\beyJ[\w-]{8,}\.[\w-]+\.[\w-]*",
    re.DOTALL,
)


class Masker:
    def mask(self, value: object, depth: int = 0) -> object:
        """A copy of a JSON value that is safe, and small enough, to log."""
        if isinstance(value, str):
            return self.text(value)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, dict) and depth < _DEEPEST:
            items = list(value.items())[:_MOST_ITEMS]
            return {self.text(str(key)): self._field(str(key), item, depth + 1) for key, item in items}
        if isinstance(value, list | tuple) and depth < _DEEPEST:
            pairs = pairwise((None, *value[:_MOST_ITEMS]))
            return [MASK if _is_secret_option(before) else self.mask(item, depth + 1) for before, item in pairs]
        return f"[{type(value).__name__}]"

    def text(self, text: str) -> str:
        if len(text) < 8 and text.isascii():
            return text
        kept = text[: 2 * _LONGEST_TEXT]  # masked before the final cut, which could leave half a secret
        for secret in self._known:
            kept = kept.replace(secret, MASK)
        kept = _LABELLED.sub(_masked, _SHAPED.sub(_masked, kept))
        if len(text) > _LONGEST_TEXT:
            kept = f"{kept[:_LONGEST_TEXT]}… [{len(text)} characters in all]"
        return encodable(kept)

    def _field(self, name: str, value: object, depth: int) -> object:
        return MASK if _SECRET_NAME.search(name) and not isinstance(value, bool) else self.mask(value, depth)

    @cached_property
    def _known(self) -> list[str]:
        """The values of this process's secret variables, whatever their shape."""
        values = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
        return sorted((value for value in values if len(value) >= 8 and value[0] != "/"), key=len, reverse=True)


def _is_secret_option(word: object) -> bool:
    """As in the argument list `["--token", "..."]`."""
    return isinstance(word, str) and re.fullmatch(rf"--[\w-]{{0,40}}{_NAME}", word, re.IGNORECASE) is not None


def _masked(found: re.Match[str]) -> str:
    return f"{found[1] or ''}{MASK}"
