"""What counts as a secret, by its name or by its shape. The policy, the sandbox and the redactor all go by this.

Compiling these patterns takes several milliseconds, which the hook would pay before every call. So each stays text
until it is used, and the two large ones are used only on text that holds a hint of a match.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache

_WORD = (
    r"(?:pass(?:word|wd|phrase)|secret(?!ar)|token(?!s|iz)|(?:api|access|private|account)[_-]?key|credential"
    r"|authorization|cookie|mnemonic)"
)
"""A word that marks a secret wherever it stands in a name."""

_ABOUT_A_SECRET = (
    *("_FILE", "_PATH", "_DIR", "_DIRECTORY", "_SOCK", "_HELPER", "_ENV", "_NAME", "_TYPE", "_TTL", "_LIMIT", "_COUNT"),
    *("APPLICATION_CREDENTIALS", "CREDENTIAL_STORE", "COOKIE_DOMAIN", "TOKEN_URL", "TOKEN_URI", "TOKEN_ENDPOINT"),
    *("PUBLIC_KEY", "CACHE_KEY", "SORT_KEY", "PARTITION_KEY"),
)
"""Endings of names that say something about a secret, or only sound like one."""
_NOT_ABOUT = "".join(f"(?<!{ending})" for ending in _ABOUT_A_SECRET)

_NAME = (
    rf"(?i){_WORD}|(?:^|[_-]|(?-i:(?<=[a-z])(?=[A-Z])))(?:key|pass|auth|pw|creds|salt)$|(?<!config)_key_?v?\d+$"
    r"|[a-z0-9][_-](?:pwd|pat|dsn|jwt)$|^(?-i:pwd)$|(?-i:[a-z]Pwd)$|webhook(?:[_-]?url)?$|connection[_-]?string"
    r"|_custom_headers$|otlp\w*_headers$|(?:api|auth)_tokens$"
    r"|^(?:sshpass|(?:bw|op)_session|kube_?config_|bundle_\w+__(?:com|io)$)"
)
"""The name of a variable, field or option that holds a secret."""

_SHAPE = (
    r"(://[^/\s:@]{0,80}:(?!\d+[?#]))[^/\s]+(?=@)"
    r"|(?<=://)[\w-]{20,}(?=@)"
    r"|(?<=:)[^\s:@]{1,80}(?=@tcp\()"
    r"|(?:(?<=hooks\.slack\.com/)|(?<=/api/webhooks/))[\w/-]{20,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
    r"|\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|pypi-|gsk_|xai-|dop_v1_|hvs\.|whsec_|shpat_"
    r"|ya29\.|lin_api_|ntn_|tvly-|SG\.[\w-]{22}\.|AGE-SECRET-KEY-)(?=[\w-]{0,40}?(?:[A-Z]|[a-z]\d|\d{8}))[\w-]{16,}"
    r"|\b(?:AIza|A[KS]IA|\d{8,10}:AA)[\w-]{16,}"
    r"|(?<![\w-])eyJ[\w-]{8,}+\.[\w-]+\.[\w-]*"
)
"""Text that is a secret under any name. Group 1, where it takes part, is only what leads up to the secret."""
_SHAPE_HINT = r"://|@tcp\(|hooks[./]|-----BEGIN|eyJ|[\w-]{16}"
"""Every match of `_SHAPE` has one of these in it or just before it."""

NO_SECRET = (
    r"(?i:[01]|true|false|yes|no|on|off|none|null|basic|bearer|token|oauth2?|(?:en|dis)abled|required|optional"
    r"|an?|the|it|is|of|not|too|must|expected|expired|invalid|missing|str|string|int|bool)"
)
"""A switch, a type or a word of prose, which may follow a secret's name: `AUTH=oauth`, `token: str`."""

_SOME_WORDS = r"\s(?:[^|;&\n]{0,200}?\s)?"
_LABELS = (
    rf"""{_WORD}[\w-]{{0,40}}+{_NOT_ABOUT}["']?\s{{0,9}}[=:]\s{{0,9}}(?:(?:bearer|basic|token)\s+)?""",  # "api_key":
    rf"""_(?:key|pass|pwd){_NOT_ABOUT}(?:=|(?-i:(?<=[A-Z]))["']?\s{{0,9}}[=:]\s{{0,9}})""",  # STRIPE_KEY =
    r"[?&;](?:key|pwd|sig|auth|[\w-]{0,20}signature)=",  # in a URL or a connection string
    r"""\bbearer\s+|"auth":\s?(?=")""",
    rf"--(?:[\w-]{{0,40}}{_WORD}|pass)\s+|--(?:key(?!=\d\b)|pass|pwd|auth)=",
    r"""\s(?:-u\s?|--user[\s=])["']?(?!\d+:\d+\s)[^\s:]{1,80}:""",  # curl -u name:, but not docker's -u 1000:1000
    rf"\b(?:config|configure)\s+set\s+\S{{0,80}}{_WORD}\s+",
    rf"\b(?:mysql\w*|mariadb|sshpass|login){_SOME_WORDS}(?-i:-p)\s?",
    rf"\bredis-cli{_SOME_WORDS}-a\s",
)
_LABELLED = (
    rf"""(?i)({"|".join(_LABELS)})(?!{NO_SECRET}(?![^\s"'&;,)]))"""
    r"""(?:"(?:\\.|[^"\\])*"?|'[^']*'?|(?!\$\()[^\s"'&;,]+)"""
)
"""Text that is a secret by the label before it, which is group 1."""
_LABEL_HINT = r"(?i)pass|secret|token|key|cred|auth|cookie|mnemonic|pwd|sig|bearer|-u|mysql|mariadb|login|redis-cli"
"""Every one of `_LABELS` has one of these in it."""

_compiled = cache(re.compile)


def secret_patterns(text: str, *, labels: bool = True) -> Iterator[re.Pattern[str]]:
    """The patterns that might find a secret in this text. In a match, group 1 is what leads up to the secret."""
    if _compiled(_SHAPE_HINT).search(text):
        yield _compiled(_SHAPE)
    if labels and _compiled(_LABEL_HINT).search(text):
        yield _compiled(_LABELLED)


@lru_cache(maxsize=1_024)  # the audit log asks about every field of every call
def is_secret_name(name: str) -> bool:
    return re.search(_NAME, name) is not None and not name.upper().endswith(_ABOUT_A_SECRET)


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret: by its name, or by a shape or a label in its value."""
    may_have_label = any(mark in value for mark in '= "')
    patterns = secret_patterns(value, labels=may_have_label)
    is_suspect = is_secret_name(name) or any(each.search(value) for each in patterns)
    return is_suspect and bool(value) and not re.fullmatch(NO_SECRET, value)


def secret_variables(environment: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(sorted(name for name, value in environment.items() if is_secret(name, value)))
