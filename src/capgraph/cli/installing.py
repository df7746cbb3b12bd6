"""What `install` and `uninstall` share: their options, and showing a plan before it is carried out."""

import json
import sys
from collections.abc import Callable, Iterator

import click

from capgraph.cli.output import FAILED, eprint, one_line
from capgraph.core.redaction import Redactor
from capgraph.hosts.edits import EditPlan, FileEdit
from capgraph.hosts.install import NAMES, Installer

_BY_NAME = ("env", "environment", "headers", "http_headers")

hosts_argument = click.argument("hosts", nargs=-1, type=click.Choice(NAMES))


def plan_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--dry-run", is_flag=True, help="Show the changes, and make none.")(command)
    return click.option("-y", "--yes", is_flag=True, help="Do not ask first. Nor does it ask without a terminal.")(
        command
    )


def carry_out(installer: Installer, if_nothing: str, *, yes: bool, dry_run: bool) -> bool:
    """Whether any file was changed."""
    plan = installer.plan
    print("\n".join(_changes(plan)) if plan.changed else if_nothing, flush=True)
    eprint(*plan.notes)
    if dry_run:
        return False
    if plan.changed and sys.stdin.isatty() and not yes and not click.confirm("Make these changes?", err=True):
        eprint("Nothing was changed.")
        sys.exit(FAILED)
    changed = bool(plan.changed)
    installer.commit()
    return changed


def _changes(plan: EditPlan) -> Iterator[str]:
    for document in plan.changed:
        path = document.file.path
        state = " (new)" if document.on_disk is None else " (removed)" if document.data is None else ""
        yield one_line(plan.place.name(path)) + state
        edits = (edit for step in plan.steps if step.path == path for edit in step.edits if edit.keys)
        yield from (f"  {one_line(_described(edit))}" for edit in edits if document.data is not None)
        yield ""


def _described(edit: FileEdit) -> str:
    """The values of variables and headers are never shown."""
    name = ".".join(edit.keys)
    if edit.new is None and not edit.is_item:
        return f"- {name}"
    if "env" in edit.keys or "headers" in edit.keys:
        return f"+ {name}"
    value = edit.old if edit.new is None else edit.new
    if isinstance(value, dict):
        value = {key: list(item) if key in _BY_NAME and isinstance(item, dict) else item for key, item in value.items()}
    shown = json.dumps(Redactor(for_review=True).value(value), ensure_ascii=False, default=str)
    return f"{'-' if edit.new is None else '+'} {name}{':' if edit.is_item else ' ='} {shown}"
