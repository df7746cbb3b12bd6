"""The one redactor, for all that capgraph logs, stores or shows.

It masks two things: values that are known to be secret, from the environment and from servers' entries, and text that
looks like a secret, by its shape or by the label before it. `secrets` says which those are.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

from capgraph.core.secrets import NO_SECRET, is_secret, is_secret_name, secret_patterns
from capgraph.core.settings import ServerConfig
from capgraph.core.text import encodable

MASK = "***"

_DEEPEST = 200
_SHORTEST = 8
"""Shorter text has no room for a label and a secret."""
_NAME_FIELDS = ("name", "required", "type", "enum")
"""Fields of a tool's definition whose values a caller must be able to repeat."""

# Patterns stay as text until they are used, since compiling them would slow every start.
_NO_VALUE = r"""["']?(?:(?:Bearer|Basic) )?(?:\$\{[\w:]+\}|\$[A-Z_][A-Z0-9_]*|\*+)?["')]*"""
"""A reference to a variable, or a rule's wildcard."""
_INERT = (
    r"""["']?(?:(?:Bearer|Basic|Token) )?(?![/.~$-])(?:(?!\$[({])[^\s`;|&<>()])+["')]*"""
    r"|[\w-]+=[\w.%+=-]+(?:; [\w-]+=[\w.%+=-]+)+"
    r"|-----BEGIN [A-Z ]+-----(?:\s*[A-Za-z0-9+/]{40,}+)+\s*[A-Za-z0-9+/=]*\s*-----END [A-Z ]+-----\s*"
)
"""Text that is safe to mask in a review: a word that is no path and runs nothing, cookies, or a private key."""
_OPAQUE = r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-]{16,}"
_ORDINARY = r"[a-zA-Z]{,12}|[\d.]{,11}|(?:[/~.]|[a-zA-Z]:\\).*|application/\S+"
"""A word, a number, a path or a media type."""
_URL = r"\w://(?:([^/:@\s]*)(?::([^\s]*))?@)?[^/?#\s]*([^?#\s]*)\??([^#\s]*)"
"""Its groups are the user, the password, the path and the query."""
_INNER_SECRET = r"(?i)(?:^(?:bearer|basic|token) +|(?:^|; )\w+=(?!=))([^\s;]+)"
"""What follows the scheme in an Authorization header, or the name in a cookie."""


