"""`init`, `install` and `uninstall`: putting a project, and its coding agents, under a policy."""

import json
import os
import sys
from collections.abc import Iterator

import click

from capgraph.cli.options import Project
from capgraph.cli.output import eprint, fail, one_line, sanitize
from capgraph.cli.parameters import confirmed, pass_project, yes_option
from capgraph.config.load import Config, Overrides, configure
from capgraph.config.scopes import PROJECT_FILE
from capgraph.config.starter import starter_text
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.redaction import Redactor
from capgraph.hosts.edits import EditPlan, FileEdit
from capgraph.hosts.install import NAMES, Installer
from capgraph.sandbox.probe import Report, probe
from capgraph.system.files import write_atomic

_WEAKER = "Only the Landlock sandbox works here. It has no private network or /tmp, and commands still ask."
_BY_NAME = ("env", "environment", "headers", "http_headers")

_hosts_argument = click.argument("hosts", nargs=-1, type=click.Choice(NAMES))
_dry_run_option = click.option("--dry-run", is_flag=True, help="Show the changes, and make none.")


@click.command()
@click.option("--accept-weaker", is_flag=True, help="Accept the Landlock sandbox where bubblewrap does not work.")
@pass_project
def init(project: Project, accept_weaker: bool) -> None:
    """Write a starter capgraph.toml, with safe denies and the sandbox on. No other file is touched."""
    path = os.path.join(project.root, PROJECT_FILE)
    if os.path.lexists(path):
        raise CapgraphError(f"{PROJECT_FILE} exists, and was left alone. `capgraph lint` checks it.")
    defaults = Config.empty(project.root)
    report = probe(defaults.sandbox, defaults.workspace)
    if report.weaker and not accept_weaker and sys.stdin.isatty():
        accept_weaker = click.confirm(f"{_WEAKER} Accept it?", err=True)
    write_atomic(path, starter_text(accept_weaker=accept_weaker).encode())

    hosts = Installer(project.root).found
    print(f"Wrote {PROJECT_FILE}.")
    for host in hosts:
        files = ", ".join(map(host.plan.place.name, host.files))
        print(f"Found {host.title}" + (f": {sanitize(files)}" if files else ""))
    print("Next:")
    if hosts:
        print("  capgraph install    put those under this policy, with their servers")
    print("  capgraph trust      approve what it allows")
    print("  capgraph show       see what the model would see")
    if warning := _sandbox_warning(report, accept_weaker):
        eprint(warning)


def _sandbox_warning(report: Report, accepted: bool) -> Diagnostic | None:
    refused = "Shell commands are refused until then"
    if report.backend is None:
        failed = report.checks[0]
        return Diagnostic("warning", f"no sandbox works here: {failed.problem}", remedy=f"{failed.remedy}. {refused}")
    if report.weaker and not accepted:
        remedy = f"install bubblewrap, or set accept_weaker = true under [sandbox]. {refused}"
        return Diagnostic("warning", _WEAKER, remedy=remedy)
    return None


@click.command()
@_hosts_argument
@yes_option
@_dry_run_option
@pass_project
def install(project: Project, hosts: tuple[str, ...], yes: bool, dry_run: bool) -> None:
    """Put coding agents under this project's policy: by default, those that it finds.

    Wires the hook and the gateway into each, and moves its MCP servers and restrictions into the policy. It shows the
    changes first. `capgraph uninstall` puts them back.
    """
    config = configure(project.root, Overrides())
    installer = Installer(project.root)
    titles = ", ".join(host.title for host in installer.install(hosts, config))
    if _apply_plan(installer, f"Already installed in {titles}.", yes=yes, dry_run=dry_run):
        print(f"Installed in {titles}. Next:")
        if configure(project.root, Overrides()).trust.pending:
            print("  capgraph trust     approve what the project's files run and allow")
        print("  capgraph doctor    check the wiring")


@click.command()
@_hosts_argument
@yes_option
@_dry_run_option
@pass_project
def uninstall(project: Project, hosts: tuple[str, ...], yes: bool, dry_run: bool) -> None:
    """Undo `capgraph install`: by default, in every host. What you have changed since then stays."""
    installer = Installer(project.root)
    installer.uninstall(hosts)
    if _apply_plan(installer, "Nothing is installed here.", yes=yes, dry_run=dry_run):
        print("Uninstalled.")


def _apply_plan(installer: Installer, if_nothing: str, *, yes: bool, dry_run: bool) -> bool:
    """Show the plan, ask, and write it. Returns whether any file was changed."""
    plan = installer.plan
    print("\n".join(_changes(plan)) if plan.changed else if_nothing, flush=True)
    eprint(*plan.notes)
    if dry_run:
        return False
    if plan.changed and not confirmed("Make these changes?", yes=yes):
        fail("Nothing was changed.")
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
