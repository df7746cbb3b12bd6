"""Reading a file's tree by the declarations of a struct (see `core.keys`).

A `Schema` turns each declaration into a `Field`. Its `read` matches a table's keys to fields, and yields a
`Setting` for each value, with its file and line. `build` makes the struct from the settings of any number of files.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial, reduce
from itertools import chain, repeat
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from msgspec import NODEFAULT, Meta, Struct, ValidationError, convert, structs
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.files import ConfigFile
from capgraph.config.readers import Reader
from capgraph.config.spelling import COMMENT_KEYS, fold, near_miss
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.diagnostics import Level, Source
from capgraph.core.keys import Key
from capgraph.core.rules import Mode

S = TypeVar("S", bound=Struct)

MAX_UNKNOWN_KEYS = 200

_TOOLS_BY_KEY = {"write": "Edit", "edit": "Edit", "read": "Read", "files": "Read", "bash": "Bash", "shell": "Bash"}

FORBIDDING = (
    r"den(y|ie)|disallow|forbid|block|blacklist|exclude|reject|prohibit|restrict|banned|^bans?$|^never|^ask|confirm"
)
"""A pattern for folded keys that are meant to take something away."""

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
    """The setting's full path in a file, such as `sandbox.enabled`."""
    read: Reader
    declared: Key = Key("")
    attributes: tuple[str, ...] = ()
    """The attribute path to its value in the declaring struct. Empty for a setting that no struct holds."""
    default: Any = None
    type: Any = Any
    """The type of one value: for a list or a table of names, the type of an item or an entry."""
    each: Literal["item", "entry"] | None = None
    """Set for a list or table that files add to. Each item or entry is then a `Setting` of its own."""
    closed: bool = False
    """Every fault in the field's table is an error, an unknown key included."""

    @property
    def level(self) -> Level:
        """A fault is an error if ignoring the value could allow more."""
        declared = self.declared
        if self.closed or declared.strict is not None:
            return "error" if self.closed or declared.strict else "warning"
        only_grants = self.each and declared.looser == "more"
        return "warning" if only_grants or declared.looser in ("never", "changed") else "error"

    @property
    def spellings(self) -> list[str]:
        return [self.key, *self.declared.also.split(), *self.declared.formerly.split()]

    @property
    def when_repeated(self) -> str:
        return "both are read" if self.each else "the last one counts"

    def settings(self, written: str, node: Node, file: ConfigFile) -> Iterator["Setting"]:
        """Read the value that a file gives at the path `written`. Each faulty item is reported and skipped."""
        if self.declared.managed_only and file.scope != "managed":
            remedy = "move it there, or remove it"
            file.report("warning", f"`{written}` counts only in managed settings", node.line, remedy)
            return
        if self.each == "entry" and not node.is_table and node.value not in (None, []):
            remedy = "give each entry a name as its key"
            file.report(self.level, f"`{written}` must be a table of names", node.line, remedy)
            return
        unnamed = node.items if self.each else [node]
        for name, part in node.entries if self.each == "entry" else zip(repeat(""), unnamed):
            try:  # not `file.reporting`, which costs as much as reading a rule
                if part.value is not None and (value := self.read(part, file)) is not None:
                    yield Setting(self, value, part, file, name, written)
            except Malformed as fault:
                where = f"{written}.{name}" if name else written
                file.report(self.level, f"`{where}`: {fault}", fault.line, fault.remedy)


class Setting(Struct, frozen=True):
    """One value that one file gives to a field."""

    field: Field
    value: Any
    node: Node
    file: ConfigFile
    name: str = ""
    """The entry's key, if the field is a table of names."""
    written: str = ""
    """The field's path as the file spells it."""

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


def build(cls: type[S], settings: Iterable[Setting], **more: Any) -> S:
    """The declaring struct with these settings, and its defaults for the rest. `more` takes the place of defaults."""
    values = [(same[0].field.attributes, combined(same)) for same in by_key(settings).values()]
    built = cls(**more | {attributes[0]: value for attributes, value in values if len(attributes) == 1})
    for attributes, value in values:
        if len(attributes) > 1:
            built = _with(built, attributes, value)
    return built


def _with(struct: S, attributes: tuple[str, ...], value: Any) -> S:
    name, below = attributes[0], attributes[1:]
    return replace(struct, **{name: _with(getattr(struct, name), below, value) if below else value})


