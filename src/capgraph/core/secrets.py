"""What counts as a secret, by its name or by its shape. The policy, the sandbox and the redactor all go by this.

The patterns are the sources of regular expressions, so that only a program that needs one pays to compile it.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

SECRET_WORD = (
    r"(?:pass(?:word|wd|phrase)|secret(?!ar)|token(?!s|iz)|(?:api|access|private)[_-]?key|credential|authorization"
    r"|cookie)"
)
"""A word that marks a secret wherever it stands in a name. Match it ignoring case."""

SECRET_NAME = (
    rf"{SECRET_WORD}|(?:^|[_-]|(?-i:(?<=[a-z])(?=[A-Z])))(?:key|pass|auth)$|[a-z0-9][_-](?:pwd|pat|dsn|jwt)$"
    r"|^(?-i:pwd)$|(?-i:[a-z]Pwd)$|webhook(?:[_-]?url)?$|connection[_-]?string|_custom_headers$|otlp\w*_headers$"
)
"""The name of a variable, field or option that holds a secret. Match it ignoring case."""

SECRET_SHAPE = (
    r"(://[^/\s:@]{0,80}:)[^/\s]+(?=@)"
    r"|(?<=://)[\w-]{20,}(?=@)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
    r"|\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|pypi-|gsk_|xai-|dop_v1_|hvs\.)"
    r"(?=[\w-]{0,200}[A-Z0-9])[\w-]{16,}"
    r"|\b(?:AIza|A[KS]IA)[\w-]{16,}"
    r"|(?<![\w-])eyJ[\w-]{8,}+\.[\w-]+\.[\w-]*"
)
"""Text that is a secret under any name. Group 1, where it takes part, is only what leads up to the secret."""

_ABOUT_A_SECRET = ("_FILE", "_PATH", "_DIR", "_SOCK", "_HELPER", "_ENV", "APPLICATION_CREDENTIALS")
"""Endings of variables that say where a secret is, without holding it."""
_SWITCHES = frozenset({"", "0", "1", "true", "false", "yes", "no", "on", "off"})


@lru_cache(maxsize=4_096)
def is_secret_name(name: str) -> bool:
    return re.search(SECRET_NAME, name, re.IGNORECASE) is not None and not name.upper().endswith(_ABOUT_A_SECRET)


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret, by its name or by the shape of its value."""
    if value.lower() in _SWITCHES:
        return False
    labelled = "=" in value and re.search(rf"(?:{SECRET_WORD}|accountkey|;\s*pwd)=[^\s;&]", value, re.IGNORECASE)
    return is_secret_name(name) or bool(labelled or re.search(SECRET_SHAPE, value))


def secret_variables(environment: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(sorted(name for name, value in environment.items() if is_secret(name, value)))
