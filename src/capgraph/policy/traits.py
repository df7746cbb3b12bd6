"""What an MCP or Python tool does, which no actions describe.

`[tools]` and `@tool` may declare it: the fields that hold paths or destinations, and what the result brings. A declared
path is judged as Read's or Write's would be. Any other value that seems to be a path is only a guess, like an unknown
program's operand: a guess can make a rule refuse the call, but never allows anything.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count, islice

from msgspec.structs import replace

from capgraph.core.actions import Action, Reads, Unknown, Writes
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import did_you_mean
from capgraph.core.paths import posix
from capgraph.core.rules import Reason, Rule
from capgraph.core.tables import UNTRUSTED, ToolTraits
from capgraph.core.text import percent_decoded, some
from capgraph.core.tools import BUILTIN_NAMES, ITEM_TOOLS, ToolInfo
from capgraph.core.workspace import Workspace
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.policy.rules.names import ToolNames

_BUILTINS = BUILTIN_NAMES.union(ITEM_TOOLS)
_UNDESCRIBED = ToolTraits(trusted=False)


def traits_of(tool: ToolInfo, policy: Policy) -> ToolTraits:
    """Every description of the tool, added up. `trusted` is False if no trusted source has described it."""
    if not policy.tools and tool.traits is None:
        return _UNDESCRIBED
    entries = [*_descriptions(policy).naming(tool), *filter(None, [tool.traits])]
    trusted = [each for each in entries if each.trusted]
    # An untrusted description, like a server's hint, may only tighten.
    declares_result = any(each.returns is not None for each in trusted)
    declares_reversible = any(each.irreversible is False for each in trusted)
    is_hinted_destructive = tool.hint("destructiveHint") is True and tool.hint("readOnlyHint") is not True
    return ToolTraits(
        reads=_union(entries, "reads"),
        writes=_union(entries, "writes"),
        sends_to=_union(entries, "sends_to"),
        returns=_union(entries if declares_result else [*entries, ToolTraits(returns=default_labels(tool))], "returns"),
        vouches=_union(trusted, "vouches"),
        irreversible=any(each.irreversible for each in entries) or (is_hinted_destructive and not declares_reversible),
        source=next((each.source for each in entries if each.source), None),
        trusted=bool(trusted),
    )


class _Descriptions:
    """The `[tools]` table, by name. An ambiguous name restricts both tools, and grants only to its exact match."""

    def __init__(self, policy: Policy) -> None:
        self._entries = {Rule(str(at), name): traits for at, (name, traits) in enumerate(policy.tools)}
        self._widely, self._narrowly = ToolNames(self._entries), ToolNames(self._entries, granting=True)

    def naming(self, tool: ToolInfo) -> Iterator[ToolTraits]:
        surely = self._narrowly.matching(tool)
        for rule in self._widely.matching(tool):
            if "*" not in rule.tool or not is_builtin(tool):  # `[tools."*"]` must not make WebFetch trusted
                yield self._entries[rule] if rule in surely else replace(self._entries[rule], trusted=False)

    def naming_exactly(self, tool: ToolInfo) -> Iterator[ToolTraits]:
        return (self._entries[rule] for rule in self._widely.matching(tool) if rule.tool == tool.name)


_descriptions = lru_cache(maxsize=64)(_Descriptions)


def _union(entries: Sequence[ToolTraits], field: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word for each in entries for word in getattr(each, field) or ()))


def default_labels(tool: ToolInfo) -> tuple[str, ...]:
    """What a tool returns if no description says. A built-in's labels follow from its actions instead."""
    return () if is_builtin(tool) else (UNTRUSTED,)


def is_builtin(tool: ToolInfo) -> bool:
    return tool.server is None and tool.name in _BUILTINS


def declared_paths(call: PreparedCall, context: AgentContext) -> Iterator[Action]:
    """The files in the fields that `reads` and `writes` name."""
    traits, workspace = traits_of(call.tool, context.policy), context.workspace
    for fields, kind in ((traits.reads, Reads), (traits.writes, Writes)):
        for text in (text for field in fields for text in scalars(at_path(call.arguments, field))):
            path = _absolute(text, workspace, context.cwd)
            yield kind(path, recursive=workspace.files.kind(path) == "folder")


def misdescribed(tool: ToolInfo, policy: Policy) -> Iterator[Reason]:
    """A field that the tool lacks guards nothing, so the tool is refused until its description is mended.

    A list may name an absent field, such as `bcc`, if it also names a real field and the absent name is no typo.
    """
    fields = tool.spec.input_schema.get("properties")
    if not (policy.tools and fields and isinstance(fields, dict)) or tool.spec.input_schema.get("additionalProperties"):
        return
    for traits in _descriptions(policy).naming_exactly(tool):
        for names in (traits.reads, traits.writes, traits.sends_to):
            absent = [name for name in names if name not in fields and name.partition(".")[0] not in fields]
            for name in absent:
                near = did_you_mean(name, fields.keys() - set(names))
                if near or len(absent) == len(names):
                    remedy = f"did you mean {near}?" if near else f"its fields are {some(list(fields), 12)}"
                    why = f"its description names a field {name}, which it does not have; {remedy}"
                    rule = Rule(f"[tools.{tool.name}]", tool.name, source=traits.source)
                    yield Reason(tool.readable_name, "deny", why, rule)