class Schema:
    """The fields of one kind of table: those that `structs` declare and `only` accepts, and the `extra` ones.

    `foreign` lists other products' keys, which are skipped silently. `unknown` is the diagnostic level for a key that
    resembles no field. A misspelt key has the level of the intended field, or is an error if the schema is `strict`.
    If it is `closed`, every fault is an error. The indexes are built on first use, since a load needs few schemas.
    """

    def __init__(
        self,
        *structs: type[Struct],
        extra: Sequence[Field] = (),
        only: Callable[[Field], bool] | None = None,
        foreign: str = "",
        strict: bool = False,
        closed: bool = False,
        unknown: Level = "note",
    ) -> None:
        self._structs, self._extra, self._only, self._closed = structs, extra, only, closed
        self._foreign, self._strict, self._unknown = foreign, strict, unknown

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        declared = (_declared_fields(struct, self._closed) for struct in self._structs)
        return tuple(filter(self._only, chain(*declared, self._extra)))

    @cached_property
    def _by_path(self) -> dict[str, Field]:
        return {fold(path): field for field in self.fields for path in field.spellings}

    @cached_property
    def _ignored(self) -> set[str]:
        return set(map(fold, self._foreign.split()))

    @cached_property
    def _sections(self) -> set[str]:
        """The folded path of each table that holds fields."""
        return _sections_of(self._by_path)

    def __getitem__(self, path: str) -> Field:
        return self._by_path[fold(path)]

    def field(self, path: str) -> Field | None:
        return self._by_path.get(fold(path))

    def changes(self, before: object, after: object) -> Iterator[tuple[Field, Any, Any]]:
        """Each setting in which two structs differ, with its old and its new value."""
        for field in self.fields:
            old, new = (reduce(getattr, field.attributes, side) for side in (before, after))
            if old != new:
                yield field, old, new

    def read(self, table: Node, file: ConfigFile, prefix: str = "") -> Iterator[Setting]:
        seen, unknown = set(), 0
        for key, node in table.entries:
            path = prefix + key
            folded = fold(path)
            field, is_section = self._by_path.get(folded), folded in self._sections
            if folded in seen and (field or is_section):
                outcome = field.when_repeated if field else "both are read"
                file.report("warning", f"`{path}` is given twice; {outcome}", node.line, "join the two")
            seen.add(folded)
            if is_section and node.is_table:
                yield from self.read(node, file, f"{path}.")
            elif field:
                yield from field.settings(path, node, file)
            elif is_section and node.value not in (None, []):
                file.report("error", f"`{path}` must be a table", node.line, self.keys_beside(f"{path}."))
            elif not (is_section or key.startswith(COMMENT_KEYS) or folded in self._ignored):
                unknown += 1
                if unknown > MAX_UNKNOWN_KEYS:
                    file.report("error", f"over the limit of {MAX_UNKNOWN_KEYS} unknown keys", node.line, "remove them")
                    return
                self._report_unknown(path, node, file)

    def _report_unknown(self, path: str, node: Node, file: ConfigFile) -> None:
        section = _section_of(path)
        if meant := self.misspelt(path):
            field = self.field(meant)
            level = field.level if field and not self._strict else "error"
            file.report(level, f"unknown key `{path}`", node.line, f"did you mean `{meant}`?")
        elif any(field.closed and fold(_section_of(field.key)) == fold(section) for field in self.fields):
            file.report("error", f"unknown key `{path}`", node.line, self.keys_beside(path))
        elif home := self.misplaced(path, file):
            level = home.level if home.each or home.declared.sticky or file.is_toml else "warning"
            file.report(level, f"`{path}` means nothing here", node.line, f"move it to `{home.key}`")
        elif self._strict and (remedy := _as_restriction(path, node, file)):
            remedy = remedy if fold(section) in ("", "permissions") else self.keys_beside(path)
            file.report("error", f"unknown key `{path}`, so it would restrict nothing", node.line, remedy)
        else:
            remedy = self.keys_beside(path) if file.is_toml else "remove it, unless another tool reads it"
            file.report(
                "warning" if "." in path else self._unknown, f"unknown key `{path}` is ignored", node.line, remedy
            )

    def misspelt(self, path: str) -> str | None:
        """The path in the same table that an unknown path is a typo for."""
        section, dot, key = path.rpartition(".")
        spelt = [spelling for field in self.fields for spelling in field.spellings]
        known = (each.rpartition(".") for each in (*spelt, *sorted(_sections_of(spelt))))
        meant = near_miss(key, [name for table, _, name in known if fold(table) == fold(section)])
        return meant and section + dot + meant

    def misplaced(self, path: str, file: ConfigFile) -> Field | None:
        """The field of another table that has this key."""
        key = fold(path.rpartition(".")[2])
        if key in ("enabled", "disabled", "files", "mode", "name", "id"):  # too common to say anything
            return None
        homes = (field for other, field in self._by_path.items() if other.rpartition(".")[2] == key)
        return next((field for field in homes if field.level == "error" or field.each or file.is_toml), None)

    def keys_beside(self, path: str) -> str:
        """The remedy for an unknown key: list the keys of its table, or of the nearest table above that has any."""
        section = _section_of(path).lower()
        prefix = f"{section}." if section else ""
        paths = (field.key for field in self.fields if field.attributes and not field.declared.managed_only)
        keys = dict.fromkeys(key[len(prefix) :].partition(".")[0] for key in paths if key.startswith(prefix))
        if section and not keys:
            return self.keys_beside(section)
        where = f"of [{section}]" if section else "here"
        return f"the keys {where} are {', '.join(keys)}"


