"""`capgraph install`."""

import click

from capgraph.cli.installing import carry_out, hosts_argument, plan_options
from capgraph.cli.project import Project, pass_project
from capgraph.config.files import Place
from capgraph.config.load import Overrides, configure
from capgraph.hosts.install import Installer


@click.command()
@hosts_argument
@plan_options
@pass_project
def command(project: Project, hosts: tuple[str, ...], yes: bool, dry_run: bool) -> None:
    """Put coding agents under this project's policy: by default, those that it finds.

    Wires the hook and the gateway into each, and moves its MCP servers and restrictions into the policy. It shows the
    changes first. `capgraph uninstall` puts them back.
    """
    config = configure(project.root, Overrides())
    installer = Installer(Place(config.workspace.root, config.workspace.home))
    titles = ", ".join(wiring.title for wiring in installer.install(hosts, config))
    if carry_out(installer, f"Already installed in {titles}.", yes=yes, dry_run=dry_run):
        print(f"Installed in {titles}. Next:")
        if configure(project.root, Overrides()).trust.pending:
            print("  capgraph trust     approve what the project's files run and allow")
        print("  capgraph doctor    check the wiring")
