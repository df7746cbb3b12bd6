"""Rewriting a host's shell command so that it runs in our sandbox.

The hook writes what it judged to a ticket in the state folder, which no confined command can reach, and gives the host

    capgraph exec --call TICKET 'the original command'

so a person who is asked still reads the original. `exec` redeems the ticket once, and runs only the text that it holds.
"""

import os
import re
import shlex
import time
from contextlib import suppress
from functools import cached_property
from hashlib import sha256

from msgspec import DecodeError, Struct, json

from capgraph.config.load import Config
from capgraph.core.actions import Sandboxed
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.paths import within_any
from capgraph.core.rules import Rule
from capgraph.hosts.host import HookOptions, Host, HostEvent, OwnSandbox, program
from capgraph.hosts.judgement import Judgement
from capgraph.system.folders import user_folder
from capgraph.undo.checkpoints import PlannedChange

_VALID_SECONDS = 24 * 3600
_MAY_MOVE = r"\b(cd|pushd|popd|source|eval)\b|(^|[\s;&(])\.\s"
_REWRITTEN = r"(?s)(?:[^\s']|'[^']*')*capgraph'? exec --call [0-9a-f]{12} (.+?)( && cd -P (?:[^\s']+|'[^']*'))?"


class Ticket(Struct, frozen=True, kw_only=True):
    version: int = 1
    event: HostEvent
    options: HookOptions
    script: str
    cwd: str
    sandboxed: Sandboxed
    backend: str
    """The sandbox that the verdict relied on."""
    disallowed: tuple[Rule, ...]
    """The agent's own deny rules."""
    change: PlannedChange | None
    is_asked: bool = False
    """The host asks its user first, so the call counts against quotas only once it starts."""
    cwd_link: str | None
    """A link to point at the folder that the command ends in. See `HostShell`."""

    def record_cwd(self, folder: str) -> None:
        if self.cwd_link:
            os.symlink(folder if os.path.isdir(folder) else self.cwd, fresh := _path(f"{os.urandom(6).hex()}.new"))
            os.replace(fresh, self.cwd_link)