def _section_of(path: str) -> str:
    return path.rpartition(".")[0]


def _sections_of(paths: Iterable[str]) -> set[str]:
    tables = set(map(_section_of, paths)) - {""}
    return tables | _sections_of(tables) if tables else tables


def _as_restriction(path: str, node: Node, file: ConfigFile) -> str | None:
    """If an unknown key looks like a list of things to refuse, the remedy that says how to write it as rules."""
    section, _, key = path.rpartition(".")
    if not section and not file.is_toml:  # the top of a JSON file is shared with other products
        return None
    if _forbids(key, node) and not isinstance(node.value, str):
        return f"write its rules in {_list_for(key)}"
    for inner, patterns in node.entries:
        if _forbids(inner, patterns):  # such as "write": {"deny": ["*.db"]}
            tool, pattern = _TOOLS_BY_KEY.get(fold(key)), patterns.items[0].value
            what = f'it as the rule "{tool}({pattern})"' if tool and isinstance(pattern, str) else "its rules"
            return f"write {what} in {_list_for(inner)}"
    return None


def _forbids(key: str, node: Node) -> bool:
    return bool(re.search(FORBIDDING, fold(key)) and node.value and isinstance(node.value, list | tuple | str))


def _list_for(key: str) -> str:
    return "permissions.ask" if fold(key).startswith(("ask", "confirm")) else "permissions.deny"


@cache
def _declared_fields(cls: type[Struct], closed: bool, prefix: str = "", above: tuple[str, ...] = ()) -> list[Field]:
    """The settings that a struct declares, with those of the tables in it."""
    fields = []
    for member in structs.fields(cls):
        hint, *notes = get_args(member.type) if get_origin(member.type) is Annotated else (member.type,)
        if not notes or not isinstance(declared := notes.pop(), Key):
            continue
        key, attributes = prefix + (declared.name or member.name), (*above, member.name)
        default = member.default if member.default_factory is NODEFAULT else member.default_factory()
        if isinstance(default, Struct):
            fields += _declared_fields(hint, closed or bool(declared.strict), f"{key}.", attributes)
            continue
        each, item = _container(_without_none(hint))
        read = getattr(readers, declared.read) if isinstance(declared.read, str) else declared.read
        read = _bounded(read or _reader(item), item, notes)
        if each and declared.replaces:
            read, each, item = _whole(read, each), None, hint
        fields.append(Field(key, read, declared, attributes, default, item, each, closed))
    return fields


def _without_none(hint: Any) -> Any:
    is_optional = get_origin(hint) in (Union, UnionType) and NoneType in get_args(hint)
    return get_args(hint)[0] if is_optional else hint


def _container(hint: Any) -> tuple[Literal["item", "entry"] | None, Any]:
    if get_origin(hint) is tuple:
        return "item", get_args(hint)[0]
    return ("entry", get_args(hint)[1]) if get_origin(hint) is Mapping else (None, hint)


def _reader(hint: Any) -> Reader:
    if hint in _BY_TYPE:
        return _BY_TYPE[hint]
    if get_origin(hint) is Annotated:
        inner, *notes = get_args(hint)
        return _bounded(_reader(inner), inner, notes)
    if get_origin(hint) is Literal:
        return readers.one_of(*get_args(hint))
    each, item = _container(hint)
    return _whole(_reader(item), each) if each else partial(_read_record, hint, Schema(hint, closed=True))


def _bounded(read: Reader, hint: Any, notes: list[Meta]) -> Reader:
    def read_bounded(node: Node, file: ConfigFile) -> Any:
        try:
            return convert(read(node, file), Annotated[hint, *notes])
        except ValidationError as error:
            raise Malformed(str(error), node.line, "correct the value") from None

    return read_bounded if notes else read


def _whole(read: Reader, each: str) -> Reader:
    """A reader of a whole list or table as one value."""

    def read_whole(node: Node, file: ConfigFile) -> Any:
        if each == "item":
            return tuple(value for item in node.items if (value := read(item, file)) is not None)
        readers.table(node, file)
        return {name: value for name, entry in node.entries if (value := read(entry, file)) is not None}

    return read_whole


def _read_record(cls: type[Struct], schema: Schema, node: Node, file: ConfigFile) -> Struct:
    """Read a table into a struct. Any error voids the whole record, since half a rule may mean something else."""
    readers.table(node, file)
    own = file.buffered()
    settings = list(schema.read(node, own))
    if own.errors:
        raise Malformed.of(own.errors[0])
    file.diagnostics.extend(own.diagnostics)
    for field in schema.fields:
        if field.default is NODEFAULT and not any(setting.field.key == field.key for setting in settings):
            raise Malformed(f"`{field.key}` is missing", node.line, f"add it. {field.declared.help}")
    try:
        return build(cls, settings, **{"source": file.at(node.line)} if "source" in cls.__struct_fields__ else {})
    except ValueError as error:
        raise Malformed(str(error), node.line, schema.keys_beside("")) from None
