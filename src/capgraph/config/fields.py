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

    @property
    def level(self) -> Level:
        return "error" if self.guards else "warning"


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
        siblings = {other.rpartition(".")[2]: 0 for other in known if fold(other.rpartition(".")[0]) == fold(section)}
        meant = near_miss(key, siblings)
        return meant and section + dot + meant

    def read(self, table: Node, file: ConfigFile, prefix: str = "") -> Iterator[Setting]:
        seen, strays = set(), 0
        for key, node in table.entries:
            path = prefix + key
            folded = fold(path)
            field, is_section = self._by_path.get(folded), folded in self._folded_sections
            if folded in seen and (field or is_section):
                outcome = "the last one counts" if field and not field.each else "both are read"
                file.report("warning", f"`{path}` is given twice; {outcome}", node.line, "join the two")
            seen.add(folded)
            if is_section and node.is_table:
                yield from self.read(node, file, f"{path}.")
            elif field:
                yield from read_field(field, path, node, file)
            elif is_section and node.value not in (None, []):
                file.report("error", f"`{path}` must be a table", node.line, self._keys_beside(f"{path}."))
            elif not is_section and folded not in self._foreign and not key.startswith(("$", "_", "//", "#")):
                if (strays := strays + 1) > MAX_STRAYS:
                    file.report("error", f"over the limit of {MAX_STRAYS} unknown keys", node.line, "remove them")
                    return
                self._report_stray(path, node, file)

    def _report_stray(self, path: str, node: Node, file: ConfigFile) -> None:
        if meant := self.misspelt(path):
            field = self.field(meant)
            level = field.level if field and not self._strict else "error"
            file.report(level, f"unknown key `{path}`", node.line, f"did you mean `{meant}`?")
        elif home := self.belongs(path, file):
            level = home.level if home.each or home.sticky or file.is_toml else "warning"
            file.report(level, f"`{path}` means nothing here", node.line, f"move it to `{home.key}`")
        elif self._strict and (remedy := _lost_restriction(path, node, self._keys_beside(path), anywhere=file.is_toml)):
            file.report("error", f"unknown key `{path}`, so it would restrict nothing", node.line, remedy)
        else:
            level = "warning" if "." in path else self._unknown
            remedy = self._keys_beside(path) if file.is_toml else "remove it, unless another tool reads it"
            file.report(level, f"unknown key `{path}` is ignored", node.line, remedy)

    def _keys_beside(self, path: str) -> str:
        """A remedy for whoever guessed a key: those of its table, or of the nearest one above that has any."""
        section = path.rpartition(".")[0]
        prefix = f"{section}." if section else ""
        paths = (field.key for field in self.fields if not field.managed_only and field.key.islower())
        keys = dict.fromkeys(key[len(prefix) :].partition(".")[0] for key in paths if key.startswith(prefix))
        if not keys:
            return self._keys_beside(section)
        return f"the keys {f'of [{section}]' if section else 'here'} are {', '.join(keys)}"

    def belongs(self, path: str, file: ConfigFile) -> Field | None:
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
    parts = {"entry": node.entries, "item": [("", item) for item in node.items], None: [("", node)]}[field.each]
    for name, part in parts:
        try:  # not `file.reporting`, which costs as much as reading a rule
            value = None if part.value is None else field.read(part, file)
        except Malformed as fault:
            file.report(field.level, f"`{path}{name and f'.{name}'}`: {fault}", fault.line, fault.remedy)
            continue
        if value is not None:
            yield Setting(field, value, part, file, name)


def _lost_restriction(path: str, node: Node, keys: str, *, anywhere: bool) -> str | None:
    """If an unknown key holds what looks like a list of things to refuse, how to say that."""
    section, _, key = path.rpartition(".")
    if not (section or anywhere):
        return None
    listed = [(key, node), *node.entries]
    found = [(name, part) for name, part in listed if FORBIDDING.search(fold(name)) and _is_list(part, name != key)]
    if not found:
        return None
    name, part = found[0]
    if fold(section) not in ("", "permissions"):
        return keys
    verdict, pattern = "ask" if fold(name).startswith(("ask", "confirm")) else "deny", part.items[0].value
    tools = {"write": "Edit", "edit": "Edit", "read": "Read", "files": "Read", "bash": "Bash", "shell": "Bash"}
    if name != key and fold(key) in tools and isinstance(pattern, str):
        return f'write it as the rule "{tools[fold(key)]}({pattern})" in permissions.{verdict}'
    return f"write its rules in permissions.{verdict}"


def _is_list(node: Node, or_text: bool) -> bool:
    return bool(node.value) and isinstance(node.value, list | tuple | str if or_text else list | tuple)