def _issue(ticket: Ticket) -> str:
    """Store the ticket, and return the command that the host is to run."""
    id = os.urandom(6).hex()
    os.makedirs(_path(), mode=0o700, exist_ok=True)
    _discard_old()
    with open(os.open(_path(id), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(json.encode(ticket))
    # Only plain words: a host exempts the command from its own sandbox by matching them.
    return f"{shlex.quote(program())} exec --call {id} {_quoted(ticket.script)}"


def redeem(id: str, script: str) -> Ticket:
    if not re.fullmatch("[0-9a-f]{12}", id):
        raise CapgraphError("--call takes a ticket from `capgraph hook`")
    try:
        with open(_path(id), "rb") as file:
            ticket, made = json.decode(file.read(), type=Ticket), os.fstat(file.fileno()).st_mtime
        os.unlink(_path(id))  # if two processes redeem the ticket at once, one fails here
    except (FileNotFoundError, DecodeError):
        raise CapgraphError("this call has already run, or its ticket is gone. Send the plain command again") from None
    except OSError as error:
        raise CapgraphError(
            f"the command was started inside the host's own sandbox, where capgraph's cannot run ({error.strerror}). "
            "The user must run `capgraph install`, which exempts `capgraph exec` from it, and restart the host"
        ) from None
    if ticket.version != 1 or ticket.script != script or made < time.time() - _VALID_SECONDS:
        raise CapgraphError("this is not the command that was judged, or it has waited too long. Send it again")
    return ticket


def original_command(command: str) -> str:
    """Undo our rewrite of a command. Hosts report the rewritten form, and models copy it into later calls."""
    if " exec --call " in command and (found := re.fullmatch(_REWRITTEN, command)):  # the regex takes 1 ms to compile
        with suppress(ValueError):
            [script] = shlex.split(found[1])
            if _quoted(script) == found[1]:
                return script
    return command


def _quoted(script: str) -> str:
    """The script as one shell word, in the quotes that a person will find easier to read."""
    return f'"{script}"' if "'" in script and not re.search(r'["$`\\!\n]', script) else shlex.quote(script)


def _discard_old() -> None:
    """Remove expired links and tickets. The ticket of a call that a person declined is never redeemed."""
    for entry in os.scandir(_path()):
        with suppress(FileNotFoundError):
            if entry.stat(follow_symlinks=False).st_mtime < time.time() - _VALID_SECONDS:
                os.unlink(entry.path)


def _path(*name: str) -> str:
    return user_folder("state", "tickets", *name)


class HostShell:
    """A host's shell: whether its commands can be confined, where they start, and what it runs in their place.

    A confined command cannot move the host's shell, so `exec` points a link at the folder that the command ended in.
    The host's shell then follows the link with a `cd`. Where the host's own sandbox would catch that `cd`, the hook
    follows the link instead, and starts the next command there.
    """

    def __init__(self, host: Host, event: HostEvent, config: Config) -> None:
        self._host, self._event, self._config = host, event, config

    @property
    def confines(self) -> bool:
        return self._config.sandbox.enabled and self._own_sandbox != "confines exec"

    @property
    def cwd(self) -> str | None:
        """Where the call's relative paths start."""
        return self._linked_folder or (os.path.realpath(self._event.cwd) if self._event.cwd else None)

    def note(self, judgement: Judgement) -> str:
        """A sentence on confinement, to follow the verdict."""
        if self._own_sandbox == "confines exec" and judgement.call.tool.name == "Bash":
            return (
                f". It is not confined until `capgraph install` has exempted `exec` from {self._host.title}'s sandbox"
            )
        return ". It runs in capgraph's sandbox" if judgement.sandboxed else ""

    def rewritten(self, judgement: Judgement, options: HookOptions, change: PlannedChange | None) -> str | None:
        """The command that the host is to run in place of the model's, if any."""
        arguments, context = judgement.call.arguments, judgement.context
        if judgement.sandboxed is None:
            return self._linked_folder and f"cd {shlex.quote(self._linked_folder)} || exit\n{arguments['command']}"
        is_foreground = not arguments.get("run_in_background")
        may_move = self._host.keeps_cwd and is_foreground and re.search(_MAY_MOVE, arguments["command"])
        ticket = Ticket(
            event=self._event,
            options=options,
            script=arguments["command"],
            cwd=context.cwd,
            sandboxed=judgement.sandboxed,
            backend=judgement.backend,
            disallowed=context.definition.disallowed,
            change=change,
            is_asked=self._event.can_ask and judgement.decision is not None and judgement.decision.verdict == "ask",
            cwd_link=self._link if may_move else None,
        )
        host_follows = may_move and self._own_sandbox == "off"
        return _issue(ticket) + (f" && cd -P {shlex.quote(self._link)}" if host_follows else "")

    @cached_property
    def _own_sandbox(self) -> OwnSandbox:
        return self._host.own_sandbox(self._event) if self._config.sandbox.enabled else "off"

    @cached_property
    def _link(self) -> str:
        """Each agent has its own link, which counts only while the host's working folder stays the same."""
        owner = self._event.conversation, self._event.agent, self._event.cwd
        return _path(f"{sha256(json.encode(owner)).hexdigest()[:24]}.cwd")

    @cached_property
    def _linked_folder(self) -> str | None:
        """The link's target, when the hook must follow the link. A target outside the workspace is ignored."""
        is_command = "command" in self._event.input and self._event.tool in self._host.tools
        if not (is_command and self._own_sandbox == "exempts exec" and os.path.isdir(self._link)):
            return None
        folder = os.path.realpath(self._link)
        return folder if within_any(folder, self._config.workspace.folders) else None
