"""Changes to settings files, made in memory first, and each of them reversible."""

import json
import os
import tomllib
from contextlib import suppress
from copy import deepcopy
from itertools import pairwise
from typing import Any

from msgspec import Struct

from capgraph.config.files import MEGABYTE, ConfigFile, Place, read_text
from capgraph.config.syntax.editing import Keys, edit_json, edit_toml
from capgraph.config.syntax.jsonc import parse_json
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.syntax.toml import parse_toml
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic, Level, Source
from capgraph.core.encoding import Encoding, encoding_of
from capgraph.core.paths import within
from capgraph.system.files import rewrite, write_atomic
from capgraph.system.folders import can_create


class FileEdit(Struct, frozen=True, omit_defaults=True):
    """The value at `keys` goes from `old` to `new`. None is absent, and no keys is the whole file."""

    keys: tuple[str, ...]
    old: Any = None
    new: Any = None
    is_item: bool = False
    """They are items of the list at `keys`."""
    existing: int = 0
    """How many of the keys were there before, so that the tables made for it can be removed with it."""


class InstallStep(Struct, kw_only=True):
    """The edits made to one file for one host."""

    host: str | None
    """None for the policy, which all hosts share."""
    path: str
    before: bytes | None
    after: bytes | None = None
    edits: list[FileEdit] = []
    folders: list[str] = []
    """The folders made for the file, deepest first."""


class Document:
    """One file as it will be. It keeps its encoding and its line ends."""

    def __init__(self, file: ConfigFile) -> None:
        self.file = file
        self.text = self._read()
        self.on_disk = self.data = None if self.text is None else _bytes_of(file.path)
        self._value: Any = None

    def get(self, *keys: str) -> Any:
        if self._value is None:
            self._value = self._parsed(self.text or "")
        value = self._value
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def items(self, *keys: str) -> list[Any]:
        return value if isinstance(value := self.get(*keys), list) else []

    def tree(self) -> Node:
        try:
            return (parse_toml if self.file.is_toml else parse_json)(self.text or "")
        except Malformed as fault:
            raise self.error(fault) from None

    def change(self, keys: Keys, value: Any) -> None:
        """The edited text is read back, so that an unusual layout can cost an error and never a setting."""
        expected = holder = deepcopy(self.get())
        for key, following in pairwise(keys):
            kind = list if isinstance(following, int) else dict
            if not isinstance(holder := holder.setdefault(key, kind()), kind):
                fault = f"`{key}` must be a {'list' if kind is list else 'table'}"
                raise self.error(Malformed(fault, remedy="correct it, or remove it"))
        if value is None:
            del holder[keys[-1]]
        elif keys[-1] == len(holder):
            holder.append(value)
        else:
            holder[keys[-1]] = value
        with suppress(ValueError, TypeError, LookupError, ConfigError):
            text = (edit_toml if self.file.is_toml else edit_json)(self.text or "", keys, value)
            if _without_empty(self._parsed(text)) == _without_empty(expected):
                return self.replace(text)
        where = ".".join(map(str, keys))
        raise self.error(Malformed(f"`{where}` cannot be edited safely", remedy="write that table out plainly, once"))

    def replace(self, text: str | None) -> None:
        encoding = encoding_of(self.data or b"") or Encoding()
        old = (self.data or b"").decode(encoding.name, "replace")
        self.text, self._value, self.data = text, None, None
        if text is not None:
            mark = "\ufeff" if old.startswith("\ufeff") else ""
            self.data = (mark + (text.replace("\n", "\r\n") if "\r\n" in old else text)).encode(encoding.name)

    def error(self, fault: Malformed) -> ConfigError:
        return ConfigError([Diagnostic("error", str(fault), self.file.at(fault.line), fault.remedy)])

    def _read(self) -> str | None:
        try:
            return read_text(self.file.path, limit=64 * MEGABYTE)
        except Malformed as fault:
            raise self.error(fault) from None

    def _parsed(self, text: str) -> Any:
        try:
            value = tomllib.loads(text) if self.file.is_toml else json.loads(text)
        except (ValueError, RecursionError):  # comments, or a fault whose line our own parser can tell
            value = self.tree().plain() if text == (self.text or "") else parse_json(text).plain()
        if not isinstance(value, dict):
            raise self.error(Malformed("the file must hold one JSON object", 1, "put the settings inside { }"))
        return value


