"""`capgraph hook`. The entry point sees to it that whatever goes wrong exits 2."""

import os
import sys

import click
import msgspec

from capgraph.cli.output import one_line, print_json
from capgraph.cli.project import Project, pass_project
from capgraph.config.load import Overrides
from capgraph.config.scopes import find_root
from capgraph.core.diagnostics import CapgraphError
from capgraph.review.hook import HookEvent, opinion
from capgraph.session import configure

_EVENT = "PreToolUse"
_LARGEST_EVENT = 64 * 1024 * 1024
_EXAMPLE = '{"tool_name": "Bash", "tool_input": {"command": "ls"}}'


@click.command()
@click.option("--allow", metavar="RULE", multiple=True, help="One more allow rule.")
@click.option("--deny", metavar="RULE", multiple=True, help="One more deny rule.")
@click.option("--settings", "settings_files", type=click.Path(), multiple=True, help="One more settings file.")
@pass_project
def command(project: Project, allow: tuple[str, ...], deny: tuple[str, ...], settings_files: tuple[str, ...]) -> None:
    """Answer the Claude Code PreToolUse event on stdin. Starts no server and runs no hook.

    Exits 0 with the verdict as JSON, and 2 on any error, which blocks the call.
    """
    event = _read_event()
    overrides = Overrides(allow=allow, deny=deny, settings_files=settings_files)
    decision = opinion(event, configure(_root(project, event), overrides, trust=project.trust))
    if decision is None:
        return print_json({})
    reason = one_line(f"capgraph: {decision}")
    answer = {"hookEventName": _EVENT, "permissionDecision": decision.verdict, "permissionDecisionReason": reason}
    return print_json({"hookSpecificOutput": answer}, indent=False)


def _read_event() -> HookEvent:
    if sys.stdin.isatty():
        raise click.UsageError(f"Give an event on stdin, such as {_EXAMPLE}.")
    data = bytearray()
    while chunk := os.read(sys.stdin.fileno(), 1 << 20):  # one long read would hold back a signal
        data += chunk
        if len(data) > _LARGEST_EVENT:
            raise CapgraphError(f"the event is over the limit of {_LARGEST_EVENT >> 20} MB")
    try:
        event = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=HookEvent)
    except (ValueError, RecursionError) as error:
        raise CapgraphError(f"stdin is not a {_EVENT} event: {error}. One looks like {_EXAMPLE}.") from None
    if event.hook_event_name != _EVENT:
        raise CapgraphError(f"this answers {_EVENT}, not {event.hook_event_name}. Move its entry to hooks.{_EVENT}.")
    if not event.tool_name.strip():
        raise CapgraphError("the event's tool_name is empty")
    return event


def _root(project: Project, event: HookEvent) -> str:
    """The event's `cwd` follows the agent about, so it must not choose the policy when anything else can."""
    start = os.environ.get("CLAUDE_PROJECT_DIR") or event.cwd
    if not start or click.get_current_context().find_root().params["root"]:
        return project.root
    if not os.path.isdir(start):
        raise CapgraphError(f"the project's folder {start} does not exist. Pass -C DIR.")
    return find_root(start)
