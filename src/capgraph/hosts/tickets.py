"""Handing a judged command from the hook to `capgraph exec`, by way of the host.

The hook writes what it judged to a ticket in the state folder, which no confined command can reach, and gives the host

    capgraph exec --call TICKET 'the original command'

so a person who is asked still reads the original. `exec` takes the ticket once, and runs only the text that it holds.
"""

import os
import re
import shlex
import time
from contextlib import suppress
from hashlib import sha256

from msgspec import DecodeError, Struct, json

from capgraph.config.load import Overrides
from capgraph.core.actions import Sandboxed
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import Rule
from capgraph.hosts.host import HostEvent, program
from capgraph.hosts.undoing import PlannedChange
from capgraph.system.folders import user_folder

_GOOD_SECONDS = 24 * 3600
_REWRITTEN = r"(?s)(?:[^\s']|'[^']*')*capgraph'? exec --call [0-9a-f]{12} (.+?)( && cd -P (?:[^\s']+|'[^']*'))?"


class HookOptions(Struct, frozen=True):
    """What the hook's command line adds to the event."""

    root: str | None = None
    trust: bool = False
    overrides: Overrides = Overrides()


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
    """To be pointed at the folder that the command ends in."""


def issue(ticket: Ticket) -> str:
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
        os.unlink(_path(id))  # of two who try, one fails here
    except (FileNotFoundError, DecodeError):
        raise CapgraphError("this call has already run, or its ticket is gone. Send the plain command again") from None
    except OSError as error:
        raise CapgraphError(
            f"the command was started inside the host's own sandbox, where capgraph's cannot run ({error.strerror}). "
            "The user must run `capgraph install`, which exempts `capgraph exec` from it, and restart the host"
        ) from None
    if ticket.version != 1 or ticket.script != script or made < time.time() - _GOOD_SECONDS:
        raise CapgraphError("this is not the command that was judged, or it has waited too long. Send it again")
    return ticket


def original(command: str) -> str:
    """The command inside a rewritten one. Hosts report the rewritten form, and a model that sees it copies it."""
    if found := re.fullmatch(_REWRITTEN, command):
        with suppress(ValueError):
            [script] = shlex.split(found[1])
            if _quoted(script) == found[1]:
                return script
    return command


def link_for(*owner: str | None) -> str:
    return _path(f"{sha256(json.encode(owner)).hexdigest()[:24]}.cwd")


def _quoted(script: str) -> str:
    """One word that a person can still read."""
    return f'"{script}"' if "'" in script and not re.search(r'["$`\\!\n]', script) else shlex.quote(script)


def _discard_old() -> None:
    """Links, and the tickets of calls that a person declined."""
    for entry in os.scandir(_path()):
        with suppress(FileNotFoundError):
            if entry.stat(follow_symlinks=False).st_mtime < time.time() - _GOOD_SECONDS:
                os.unlink(entry.path)


def _path(*name: str) -> str:
    return user_folder("state", "tickets", *name)
