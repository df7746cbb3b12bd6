"""`capgraph hook`. The entry point makes whatever goes wrong exit 2."""

import os

import click

from capgraph.cli.hook import answer
from capgraph.cli.project import Project, pass_project
from capgraph.config.load import Overrides
from capgraph.hosts.registry import HOSTS
from capgraph.hosts.rewrite import HookOptions


@click.command()
@click.option("--host", type=click.Choice(tuple(HOSTS)), default="claude", help="Whose event it is. Default: claude.")
@click.option("--allow", metavar="RULE", multiple=True, help="One more allow rule.")
@click.option("--deny", metavar="RULE", multiple=True, help="One more deny rule.")
@click.option("--settings", "settings_files", type=click.Path(), multiple=True, help="One more settings file.")
@pass_project
def command(
    project: Project, host: str, allow: tuple[str, ...], deny: tuple[str, ...], settings_files: tuple[str, ...]
) -> None:
    """Answer the event of a coding agent on stdin. `capgraph install` wires it in.

    Exits 0 with the reply as JSON, and 2 on any error, which blocks the call.
    """
    is_chosen = click.get_current_context().find_root().params["root"] is not None
    overrides = Overrides(allow=allow, deny=deny, settings_files=tuple(map(os.path.abspath, settings_files)))
    options = HookOptions(project.root if is_chosen else None, project.trust, overrides)
    answer(host, options)
