"""`capgraph approvals`."""

import asyncio
import getpass
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import TypeVar

import click
from msgspec import json

from capgraph.agents.approvals import Approvals
from capgraph.cli.inspection import open_store
from capgraph.cli.options import Project
from capgraph.cli.output import one_line, print_json
from capgraph.cli.parameters import json_option, pass_project
from capgraph.core.calls import PendingApproval

T = TypeVar("T")

_by_option = click.option("--by", metavar="NAME", help="Who answers, for the audit log. Default: your user name.")
_message_option = click.option("-m", "--message", metavar="TEXT", help="Passed on to the model.")


@click.group(invoke_without_command=True)
@click.option("--principal", metavar="NAME", help="List only this principal's.")
@json_option
@pass_project
def approvals(project: Project, principal: str | None, as_json: bool) -> None:
    """List the calls that wait for approval, from paused runs, the gateway and hooks."""
    if click.get_current_context().invoked_subcommand:
        return
    waiting = _using(project, lambda approvals: approvals.pending(principal=principal))
    if as_json:
        print_json({"approvals": waiting})
    elif waiting:
        print("\n\n".join([*map(_describe, waiting), "To answer one: capgraph approvals allow ID, or deny ID"]))
    else:
        print("No call waits for approval.")


@approvals.command()
@click.argument("id")
@click.option("--remember", is_flag=True, help="Also save the narrowest rules that allow such calls.")
@_by_option
@_message_option
@pass_project
def allow(project: Project, id: str, remember: bool, by: str | None, message: str | None) -> None:
    """Let one call run once, when its run is resumed or its client repeats it."""
    who = by or getpass.getuser()
    answered = _using(project, lambda approvals: approvals.allow(id, by=who, message=message, remember=remember))
    print(f"Allowed once: {_call(answered)}")


@approvals.command()
@click.argument("id")
@_by_option
@_message_option
@pass_project
def deny(project: Project, id: str, by: str | None, message: str | None) -> None:
    """Refuse one call."""
    answered = _using(project, lambda approvals: approvals.deny(id, by=by or getpass.getuser(), message=message))
    print(f"Denied: {_call(answered)}")


@approvals.command()
@click.argument("principal")
@pass_project
def forget(project: Project, principal: str) -> None:
    """Drop the rules that "always allow" has saved for one principal."""
    had_any = _using(project, lambda approvals: approvals.forget(principal))
    print("The saved approvals are forgotten." if had_any else "No approvals were saved.")


def _using(project: Project, operation: Callable[[Approvals], Coroutine[None, None, T]]) -> T:
    with closing(open_store(project.config())) as store:
        return asyncio.run(operation(Approvals(store)))


def _call(approval: PendingApproval) -> str:
    """The call on one line. Never shorten the input, or part of it would be approved unseen."""
    return one_line(f"{approval.tool} {json.encode(approval.input).decode()}")


def _describe(approval: PendingApproval) -> str:
    facts = (
        approval.agent and f"agent {approval.agent}",
        approval.principal and f"for {approval.principal}",
        approval.conversation and f"in {approval.conversation}",
        f"expires {time.strftime('%Y-%m-%d %H:%M', time.localtime(approval.expires))}",
    )
    details = (*approval.reasons, ", ".join(filter(None, facts)))
    return "\n  ".join([f"{approval.id}  {_call(approval)}", *map(one_line, details)])
