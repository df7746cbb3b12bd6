"""Reading a tree against a struct's declarations, into settings that each know where they came from."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin

from msgspec import NODEFAULT, Meta, Struct, ValidationError, convert, structs
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.files import ConfigFile
from capgraph.config.readers import Reader
from capgraph.config.spelling import fold, near_miss
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.diagnostics import Level, Source
from capgraph.core.keys import Key, loosens
from capgraph.core.rules import Mode

S = TypeVar("S", bound=Struct)

MAX_UNKNOWN_KEYS = 200

_COMMENT_KEYS = ("$", "_", "//", "#")
"""How keys such as `$schema` and `_comment` start."""
_TOOLS_BY_KEY = {"write": "Edit", "edit": "Edit", "read": "Read", "files": "Read", "bash": "Bash", "shell": "Bash"}

FORBIDDING = re.compile(
    r"den(y|ie)|disallow|forbid|block|blacklist|exclude|reject|prohibit|restrict|banned|^bans?$|^never|^ask|confirm"
)
"""A folded key with one of these in it is meant to take something away."""


_BY_TYPE: Mapping[Any, Reader] = {
    bool: readers.boolean,
    int: readers.count,
    float: readers.number,
    str: readers.word,
    Any: readers.anything,
    Node: readers.subtree,
    Mode: readers.mode,
    frozenset[str]: lambda node, file: frozenset(readers.names(node, file)),
}


class Field(Struct, frozen=True):
    """One declared setting, ready to be read."""

    key: str
    """Its full path in a file."""
    read: Reader
    declared: Key = Key("")
    attributes: tuple[str, ...] = ()
    """The way to its value, from the struct that the schema was made of."""
    default: Any = None
    type: Any = Any
    """The type of one value. For a list or a table, that is the type of an item or an entry."""
    each: Literal["item", "entry"] | None = None
    """Each item of its list, or entry of its table, is a setting of its own, and those of all files add up."""
    closed: bool = False
    """Its table admits no unknown key."""

    @property
    def guards(self) -> bool:
        """To ignore it could allow more, so a fault in it is an error."""
        if self.closed or self.declared.strict is not None:
            return self.closed or bool(self.declared.strict)
        only_grants = self.each and self.declared.looser == "more"
        return not only_grants and self.declared.looser not in ("never", "changed")

    @property
    def level(self) -> Level:
        return "error" if self.guards else "warning"

    @property
    def spellings(self) -> list[str]:
        return [self.key, *self.declared.also.split(), *self.declared.formerly.split()]

    @property
    def when_repeated(self) -> str:
        return "both are read" if self.each else "the last one counts"

    def of(self, settings: object) -> Any:
        return reduce(getattr, self.attributes, settings)

    def loosened_by(self, value: Any, current: Any) -> bool:
        """Whether a value in one file allows more than what the files below it gave."""
        old, new = ((), (value,)) if self.each else (current, value)
        return loosens(self.declared.looser, old, new)


def declared_fields(
    cls: type[Struct], named: Mapping[str, Reader], prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[Field]:
    """The settings that a struct declares, with those of its tables."""
    for member in structs.fields(cls):
        hint, *notes = get_args(member.type) if get_origin(member.type) is Annotated else (member.type,)
        if not notes or not isinstance(declared := notes.pop(), Key):
            continue
        key, attributes = prefix + (declared.name or member.name), (*above, member.name)
        default = member.default if member.default_factory is NODEFAULT else member.default_factory()
        if isinstance(default, Struct):
            inner = declared_fields(hint, named, f"{key}.", attributes)
            yield from (replace(field, closed=True) for field in inner) if declared.strict else inner
            continue
        each, item = _container(_required(hint))
        read = named[declared.read] if isinstance(declared.read, str) else declared.read
        read = _bounded(read or _reader(item, named), item, notes)
        if each and declared.replaces:
            read = _whole(read, each)
            each, item = None, hint
        yield Field(key, read, declared, attributes, default, item, each)


def build(cls: type[S], values: Iterable[tuple[Field, Any]], **more: Any) -> S:
    """The struct with these values, and its defaults for the rest."""
    given, nested = dict(more), []
    for field, value in values:
        if len(field.attributes) == 1:
            given[field.attributes[0]] = value
        else:
            nested.append((field.attributes, value))
    return reduce(lambda built, entry: _with(built, *entry), nested, cls(**given))


def _with(struct: S, attributes: tuple[str, ...], value: Any) -> S:
    name, below = attributes[0], attributes[1:]
    return replace(struct, **{name: _with(getattr(struct, name), below, value) if below else value})


def _required(hint: Any) -> Any:
    is_optional = get_origin(hint) in (Union, UnionType) and NoneType in get_args(hint)
    return get_args(hint)[0] if is_optional else hint


def _container(hint: Any) -> tuple[Literal["item", "entry"] | None, Any]:
    if get_origin(hint) is tuple:
        return "item", get_args(hint)[0]
    return ("entry", get_args(hint)[1]) if get_origin(hint) is Mapping else (None, hint)


def _reader(hint: Any, named: Mapping[str, Reader]) -> Reader:
    if hint in _BY_TYPE:
        return _BY_TYPE[hint]
    if get_origin(hint) is Annotated:
        inner, *notes = get_args(hint)
        return _bounded(_reader(inner, named), inner, notes)
    if get_origin(hint) is Literal:
        return readers.one_of(*get_args(hint))
    each, item = _container(hint)
    return _whole(_reader(item, named), each) if each else _record(hint, named)


def _bounded(read: Reader, hint: Any, notes: list[Meta]) -> Reader:
    def read_bounded(node: Node, file: ConfigFile) -> Any:
        try:
            return convert(read(node, file), Annotated[hint, *notes])
        except ValidationError as error:
            raise Malformed(str(error), node.line, "correct the value") from None

    return read_bounded if notes else read


def _whole(read: Reader, each: str) -> Reader:
    """Reads a list or a table as one value."""

    def read_whole(node: Node, file: ConfigFile) -> Any:
        if each == "item":
            return tuple(value for item in node.items if (value := read(item, file)) is not None)
        readers.table(node, file)
        return {name: value for name, entry in node.entries if (value := read(entry, file)) is not None}

    return read_whole


def _record(cls: type[Struct], named: Mapping[str, Reader]) -> Reader:
    """Reads a table into a struct. Any fault voids all of it, since half a rule may mean something else."""

    @cache
    def schema_of_record() -> Schema:
        return Schema((replace(field, closed=True) for field in declared_fields(cls, named)), unknown="error")

    def read_record(node: Node, file: ConfigFile) -> Struct:
        readers.table(node, file)
        schema, own = schema_of_record(), replace(file, diagnostics=[])
        values = {key: (found[0].field, combined(found)) for key, found in by_key(schema.read(node, own)).items()}
        for found in own.diagnostics:
            if found.level == "error":
                raise Malformed(found.message, found.source.line if found.source else node.line, found.remedy)
        file.diagnostics.extend(own.diagnostics)
        for field in schema.fields:
            if field.default is NODEFAULT and field.key not in values:
                raise Malformed(f"`{field.key}` is missing", node.line, f"add it. {field.declared.help}")
        try:
            source = {"source": file.at(node.line)} if "source" in cls.__struct_fields__ else {}
            return build(cls, values.values(), **source)
        except ValueError as error:
            raise Malformed(str(error), node.line, schema.keys_beside("")) from None

    return read_record


class Setting(Struct, frozen=True):
    field: Field
    value: Any
    node: Node
    file: ConfigFile
    name: str = ""
    """The key of its entry, for a field that is a table of names."""
    written: str = ""
    """The path that led to it."""

    @property
    def source(self) -> Source:
        return self.file.at(self.node.line)


def by_key(settings: Iterable[Setting]) -> dict[str, list[Setting]]:
    grouped: dict[str, list[Setting]] = {}
    for setting in settings:
        grouped.setdefault(setting.field.key, []).append(setting)
    return grouped


def combined(settings: list[Setting]) -> Any:
    """The value of one field's settings, lowest precedence first: lists add up, tables merge, the last scalar wins."""
    match settings[0].field.each:
        case "item":
            return tuple(setting.value for setting in settings)
        case "entry":
            return {setting.name: setting.value for setting in settings}
    return settings[-1].value


