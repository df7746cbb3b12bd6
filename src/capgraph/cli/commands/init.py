"""`capgraph init`."""

import os
import sys

import click

from capgraph.cli.output import eprint, sanitize
from capgraph.cli.project import Project, pass_project
from capgraph.config.files import Place
from capgraph.config.load import Config
from capgraph.config.scopes import PROJECT_FILE
from capgraph.config.starter import starter_text
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.hosts.install import Installer
from capgraph.sandbox.probe import Report, probe
from capgraph.system.files import write_atomic

_WEAKER = "Only the Landlock sandbox works here. It has no private network or /tmp, and commands still ask."


@click.command()
@click.option("--accept-weaker", is_flag=True, help="Accept the Landlock sandbox where bubblewrap does not work.")
@pass_project
def command(project: Project, accept_weaker: bool) -> None:
    """Write a starter capgraph.toml, with safe denies and the sandbox on. No other file is touched."""
    path = os.path.join(project.root, PROJECT_FILE)
    if os.path.lexists(path):
        raise CapgraphError(f"{PROJECT_FILE} exists, and was left alone. `capgraph lint` checks it.")
    defaults = Config.empty(project.root)
    report = probe(defaults.sandbox, defaults.workspace)
    if report.weaker and not accept_weaker and sys.stdin.isatty():
        accept_weaker = click.confirm(f"{_WEAKER} Accept it?", err=True)
    write_atomic(path, starter_text(accept_weaker=accept_weaker).encode())

    place = Place(defaults.workspace.root, defaults.workspace.home)
    hosts = Installer(place).found
    print(f"Wrote {PROJECT_FILE}.")
    for host in hosts:
        files = ", ".join(map(place.name, host.files))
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
