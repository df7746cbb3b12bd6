"""A host's shell commands: whether they can be confined, where they start, and what the host runs in their place."""

import os
import re
import shlex
from functools import cached_property

from capgraph.config.load import Config
from capgraph.core.paths import within_any
from capgraph.hosts import tickets
from capgraph.hosts.host import Host, HostEvent, OwnSandbox
from capgraph.hosts.judging import Judgement
from capgraph.hosts.tickets import HookOptions, Ticket
from capgraph.hosts.undoing import PlannedChange

_MAY_MOVE = r"\b(cd|pushd|popd|source|eval)\b|(^|[\s;&(])\.\s"


class HostShell:
    """A confined command cannot move the host's shell, so `exec` points a link at the folder that it ended in.

    The host's shell then follows the link with a `cd`. Where the host's own sandbox would catch that `cd`, the hook
    follows the link instead, and starts the next command there.
    """

    def __init__(self, host: Host, event: HostEvent, config: Config) -> None:
        self._host, self._event, self._config = host, event, config

    @property
    def confines(self) -> bool:
        return self._config.sandbox.enabled and self._own_sandbox != "holds exec"

    @property
    def cwd(self) -> str | None:
        """Where the call's relative paths start."""
        return self._followed or (os.path.realpath(self._event.cwd) if self._event.cwd else None)

    def note(self, judged: Judgement) -> str:
        """For whoever reads the verdict."""
        if self._own_sandbox == "holds exec" and judged.call.tool.name == "Bash":
            return (
                f". It is not confined until `capgraph install` has exempted `exec` from {self._host.title}'s sandbox"
            )
        return ". It runs in capgraph's sandbox" if judged.sandboxed else ""

    def rewritten(self, judged: Judgement, options: HookOptions, change: PlannedChange | None) -> str | None:
        """The command that the host is to run in place of the model's, if any."""
        arguments, context = judged.call.arguments, judged.context
        if judged.sandboxed is None:
            return self._followed and f"cd {shlex.quote(self._followed)} || exit\n{arguments['command']}"
        is_foreground = not arguments.get("run_in_background")
        may_move = self._host.keeps_cwd and is_foreground and re.search(_MAY_MOVE, arguments["command"])
        ticket = Ticket(
            event=self._event,
            options=options,
            script=arguments["command"],
            cwd=context.cwd,
            sandboxed=judged.sandboxed,
            backend=judged.backend,
            disallowed=context.definition.disallowed,
            change=change,
            is_asked=self._event.can_ask and judged.decision is not None and judged.decision.verdict == "ask",
            cwd_link=self._link if may_move else None,
        )
        host_follows = may_move and self._own_sandbox == "off"
        return tickets.issue(ticket) + (f" && cd -P {shlex.quote(self._link)}" if host_follows else "")

    @cached_property
    def _own_sandbox(self) -> OwnSandbox:
        return self._host.own_sandbox(self._event) if self._config.sandbox.enabled else "off"

    @cached_property
    def _link(self) -> str:
        """One for each agent, for as long as the host's own folder stays the same."""
        return tickets.link_for(self._event.conversation, self._event.agent, self._event.cwd)

    @cached_property
    def _followed(self) -> str | None:
        """As in the host, a folder outside the workspace is not kept."""
        is_command = "command" in self._event.input and self._event.tool in self._host.tools
        if not (is_command and self._own_sandbox == "exempts exec" and os.path.isdir(self._link)):
            return None
        folder = os.path.realpath(self._link)
        return folder if within_any(folder, self._config.workspace.folders) else None