class Redactor:
    """Masks the secrets of an environment and of some servers, and whatever else looks like a secret.

    A weak password that is also a server's name or one of `names`, as `postgres` often is, is masked only after a
    label. `for_review` is for text that someone must approve: nothing that could be a command or a path is masked
    there, so that no command can hide under a secret's name.
    """

    def __init__(
        self,
        environment: Mapping[str, str] | None = None,
        servers: Iterable[ServerConfig] = (),
        *,
        names: Iterable[str] = (),
        for_review: bool = False,
    ) -> None:
        self._for_review = for_review
        servers = tuple(servers)
        all_names = "\n".join((*names, *(server.name for server in servers))).lower()
        secrets = {
            spelling
            for secret in _known_secrets(environment or {}, servers)
            if self._may_hide(secret) and (secret.lower() not in all_names or re.fullmatch(_OPAQUE, secret))
            for spelling in _spellings(secret)
        }
        self._words = {secret for secret in secrets if secret.isalpha() and len(secret) <= 12}
        self._tokens = sorted(secrets - self._words, key=lambda secret: (-len(secret), secret))

    def text(self, text: str) -> str:
        text = self.known(text)
        for pattern in secret_patterns(text) if len(text) >= _SHORTEST else ():
            text = pattern.sub(self._masked_match, text)
        return text

    def known(self, text: str, *, is_name: bool = False) -> str:
        """Mask only known secrets. A secret that is a plain word is masked only as a whole word, and not in names."""
        for token in self._tokens:
            text = text.replace(token, MASK)
        for word in () if is_name else self._words:
            text = re.sub(rf"(?<![\w./-]){word}(?![\w/-]|://)", MASK, text) if word in text else text
        return encodable(text)

    def value(self, value: Any, label: str = "", depth: int = 0) -> Any:
        """A copy of a JSON value, in which a field's name or the option before an argument counts as a label."""
        if value is None or isinstance(value, bool) or depth > _DEEPEST:
            return MASK if depth > _DEEPEST else value
        is_table = isinstance(value, dict)
        if label and is_secret_name(label) and not (is_table and self._for_review) and self._may_hide(value):
            return MASK
        if is_table:
            return {self.text(str(key)): self.value(item, str(key), depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.value(item, _option(before), depth + 1) for before, item in pairwise((None, *value))]
        return self.text(value) if isinstance(value, str) else value

    def definition(self, value: Any, field: str = "", depth: int = 0) -> Any:
        """Mask only known secrets in part of a tool's definition: a field called `token` in a schema is no secret."""
        if isinstance(value, dict) and depth < _DEEPEST:
            return {self.known(key, is_name=True): self.definition(item, key, depth + 1) for key, item in value.items()}
        if isinstance(value, list) and depth < _DEEPEST:
            return [self.definition(item, field, depth + 1) for item in value]
        if isinstance(value, str):
            return self.known(value, is_name=field in _NAME_FIELDS and " " not in value)
        return MASK if isinstance(value, dict | list) or str(value) in self._tokens else value

    def _masked_match(self, match: re.Match[str]) -> str:
        label = match[1] or ""
        secret = match[0][len(label) :]
        closing = ")" * (secret.endswith(")") and "(" not in secret)  # this closes a rule, as in `Bash(x --token y)`
        return f"{label}{MASK}{closing}" if self._may_hide(secret) else match[0]

    def _may_hide(self, value: object) -> bool:
        if not isinstance(value, str):
            return not self._for_review
        return not re.fullmatch(_NO_VALUE, value) and (not self._for_review or bool(re.fullmatch(_INERT, value)))


def _spellings(secret: str) -> tuple[str, ...]:
    from urllib.parse import quote, unquote  # slow to import, and needed only where a secret is known

    return secret, unquote(secret), quote(encodable(secret), safe="")


def _option(word: object) -> str:
    """The name of the option whose value is the next argument, as in `["--token", "..."]`."""
    return word.lstrip("-") if isinstance(word, str) and re.fullmatch(r"-[\w-]{1,80}", word) else ""


def _known_secrets(environment: Mapping[str, str], servers: Iterable[ServerConfig]) -> Iterator[str]:
    entries = "\n".join(map(entry_text, servers))
    for name, value in environment.items():
        if len(value) >= 8 and (value in entries or is_secret(name, value)):
            yield from _secret_parts(name, value)
    for server in servers:
        for name, value in (*server.env.items(), *server.headers.items()):
            yield from _secret_parts(name, value)
            if len(value) >= 8 and not re.fullmatch(_ORDINARY, value):
                yield value
        for before, word in pairwise(("", *server.command, server.url or "")):
            label, *rest = re.split(r"=|: ", word, maxsplit=1)
            yield from _secret_parts(label.lstrip("-"), "".join(rest))  # --token=VALUE
            yield from _secret_parts(_option(before), word)  # --token VALUE


def entry_text(server: ServerConfig) -> str:
    """Every part of a server's entry that a variable may have been expanded into."""
    return "\n".join((*server.command, server.url or "", *server.env.values(), *server.headers.values()))


def _secret_parts(name: str, value: str) -> Iterator[str]:
    named = is_secret_name(name) and not re.search(r"\s", name) and not value.startswith(("-", "/", "~", "."))
    if named or re.fullmatch(_OPAQUE, value):
        parts = (value, *re.findall(_INNER_SECRET, value))
        yield from (part for part in parts if len(part) >= 6 and not re.fullmatch(NO_SECRET, part))
    for user, password, path, query in re.findall(_URL, value):
        yield from _secret_parts("password", password or user)
        yield from (part for part in path.split("/") if re.fullmatch(_OPAQUE, part))
        for pair in query.split("&"):
            key, _, given = pair.partition("=")
            yield from _secret_parts(key, given)
