"""`hook` with options. With none but `--host`, the entry point skips click and this module."""

import os

import click

from capgraph.cli.hook import answer_event
from capgraph.cli.parameters import (
    allow_option,
    deny_option,
    settings_option,
)
from capgraph.config.load import Overrides
from capgraph.hosts.host import HookOptions
from capgraph.hosts.registry import HOSTS


@click.command()
@click.option("--host", type=click.Choice(tuple(HOSTS)), default="claude", help="Whose event it is. Default: claude.")
@allow_option
@deny_option
@settings_option
def hook(host: str, allow: tuple[str, ...], deny: tuple[str, ...], settings_files: tuple[str, ...]) -> None:
    """Answer the event of a coding agent on stdin. `capgraph install` wires it in.

    Exits 0 with the reply as JSON, and 2 on any error, which blocks the call.
    """
    chosen = click.get_current_context().find_root().params  # without -C, the event chooses the project
    overrides = Overrides(allow=allow, deny=deny, settings_files=tuple(map(os.path.abspath, settings_files)))
    answer_event(host, HookOptions(chosen["root"] and os.path.realpath(chosen["root"]), chosen["trust"], overrides))