class Plan:
    """Edits are booked to `host`. Nothing is written until `write`."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.host: str | None = None
        self.steps: list[InstallStep] = []
        self.notes: list[Diagnostic] = []
        self.spare_folders: list[str] = []
        """To remove, if they are left empty."""
        self._documents: dict[str, Document] = {}

    def __getitem__(self, path: str) -> Document:
        if path not in self._documents:
            in_project = within(path, self.place.root) and not within(self.place.home, self.place.root)
            scope = "project" if in_project else "user"
            file = ConfigFile(path=path, scope=scope, place=self.place, diagnostics=[], needs_trust=in_project)  # type: ignore[arg-type]
            self._documents[path] = Document(file)
        return self._documents[path]

    @property
    def changed(self) -> list[Document]:
        return [document for document in self._documents.values() if document.data != document.on_disk]

    def note(self, level: Level, message: str, source: Source | None = None, remedy: str | None = None) -> None:
        if (note := Diagnostic(level, message, source, remedy)) not in self.notes:
            self.notes.append(note)

    def set(self, path: str, keys: tuple[str, ...], value: Any) -> None:
        """None removes the key."""
        if (old := self[path].get(*keys)) != value:
            self.apply(path, FileEdit(keys, old, value))

    def add(self, path: str, keys: tuple[str, ...], item: Any) -> None:
        if isinstance(only := self[path].get(*keys), str):  # one string stands for a list of it
            self.set(path, keys, [only])
        if item not in self[path].items(*keys):
            self.apply(path, FileEdit(keys, None, item, is_item=True))

    def discard(self, path: str, keys: tuple[str, ...], item: Any) -> None:
        if item in self[path].items(*keys):
            self.apply(path, FileEdit(keys, item, None, is_item=True))

    def put(self, path: str, text: str | None) -> None:
        """For a file that is wholly ours. None removes it."""
        if self[path].text != text:
            self.apply(path, FileEdit((), self[path].text, text))

    def apply(self, path: str, edit: FileEdit) -> None:
        document, keys = self[path], edit.keys
        step = self.step(path)
        existing = sum(document.get(*keys[: depth + 1]) is not None for depth in range(len(keys)))
        if not keys:
            document.replace(edit.new)
        elif not edit.is_item:
            document.change(keys, edit.new)
        else:
            items = document.items(*keys)
            document.change((*keys, len(items) if edit.old is None else items.index(edit.old)), edit.new)
        step.edits.append(FileEdit(keys, edit.old, edit.new, edit.is_item, existing))
        step.after = document.data

    def step(self, path: str) -> InstallStep:
        last = next((step for step in reversed(self.steps) if step.path == path), None)
        if last is None or last.host != self.host:
            self.steps.append(
                last := InstallStep(host=self.host, path=path, before=self[path].data, folders=_missing_above(path))
            )
        return last

    def check(self) -> None:
        """Raises `CapgraphError` for a file that could not be written, so that none is."""
        for file in (document.file for document in self.changed):
            name, real = self.place.name(file.path), os.path.realpath(file.path)
            if file.needs_trust and not within(real, self.place.root):
                raise CapgraphError(f"{name} leads out of the project, to {real}. Put a copy in place of the link.")
            if not can_create(real):
                raise CapgraphError(f"{name} cannot be written. Make it writable.")

    def write(self) -> None:
        """In the order of the steps, so a server is in its new place before it leaves the old one."""
        documents = [self[path] for path in dict.fromkeys(step.path for step in self.steps)]
        for document in documents:
            if _bytes_of(document.file.path) != document.on_disk:
                raise CapgraphError(f"{document.file.at(None)} changed just now, so nothing was written. Try again.")
        for document in (document for document in documents if document.data != document.on_disk):
            path = os.path.realpath(document.file.path)
            if document.data is None:
                os.unlink(path)
            elif document.on_disk is None:
                write_atomic(path, document.data, mode=None if document.file.needs_trust else 0o600)
            else:
                rewrite(path, document.data)
        for folder in sorted(self.spare_folders, key=len, reverse=True):
            with suppress(OSError):  # something else is in it by now
                os.rmdir(folder)


def _missing_above(path: str) -> list[str]:
    folder = os.path.dirname(path)
    return [] if os.path.lexists(folder) else [folder, *_missing_above(folder)]


def _bytes_of(path: str) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        return file.read()
    return None


def _without_empty(value: Any) -> Any:
    """In TOML a table that only its subtables made is gone with the last of them."""
    if not isinstance(value, dict):
        return value
    return {key: kept for key, item in value.items() if (kept := _without_empty(item)) != {}}
