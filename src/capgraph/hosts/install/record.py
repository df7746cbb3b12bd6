"""What `install` changed in a project, kept with the user, and how it is undone."""

import os
from collections.abc import Sequence

from msgspec import DecodeError, Struct, json

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.encoding import decode_document
from capgraph.hosts.install.plan import FileEdit, InstallStep, Plan
from capgraph.system.files import write_atomic
from capgraph.system.folders import private_folder

VERSION = 1


class _Record(Struct):
    version: int
    steps: list[InstallStep] = []


class _Version(Struct):
    version: int


def read_steps(root: str) -> list[InstallStep]:
    path = private_folder(root, "install.json")
    if not os.path.exists(path):
        return []
    with open(path, "rb") as file:
        data = file.read()
    try:
        if json.decode(data, type=_Version).version > VERSION:
            raise CapgraphError(f"A newer capgraph wrote {path}. Upgrade capgraph.")
        return json.decode(data, type=_Record).steps
    except DecodeError:
        raise CapgraphError(f"{path} is damaged. Delete it; `uninstall` then cannot move servers back.") from None


def write_steps(root: str, steps: Sequence[InstallStep]) -> None:
    """The file is private, since it holds the hosts' files as they were, secrets included."""
    path = private_folder(root, "install.json")
    if steps:
        write_atomic(path, json.encode(_Record(VERSION, list(steps))), mode=0o600)
    elif os.path.exists(path):
        os.unlink(path)


def undo(plan: Plan, step: InstallStep) -> None:
    """A file that is as `install` left it gets its old bytes back. In any other, only our own edits are reversed."""
    document = plan[step.path]
    plan.spare_folders += step.folders
    if document.data == step.after:
        undoing = plan.step(step.path)
        undoing.edits += map(_reverse, reversed(step.edits))
        document.replace(None if step.before is None else decode_document(step.before))
        document.data = step.before
        return
    for edit in reversed(step.edits):
        _undo_edit(plan, step.path, edit)
    is_settings = all(edit.keys for edit in step.edits)
    if step.before is None and is_settings and not (document.text or "").strip("{} \n"):
        plan.put(step.path, None)


def _undo_edit(plan: Plan, path: str, edit: FileEdit) -> None:
    document, keys = plan[path], edit.keys
    current = document.get(*keys) if keys else document.text
    if edit.is_item:
        (plan.discard if edit.old is None else plan.add)(path, keys, edit.new if edit.old is None else edit.old)
    elif current == edit.new:
        plan.apply(path, _reverse(edit))
    elif current != edit.old:
        what = f"`{'.'.join(keys)}`" if keys else "this file"
        plan.note("warning", f"{what} has changed since the install, and is left as it is", document.file.at(None))
    for depth in range(len(keys), edit.existing, -1):
        if document.get(*keys[:depth]) in ({}, []):
            plan.set(path, keys[:depth], None)


def _reverse(edit: FileEdit) -> FileEdit:
    return FileEdit(edit.keys, edit.new, edit.old, edit.is_item)