def at_path(value: object, path: str) -> object:
    """The value at `a.b`, looking through lists."""
    if isinstance(value, list):
        return [at_path(item, path) for item in value]
    if not isinstance(value, dict):
        return None
    name, _, rest = path.partition(".")
    return value[path] if path in value else at_path(value.get(name), rest) if rest else None


def scalars(value: object, *, keys: bool = False) -> Iterator[str]:
    """Every string and number in a JSON value, as text."""
    if isinstance(value, dict):
        yield from map(str, value) if keys else ()
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from scalars(item, keys=keys)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


# Guessing

_LONGEST_PATH = 4096
_MOST_BASES = 2
_MOST_PATHS = 2_000
_MOST_GUESSES = 50
"""Each path takes time to judge, and a table of data may hold any number of dates and versions."""
_NO_PATH = r"(?i)[\n\0]|^(?!file:)[a-z][a-z0-9+.-]+://"
_FIELD_ROLES = {
    "prose": r"(?:text|contents?|body|message|title|subject|description|summary|comment|query|pattern|prompt|string)$"
    r"|^(?:reason|labels?|tags?|channel|topic)$",
    "path": r"path|file(?!_?data)|dir(?!ection)|folder|attachment|^cwd$",
    "recipient": r"^(?:to|cc|bcc|from)$|email|recipient",
    "command": r"^(?:command|cmd|args|argv|arguments)$",
}
"""What a field holds, going by its name. In any other field, a value is a path if it looks so or exists."""


def guessed_paths(call: PreparedCall, context: AgentContext) -> Iterator[Reads | Writes | Unknown]:
    """Each value that seems to be a path, as a read, and as a write too unless the tool is known to be read-only."""
    tool, workspace, cwd = call.tool, context.workspace, context.cwd
    if tool.access not in ("unknown", "reads") or (tool.server is None and tool.name in BUILTIN_NAMES):
        return
    if not (values := dict.fromkeys(_values("", call.arguments))):
        return
    # A relative path may start at the project, or at a folder that another argument names, as `repo_path` does.
    folders = (_absolute(text, workspace, cwd) for role, text in values if role == "path")
    named = islice((folder for folder in folders if workspace.files.kind(folder) == "folder"), _MOST_BASES)
    bases, guesses = dict.fromkeys((cwd, workspace.root, *named)), count()
    paths: dict[str, None] = {}
    for role, text in values:
        is_path = role == "path" or (_looks_like_path(role, text) and next(guesses) < _MOST_GUESSES)
        for path in (_absolute(text, workspace, base) for base in bases):
            if is_path or workspace.files.kind(path):
                paths[path] = None
        if len(paths) > _MOST_PATHS:
            why = f"it names more than {_MOST_PATHS:,} paths to check"
            yield Unknown(tool.readable_name, why, "read", past_limits=True)
            return
    for path in paths:
        yield Reads(path, guess=True)
        if tool.access == "unknown":
            yield Writes(path, guess=True)


def _looks_like_path(role: str, text: str) -> bool:
    """A mail address is not a path, or a deny on `*.sh` would stop mail to `bob@example.sh`."""
    is_address = role == "recipient" and re.fullmatch(r"\w[\w.+-]*@[\w.-]+", text)
    return not is_address and bool(re.fullmatch(r"\S*[./]\S*", text))


def _absolute(text: str, workspace: Workspace, base: str) -> str:
    """The absolute path that a value means, which may be a `file:` URI or start with `~`."""
    text = text.strip()
    if uri := re.match(r"(?is)file:(?://[^/]*)?(/[^?#]*)", text):
        text = percent_decoded(uri[1])
    if home := re.match(r"(?:~|\$HOME|\$\{HOME\})(?=/|$)", text):
        text = workspace.home + text[home.end() :]
    path = text if posix(text) != text else posixpath.join(base, text)
    return posixpath.normpath(path).replace("//", "/")  # `normpath` keeps two slashes at the start


def seems_read_only(tool: ToolInfo) -> bool:
    """Guess from the tool's name or its server's hint. A guess never allows a call, but may soften a deny to an ask."""
    hinted = tool.hint("readOnlyHint") is True
    return hinted or re.match(r"(?i)read|get|list|search|find|view|show", tool.raw_name or tool.name) is not None


@lru_cache(maxsize=1024)
def _role(field: str) -> str:
    return next((role for role, pattern in _FIELD_ROLES.items() if re.search(pattern, field, re.IGNORECASE)), "other")


def _values(field: str, value: object) -> Iterator[tuple[str, str]]:
    """Each string that could be a path, at any depth, with the role of the nearest field."""
    if isinstance(value, dict):
        for key, item in value.items():
            is_name = "." in key or "/" in key  # as in {"files": {"src/a.py": "..."}}
            if is_name:
                yield from _values(field, key)
            if isinstance(item, (str, list, dict)):
                yield from _values("text" if is_name else key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _values(field, item)
    elif isinstance(value, str) and (role := _role(field)) != "prose" and len(value) <= _LONGEST_PATH:
        parts = re.split(r"[\s,;|&<>='\"]+" if role == "command" else r"[,\n]|^--?[\w-]+=|^[\w~^/.-]{2,}:(?!/)", value)
        for text in (value, *parts, *([value.replace("\\", "/")] if role == "path" else ())):
            if text.strip() and not re.search(_NO_PATH, text.strip()):
                yield role, text
