"""`capgraph exec --call`: running the command of a ticket in the sandbox, as the Bash tool would."""

import sys
from collections.abc import Sequence
from contextlib import closing

from msgspec.structs import replace

from capgraph.core.actions import Action
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import Decision
from capgraph.hosts.hook import EventHandler, begin_step, end_step
from capgraph.hosts.registry import HOSTS
from capgraph.hosts.rewrite import Ticket, redeem
from capgraph.sandbox.inspection import SandboxInspector
from capgraph.sandbox.run.foreground import run_confined
from capgraph.tools.shells import Bash

_NOT_STARTED = 125


def main(id: str, script: str) -> int:
    """Returns the exit status, for `os._exit`. A normal exit would clean up what a forked process may still use."""
    try:
        status = _TicketedCommand(redeem(id, script)).run()
    except (CapgraphError, OSError) as error:
        print(f"capgraph: the command did not run: {error}", file=sys.stderr, flush=True)
        status = _NOT_STARTED
    return 128 - status if status < 0 else status


class _TicketedCommand:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._config = ticket, ticket.options.config(ticket.event)
        self._allowed: dict[Action, Decision] = {}

    def run(self) -> int:
        ticket, config = self._ticket, self._config
        if ticket.is_asked and config.policy.uses_history:
            with self._handler() as handler:
                handler.count_approved()
        sandbox = self._sandbox()
        step = begin_step(config.workspace, ticket.change)
        with Bash().invoke(ticket.script, config.workspace) as bash:
            status, written = run_confined(
                sandbox,
                bash.argv,
                cwd=ticket.cwd,
                env={**bash.env, "PWD": ticket.cwd},
                sandboxed=ticket.sandboxed,
                authorise=self._authorise,
                pass_fds=bash.pass_fds,
                on_fetched=self._label_fetch if config.policy.uses_history else None,
            )
            folder = bash.final_folder()
        end_step(config.workspace, step, written)
        ticket.record_cwd(folder)
        return status

    def _sandbox(self) -> SandboxInspector:
        ticket, config, policy = self._ticket, self._config, self._config.policy
        if policy.rules or policy.flow.enabled:  # the conversation's labels may close more
            with self._handler() as handler:
                policy = handler.sandbox_policy()
        sandbox = SandboxInspector.of(
            config.sandbox,
            config.workspace,
            policy,
            agent=replace(MAIN, disallowed=ticket.disallowed),
            read_only=ticket.sandboxed.read_only,
            session=ticket.event.conversation,
        )
        if sandbox.backend.name != ticket.backend:
            raise CapgraphError(f"it was judged for {ticket.backend}, which cannot run here. Run `capgraph doctor`")
        return sandbox

    async def _authorise(self, action: Action) -> Decision:
        """Decide on a host that the command connects to, and that no rule names."""
        if action in self._allowed:
            return self._allowed[action]
        with self._handler() as handler:
            decision = handler.decide_late(action)
        if decision.verdict == "allow":
            self._allowed[action] = decision
        return decision

    def _label_fetch(self, hosts: Sequence[str]) -> None:
        with self._handler() as handler:
            handler.label_fetch(hosts)

    def _handler(self) -> closing[EventHandler]:
        """Make a new handler for each use, so that no connection to the store is open when the sandbox forks."""
        ticket = self._ticket
        return closing(EventHandler(HOSTS[ticket.event.host], ticket.event, self._config, ticket.options))
