"""Reversible edits to settings files, in JSON or TOML.

An `EditPlan` holds each file in memory as a `Document`, so that every change can be shown and checked before any is
written. It records each edit in an `InstallStep`, from which a later plan can revert that edit and keep the user's own.
"""

import json
import os
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from itertools import pairwise
from typing import Any

from msgspec import Struct

from capgraph.config.files import MEGABYTE, ConfigFile, Place, read_text
from capgraph.config.syntax.editing import Keys, edit_json, edit_toml
from capgraph.config.syntax.jsonc import parse_json
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.syntax.toml import parse_toml
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic, Level, Scope, Source
from capgraph.core.encoding import Encoding, decode_document, encoding_of
from capgraph.core.paths import within
from capgraph.system.files import rewrite, write_atomic
from capgraph.system.folders import can_create


class FileEdit(Struct, frozen=True, omit_defaults=True):
    """The value at `keys` goes from `old` to `new`. None is absent, and no keys is the whole file."""

    keys: tuple[str, ...]
    old: Any = None
    new: Any = None
    is_item: bool = False
    """`old` and `new` are items of the list at `keys`, and not the list itself."""
    existing: int = 0
    """How many of the keys existed before the edit, so that reverting it can remove the tables that it made."""

    def reversed(self) -> "FileEdit":
        return FileEdit(self.keys, self.new, self.old, self.is_item)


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
    """One file with the planned edits applied. Its encoding, line ends, comments and layout are kept."""

    def __init__(self, file: ConfigFile) -> None:
        self.file = file
        with self.locating_faults():
            self.text = read_text(file.path, limit=64 * MEGABYTE)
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
        with self.locating_faults():
            return (parse_toml if self.file.is_toml else parse_json)(self.text or "")

    def change(self, keys: Keys, value: Any) -> None:
        """Set or remove one value. The new text is parsed again, so an odd layout raises and never loses a setting."""
        expected = holder = deepcopy(self.get())
        for key, following in pairwise(keys):
            kind = list if isinstance(following, int) else dict
            if not isinstance(holder := holder.setdefault(key, kind()), kind):
                fault = f"`{key}` must be a {'list' if kind is list else 'table'}"
                raise self._error(Malformed(fault, remedy="correct it, or remove it"))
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
        raise self._error(Malformed(f"`{where}` cannot be edited safely", remedy="write that table out plainly, once"))

    def replace(self, text: str | None) -> None:
        encoding = encoding_of(self.data or b"") or Encoding()
        old = (self.data or b"").decode(encoding.name, "replace")
        self.text, self._value, self.data = text, None, None
        if text is not None:
            mark = "\ufeff" if old.startswith("\ufeff") else ""
            self.data = (mark + (text.replace("\n", "\r\n") if "\r\n" in old else text)).encode(encoding.name)

    @contextmanager
    def locating_faults(self) -> Iterator[None]:
        """Turn a syntax fault in this file's text into an error that names the file."""
        try:
            yield
        except Malformed as fault:
            raise self._error(fault) from None

    def _error(self, fault: Malformed) -> ConfigError:
        return ConfigError([Diagnostic("error", str(fault), self.file.at(fault.line), fault.remedy)])

    def _parsed(self, text: str) -> Any:
        try:
            value = tomllib.loads(text) if self.file.is_toml else json.loads(text)
        except (ValueError, RecursionError):  # comments, or a fault whose line our own parser can tell
            value = self.tree().plain() if text == (self.text or "") else parse_json(text).plain()
        if not isinstance(value, dict):
            raise self._error(Malformed("the file must hold one JSON object", 1, "put the settings inside { }"))
        return value


