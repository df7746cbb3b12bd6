"""`capgraph uninstall`."""

import os

import click

from capgraph.cli.installing import carry_out, hosts_argument, plan_options
from capgraph.cli.project import Project, pass_project
from capgraph.config.files import Place
from capgraph.hosts.install import Installer


@click.command()
@hosts_argument
@plan_options
@pass_project
def command(project: Project, hosts: tuple[str, ...], yes: bool, dry_run: bool) -> None:
    """Undo `capgraph install`: by default, in every host. What you have changed since then stays."""
    installer = Installer(Place(project.root, os.path.realpath(os.path.expanduser("~"))))
    installer.uninstall(hosts)
    if carry_out(installer, "Nothing is installed here.", yes=yes, dry_run=dry_run):
        print("Uninstalled.")