class Schema:
    """The fields of one kind of table.

    `foreign` holds the keys of other products, which are passed over. In a `strict` table any misspelt key is an
    error; elsewhere only one that guards. `unknown` is the level for a key that resembles nothing.
    """

    def __init__(
        self, fields: Iterable[Field], *, foreign: str = "", strict: bool = False, unknown: Level = "note"
    ) -> None:
        self.fields = tuple(fields)
        self._spelt = {path: field for field in self.fields for path in field.spellings}
        self._by_path = {fold(path): field for path, field in self._spelt.items()}
        self._sections = {path[:at] for path in self._spelt for at, letter in enumerate(path) if letter == "."}
        self._folded_sections = set(map(fold, self._sections))
        self._closed = {fold(field.key.rpartition(".")[0]) for field in self.fields if field.closed}
        self._foreign = set(map(fold, foreign.split()))
        self._strict = strict
        self._unknown = unknown

    @classmethod
    def of(cls, struct: type[Struct], *, foreign: str = "") -> Self:
        return cls(declared_fields(struct, {"joined": readers.joined}), foreign=foreign)

    def __getitem__(self, key: str) -> Field:
        return self._spelt[key]

    def field(self, path: str) -> Field | None:
        return self._by_path.get(fold(path))

    def changes(self, before: object, after: object) -> Iterator[tuple[Field, Any, Any]]:
        """Each setting in which two structs differ, with its old and its new value."""
        for field in self.fields:
            if (old := field.of(before)) != (new := field.of(after)):
                yield field, old, new

    def misspelt(self, path: str) -> str | None:
        """The path that was probably meant."""
        section, dot, key = path.rpartition(".")
        known = (*self._spelt, *sorted(self._sections))
        siblings = [name for table, _, name in (each.rpartition(".") for each in known) if fold(table) == fold(section)]
        meant = near_miss(key, siblings)
        return meant and section + dot + meant

    def read(self, table: Node, file: ConfigFile, prefix: str = "") -> Iterator[Setting]:
        seen, unknown = set(), 0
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
                file.report("error", f"`{path}` must be a table", node.line, self.keys_beside(f"{path}."))
            elif not is_section and folded not in self._foreign and not key.startswith(_COMMENT_KEYS):
                unknown += 1
                if unknown > MAX_UNKNOWN_KEYS:
                    file.report("error", f"over the limit of {MAX_UNKNOWN_KEYS} unknown keys", node.line, "remove them")
                    return
                self._report_unknown(path, node, file)

    def _report_unknown(self, path: str, node: Node, file: ConfigFile) -> None:
        if meant := self.misspelt(path):
            field = self.field(meant)
            level = field.level if field and not self._strict else "error"
            file.report(level, f"unknown key `{path}`", node.line, f"did you mean `{meant}`?")
        elif fold(path.rpartition(".")[0]) in self._closed:
            file.report("error", f"unknown key `{path}`", node.line, self.keys_beside(path))
        elif home := self.home_of(path, file):
            level = home.level if home.each or home.declared.sticky or file.is_toml else "warning"
            file.report(level, f"`{path}` means nothing here", node.line, f"move it to `{home.key}`")
        elif self._strict and (remedy := self._lost_restriction(path, node, file)):
            file.report("error", f"unknown key `{path}`, so it would restrict nothing", node.line, remedy)
        else:
            level = "warning" if "." in path else self._unknown
            remedy = self.keys_beside(path) if file.is_toml else "remove it, unless another tool reads it"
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
        return remedy if fold(section) in ("", "permissions") else self.keys_beside(path)

    def keys_beside(self, path: str) -> str:
        """The remedy for an unknown key: list the keys of its table, or of the nearest table above that has any."""
        section = path.rpartition(".")[0].lower()
        prefix = f"{section}." if section else ""
        paths = (field.key for field in self.fields if field.attributes and not field.declared.managed_only)
        keys = dict.fromkeys(key[len(prefix) :].partition(".")[0] for key in paths if key.startswith(prefix))
        if section and not keys:
            return self.keys_beside(section)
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
    if field.declared.managed_only and file.scope != "managed":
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
            yield Setting(field, value, part, file, name, path)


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