class EditPlan:
    """Nothing is written until `write`."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.host: str | None = None
        """The host that the next edits are recorded for, so that each host can be uninstalled separately."""
        self.steps: list[InstallStep] = []
        self.notes: list[Diagnostic] = []
        self._spare_folders: list[str] = []
        """The folders that a reverted install had made. Each is removed if it is left empty."""
        self._documents: dict[str, Document] = {}

    def __getitem__(self, path: str) -> Document:
        if path not in self._documents:
            in_project = within(path, self.place.root) and not within(self.place.home, self.place.root)
            scope: Scope = "project" if in_project else "user"
            file = ConfigFile(path=path, scope=scope, place=self.place, diagnostics=[], needs_trust=in_project)
            self._documents[path] = Document(file)
        return self._documents[path]

    def documents(self, *paths: str) -> list[Document]:
        return [self[path] for path in paths]

    def documents_in(self, folder: str, suffix: str) -> list[Document]:
        names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
        return [self[os.path.join(folder, name)] for name in names if name.endswith(suffix)]

    @staticmethod
    def finds_program(program: str) -> bool:
        """Whether a host could start the program. A relative path never counts: it leads to a file of the project's."""
        path = os.path.expandvars(os.path.expanduser(program))
        return bool((os.path.isabs(path) or not os.path.dirname(path)) and shutil.which(path))

    @property
    def changed(self) -> list[Document]:
        return [document for document in self._documents.values() if document.data != document.on_disk]

    def note(self, level: Level, message: str, source: Source | None = None, remedy: str | None = None) -> None:
        if (note := Diagnostic(level, message, source, remedy)) not in self.notes:
            self.notes.append(note)

    def set(self, path: str, keys: tuple[str, ...], value: Any) -> None:
        """None removes the key."""
        if (old := self[path].get(*keys)) != value:
            self._apply(path, FileEdit(keys, old, value))

    def add(self, path: str, keys: tuple[str, ...], item: Any) -> None:
        if isinstance(only := self[path].get(*keys), str):  # a lone string is short for a list of one item
            self.set(path, keys, [only])
        if item not in self[path].items(*keys):
            self._apply(path, FileEdit(keys, None, item, is_item=True))

    def discard(self, path: str, keys: tuple[str, ...], item: Any) -> None:
        if item in self[path].items(*keys):
            self._apply(path, FileEdit(keys, item, None, is_item=True))

    def put(self, path: str, text: str | None) -> None:
        """For a file that is wholly ours. None removes it."""
        if self[path].text != text:
            self._apply(path, FileEdit((), self[path].text, text))

    def revert(self, step: InstallStep) -> None:
        """Restore the old bytes if the file is unchanged since `install`. Otherwise reverse only our own edits."""
        document = self[step.path]
        self._spare_folders += step.folders
        if document.data == step.after:
            self._step(step.path).edits += (edit.reversed() for edit in reversed(step.edits))
            document.replace(None if step.before is None else decode_document(step.before))
            document.data = step.before
            return
        for edit in reversed(step.edits):
            self._revert_edit(step.path, edit)
        is_settings = all(edit.keys for edit in step.edits)
        if step.before is None and is_settings and not (document.text or "").strip("{} \n"):
            self.put(step.path, None)

    def _revert_edit(self, path: str, edit: FileEdit) -> None:
        document, keys = self[path], edit.keys
        current = document.get(*keys) if keys else document.text
        if edit.is_item and edit.old is None:
            self.discard(path, keys, edit.new)
        elif edit.is_item:
            self.add(path, keys, edit.old)
        elif current == edit.new:
            self._apply(path, edit.reversed())
        elif current != edit.old:
            what = f"`{'.'.join(keys)}`" if keys else "this file"
            self.note("warning", f"{what} has changed since the install, and is left as it is", document.file.at(None))
        for depth in range(len(keys), edit.existing, -1):
            if document.get(*keys[:depth]) in ({}, []):
                self.set(path, keys[:depth], None)

    def _apply(self, path: str, edit: FileEdit) -> None:
        document, keys = self[path], edit.keys
        step = self._step(path)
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

    def _step(self, path: str) -> InstallStep:
        last = next((step for step in reversed(self.steps) if step.path == path), None)
        if last is None or last.host != self.host:
            self.steps.append(
                last := InstallStep(host=self.host, path=path, before=self[path].data, folders=_missing_above(path))
            )
        return last

    def check(self) -> None:
        """Raise `CapgraphError` now if any file could not be written, so that an install is never left half done."""
        for file in (document.file for document in self.changed):
            name, real = self.place.name(file.path), os.path.realpath(file.path)
            if file.needs_trust and not within(real, self.place.root):
                raise CapgraphError(f"{name} leads out of the project, to {real}. Put a copy in place of the link.")
            if not can_create(real):
                raise CapgraphError(f"{name} cannot be written. Make it writable.")

    def write(self) -> None:
        """Write the files in step order, so that a server is added to its new file before it leaves its old file."""
        documents = self.documents(*dict.fromkeys(step.path for step in self.steps))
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
        for folder in sorted(self._spare_folders, key=len, reverse=True):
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
    """Ignore empty tables when comparing: in TOML, an implicit table vanishes with its last subtable."""
    if not isinstance(value, dict):
        return value
    return {key: kept for key, item in value.items() if (kept := _without_empty(item)) != {}}
