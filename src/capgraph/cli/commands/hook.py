"""`capgraph hook`. The entry point makes whatever goes wrong exit 2."""

import os
import sys

import click
import msgspec

from capgraph.cli.output import print_json
from capgraph.cli.project import Project, pass_project
from capgraph.config.load import Overrides
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.encoding import decode_document
from capgraph.core.tools import Json
from capgraph.hosts.hook import EXAMPLE, respond
from capgraph.hosts.registry import HOSTS
from capgraph.hosts.tickets import HookOptions

_LARGEST_EVENT = 64 * 1024 * 1024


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
    print_json(respond(HOSTS[host], _read_event(), options), indent=False)


def _read_event() -> Json:
    if sys.stdin.isatty():
        raise click.UsageError(f"Give an event on stdin, such as {EXAMPLE}.")
    data = bytearray()
    while chunk := sys.stdin.buffer.read1(1 << 20):  # type: ignore[union-attr]  # a long read holds back signals
        data += chunk
        if len(data) > _LARGEST_EVENT:
            raise CapgraphError(f"the event is over the limit of {_LARGEST_EVENT >> 20} MB")
    try:
        return msgspec.json.decode(decode_document(bytes(data)), type=Json)
    except (ValueError, RecursionError) as error:
        raise CapgraphError(f"stdin is not an event: {error}. One looks like {EXAMPLE}.") from None
