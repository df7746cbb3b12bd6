"""Reading a tree against a table of fields, into settings that each know where they came from."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from capgraph.config.files import ConfigFile
from capgraph.config.spelling import fold, near_miss
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.diagnostics import Level, Source

Reader = Callable[[Node, ConfigFile], Any]
"""Gives the value of a node, or None to leave it out. Raises `Malformed`."""

MAX_STRAYS = 200

_COMMENT_KEYS = ("$", "_", "//", "#")
"""How keys such as `$schema` and `_comment` start."""
_TOOLS_BY_KEY = {"write": "Edit", "edit": "Edit", "read": "Read", "files": "Read", "bash": "Bash", "shell": "Bash"}

FORBIDDING = re.compile(
    r"den(y|ie)|disallow|forbid|block|blacklist|exclude|reject|prohibit|restrict|banned|^bans?$|^never|^ask|confirm"
)
"""A folded key with one of these in it is meant to take something away."""


class Field(Struct, frozen=True):
    key: str
    read: Reader
    also: str = ""
    """Other paths that lead to it, apart by spaces. Case, `_` and `-` never matter."""
    each: Literal["item", "entry"] | None = None
    """Each item of its list, or entry of its table, is a setting of its own, and those of all files add up."""
    guards: bool = False
    """To ignore it could allow more, so a fault in it is an error."""
    loosens: Callable[[Any, Any], bool] | None = None
    """Whether a value allows more than the one in force. If so, a project needs trust to set it."""
    sticky: bool = False
    """Once true, no file can make it false."""
    managed_only: bool = False
    suggested: bool = True
    """It is listed to whoever guessed a key of its table."""

    @property
    def level(self) -> Level:
        return "error" if self.guards else "warning"

    @property
    def when_repeated(self) -> str:
        return "both are read" if self.each else "the last one counts"


class Setting(Struct, frozen=True):
    field: Field
    value: Any
    node: Node
    file: ConfigFile
    name: str = ""
    """The key of its entry, for a field that is a table of names."""

    @property
    def source(self) -> Source:
        return self.file.at(self.node.line)


class Schema:
    """The fields of one kind of table.

    `foreign` holds the keys of other products, which are passed over. In a `strict` table any misspelt key is an
    error; elsewhere only one that guards. `unknown` is the level for a key that resembles nothing.
    """

    def __init__(
        self, fields: Iterable[Field], *, foreign: str = "", strict: bool = False, unknown: Level = "note"
    ) -> None:
        self.fields = tuple(fields)
        self._spelt = {path: field for field in self.fields for path in (field.key, *field.also.split())}
        self._by_path = {fold(path): field for path, field in self._spelt.items()}
        self._sections = {path[:at] for path in self._spelt for at, letter in enumerate(path) if letter == "."}
        self._folded_sections = set(map(fold, self._sections))
        self._foreign = set(map(fold, foreign.split()))
        self._strict = strict
        self._unknown = unknown

    def field(self, path: str) -> Field | None:
        return self._by_path.get(fold(path))

    def misspelt(self, path: str) -> str | None:
        """The path that was probably meant."""
        section, dot, key = path.rpartition(".")
        known = (*self._spelt, *sorted(self._sections))
        siblings = [name for table, _, name in (each.rpartition(".") for each in known) if fold(table) == fold(section)]
        meant = near_miss(key, siblings)
        return meant and section + dot + meant

    def read(self, table: Node, file: ConfigFile, prefix: str = "") -> Iterator[Setting]:
        seen, strays = set(), 0
        for key, node in table.entries:
            path = prefix + key
            folded = fold(path)
            field, is_section = self._by_path.get(folded), folded in self._folded_sections
            if folded in seen and (field or is_section):
                outcome = field.when_repeated if field else "both are read"
                file.report("warning", f"`{path}` is given twice; {outcome}", node.line, "join the two")
            seen.add(folded)
            if is_section and node.is_table:
                yield from self.read(node, file, f"{path}.")
            elif field:
                yield from read_field(field, path, node, file)
            elif is_section and node.value not in (None, []):
                file.report("error", f"`{path}` must be a table", node.line, self._keys_beside(f"{path}."))
            elif not is_section and folded not in self._foreign and not key.startswith(_COMMENT_KEYS):
                strays += 1
                if strays > MAX_STRAYS:
                    file.report("error", f"over the limit of {MAX_STRAYS} unknown keys", node.line, "remove them")
                    return
                self._report_stray(path, node, file)

    def _report_stray(self, path: str, node: Node, file: ConfigFile) -> None:
        if meant := self.misspelt(path):
            field = self.field(meant)
            level = field.level if field and not self._strict else "error"
            file.report(level, f"unknown key `{path}`", node.line, f"did you mean `{meant}`?")
        elif home := self.home_of(path, file):
            level = home.level if home.each or home.sticky or file.is_toml else "warning"
            file.report(level, f"`{path}` means nothing here", node.line, f"move it to `{home.key}`")
        elif self._strict and (remedy := self._lost_restriction(path, node, file)):
            file.report("error", f"unknown key `{path}`, so it would restrict nothing", node.line, remedy)
        else:
            level = "warning" if "." in path else self._unknown
            remedy = self._keys_beside(path) if file.is_toml else "remove it, unless another tool reads it"
            file.report(level, f"unknown key `{path}` is ignored", node.line, remedy)

    def _lost_restriction(self, path: str, node: Node, file: ConfigFile) -> str | None:
        """If an unknown key holds what looks like a list of things to refuse, how to say that."""
        section, _, key = path.rpartition(".")
        if not section and not file.is_toml:  # the top of a JSON file is shared with other products
            return None
        if _forbids(key, node) and not isinstance(node.value, str):
            remedy = f"write its rules in permissions.{_verdict_of(key)}"
        elif inner := next((entry for entry in node.entries if _forbids(*entry)), None):
            remedy = _as_rule(key, *inner)
        else:
            return None
        return remedy if fold(section) in ("", "permissions") else self._keys_beside(path)

    def _keys_beside(self, path: str) -> str:
        """A remedy for whoever guessed a key: those of its table, or of the nearest one above that has any."""
        section = path.rpartition(".")[0].lower()
        prefix = f"{section}." if section else ""
        paths = (field.key for field in self.fields if field.suggested and not field.managed_only)
        keys = dict.fromkeys(key[len(prefix) :].partition(".")[0] for key in paths if key.startswith(prefix))
        if not keys:
            return self._keys_beside(section)
        where = f"of [{section}]" if section else "here"
        return f"the keys {where} are {', '.join(keys)}"

    def home_of(self, path: str, file: ConfigFile) -> Field | None:
        """The field that a key in the wrong table was meant for."""
        key = fold(path.rpartition(".")[2])
        if key in ("enabled", "disabled", "files", "mode", "name", "id"):  # too common to say anything
            return None
        homes = (field for other, field in self._by_path.items() if other.rpartition(".")[2] == key)
        return next((field for field in homes if field.guards or field.each or file.is_toml), None)


def read_field(field: Field, path: str, node: Node, file: ConfigFile) -> Iterator[Setting]:
    if field.managed_only and file.scope != "managed":
        file.report("warning", f"`{path}` counts only in managed settings", node.line, "move it there, or remove it")
        return
    if field.each == "entry" and not node.is_table and node.value not in (None, []):
        file.report(field.level, f"`{path}` must be a table of names", node.line, "give each entry a name as its key")
        return
    for name, part in _parts(field, node):
        try:  # not `file.reporting`, which costs as much as reading a rule
            value = None if part.value is None else field.read(part, file)
        except Malformed as fault:
            where = f"{path}.{name}" if name else path
            file.report(field.level, f"`{where}`: {fault}", fault.line, fault.remedy)
            continue
        if value is not None:
            yield Setting(field, value, part, file, name)


def _parts(field: Field, node: Node) -> Iterable[tuple[str, Node]]:
    """Each value that is a setting of its own, with its name if it has one."""
    if field.each == "entry":
        return node.entries
    return [("", item) for item in node.items] if field.each == "item" else [("", node)]


def _forbids(key: str, node: Node) -> bool:
    return bool(FORBIDDING.search(fold(key)) and node.value and isinstance(node.value, list | tuple | str))


def _verdict_of(key: str) -> str:
    return "ask" if fold(key).startswith(("ask", "confirm")) else "deny"


def _as_rule(kind: str, key: str, patterns: Node) -> str:
    """The remedy for such as `"write": {"deny": ["*.db"]}`."""
    tool, pattern = _TOOLS_BY_KEY.get(fold(kind)), patterns.items[0].value
    if tool and isinstance(pattern, str):
        return f'write it as the rule "{tool}({pattern})" in permissions.{_verdict_of(key)}'
    return f"write its rules in permissions.{_verdict_of(key)}"
