"""`capgraph exec --call`: running the command of a ticket in the sandbox, as the Bash tool would."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from capgraph.config.load import Config, configure
from capgraph.core.actions import Action
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import Decision
from capgraph.hosts import tickets, undoing
from capgraph.policy.policy import Policy
from capgraph.sandbox.inspection import SandboxInspector
from capgraph.sandbox.run.command import Authorise
from capgraph.sandbox.run.foreground import run_confined
from capgraph.tools.shells.bash import Bash

_NOT_STARTED = 125


def main(id: str, script: str) -> int:
    """End the process at once afterwards, since a forked copy of it may be serving what the command left running."""
    try:
        status = _run(id, script)
    except (CapgraphError, OSError) as error:
        print(f"capgraph: the command did not run: {error}", file=sys.stderr, flush=True)
        status = _NOT_STARTED
    return 128 - status if status < 0 else status


def _run(id: str, script: str) -> int:
    ticket = tickets.redeem(id, script)
    config = configure(ticket.options.root or ".", ticket.options.overrides, trust=ticket.options.trust)
    if ticket.is_asked and config.policy.uses_history:
        _admit(ticket, config)
    sandbox = SandboxInspector.of(
        config.sandbox,
        config.workspace,
        _policy(ticket, config),
        agent=replace(MAIN, disallowed=ticket.disallowed),
        read_only=ticket.sandboxed.read_only,
        session=ticket.event.conversation,
    )
    if sandbox.backend.name != ticket.backend:
        raise CapgraphError(f"it was judged for {ticket.backend}, which cannot run here. Run `capgraph doctor`")
    step = undoing.begin(config.workspace, ticket.change)
    with Bash().invoke(script) as bash:
        status, written = run_confined(
            sandbox,
            bash.argv,
            cwd=ticket.cwd,
            env={**bash.env, "PWD": ticket.cwd},
            call=ticket.sandboxed,
            authorise=_authoriser(ticket, config),
            pass_fds=bash.pass_fds,
            on_fetched=partial(_label, ticket, config) if config.policy.uses_history else None,
        )
        folder = bash.final_folder()
    undoing.end(config.workspace, step, written)
    if ticket.cwd_link:
        os.symlink(folder if os.path.isdir(folder) else ticket.cwd, fresh := tickets.link_for(id))
        os.replace(fresh, ticket.cwd_link)
    return status


def _policy(ticket: tickets.Ticket, config: Config) -> Policy:
    if not (config.policy.rules or config.policy.flow.enabled):
        return config.policy
    from capgraph.hosts.hook import EventHandler

    with closing(EventHandler.of_ticket(ticket, config)) as hook:
        return hook.sandbox_policy


def _admit(ticket: tickets.Ticket, config: Config) -> None:
    from capgraph.hosts.hook import EventHandler

    with closing(EventHandler.of_ticket(ticket, config)) as hook:
        hook.start()


def _label(ticket: tickets.Ticket, config: Config, hosts: Sequence[str]) -> None:
    from capgraph.hosts.hook import EventHandler

    with closing(EventHandler.of_ticket(ticket, config)) as hook:
        hook.fetched_from(hosts)


def _authoriser(ticket: tickets.Ticket, config: Config) -> Authorise:
    """Settles the hosts that the command connects to and no rule names."""
    allowed: dict[Action, Decision] = {}

    async def authorise(action: Action) -> Decision:
        from capgraph.hosts.hook import EventHandler  # most commands never come here, and start sooner without it

        if action in allowed:
            return allowed[action]
        with closing(EventHandler.of_ticket(ticket, config)) as hook:
            decision = hook.meanwhile(action)
        if decision.verdict == "allow":
            allowed[action] = decision
        return decision

    return authorise
