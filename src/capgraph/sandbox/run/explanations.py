"""Telling the model what the sandbox blocked, and what would allow it.

The supervisor's journal has most blocks, whether or not the program complained. The command's own output covers the
rest, and everything where there is no supervisor. A path is blamed on the sandbox only if the layout closes it.
"""

import os
import re
import shlex
from collections.abc import Iterator
from itertools import islice

from capgraph.core.paths import ancestors, within, within_any
from capgraph.policy.protections import BUILT_IN, is_protected
from capgraph.policy.rules.paths import shown
from capgraph.sandbox.boundary import cite
from capgraph.sandbox.journal import CommandJournal
from capgraph.sandbox.layout import TEMP, nearest_existing
from capgraph.sandbox.run.job import Job

_REFUSAL = re.compile(
    r"read-only file system|permission denied|operation not permitted|resource busy|EROFS|EACCES|EPERM"
    r"|can only add regular files|unsupported file type"  # git, on meeting a hidden file
    r"|(?P<absent>no such file|ENOENT)",
    re.IGNORECASE,
)
# These stay text until a command needs them, since compiling them would slow every `exec`.
_OFFLINE = (
    r"(?i)could ?n.t (?:resolve|connect)|name resolution|network is unreachable|failed to (?:connect|establish)"
    r"|unable to connect|connection refused|name or service not known|nodename nor servname|EAI_AGAIN|ENOTFOUND"
    r"|ENETUNREACH"
)
_QUOTED = r"""(?<!\w)['"‘`]([^'"‘’`]+)['"’`]"""
_BEFORE_COLON = r"([^\s:'\"‘’`]+): "
_OPTIONAL = (".netrc", ".npmrc", ".git-credentials")
"""Programs look for these each time that they run, so they are worth a note only when the command failed."""
_NO_FILES = ("/dev", "/proc", "/sys")
_MOST_LINES, _MOST_NOTES, _LONGEST = 100, 6, 1000


def explain_blocks(job: Job, journal: CommandJournal, status: int | None, output: str) -> list[str]:
    explainer = _BlockExplainer(job, journal, status)
    complaints = list(explainer.files_in_output(output))  # first, since these name files more exactly
    files, network = [*explainer.files_in_journal(), *complaints], explainer.connections(output)
    return [note for notes in (files, network) for note in [*dict.fromkeys(filter(None, notes))][:_MOST_NOTES]]


class _BlockExplainer:
    def __init__(self, job: Job, journal: CommandJournal, status: int | None) -> None:
        self._job, self._journal, self._has_failed = job, journal, bool(status)
        self._boundary, self._layout = job.sandbox.boundary, job.plan.layout
        self._explained: set[str] = set()

    def files_in_journal(self) -> Iterator[str | None]:
        journal = self._journal
        for subject in journal.subjects("git"):
            command, _, path = subject.rpartition("\n")
            yield (
                f"The sandbox did not start `{command}`, which would have stopped halfway: it changes"
                f" {self._name(path)}, which is closed. Run it as a command of its own, which asks for approval."
            )
        # `ls -l` and `git status` look at every file, and say so themselves if that fails.
        looked = journal.subjects("looked") if self._job.sandboxed.programs == "any" else ()
        for path in (*journal.subjects("read"), *looked):
            if any(other.startswith(f"{path}/") for other in self._explained):
                continue  # a file inside was explained, and opening that file is the narrower remedy
            is_optional = os.path.dirname(path) == self._boundary.workspace.home and path.endswith(_OPTIONAL)
            if self._has_failed or not is_optional:
                yield self._hidden(path)
        for path in journal.subjects("write"):
            if "/__pycache__" not in path:
                yield self._unwritable(path)
        yield from map(self._pinned, journal.subjects("pinned"))
        for path in journal.subjects("sealed"):
            yield (
                f"The sandbox refused to add or remove {self._name(path)}: Landlock can close a file only by sealing"
                f" the folders above it. {self._asking_by('touch -c', path)} and lifts the seal, or install bubblewrap."
            )

    def files_in_output(self, output: str) -> Iterator[str | None]:
        complaints = filter(None, (_REFUSAL.search(line[:_LONGEST]) for line in output.splitlines()))
        for found in islice(complaints, _MOST_LINES):
            line = found.string
            explain = self._in_real_temp if found["absent"] else self._refused
            notes = (explain(path, line.lower()) for path in _paths_in(line, self._job.cwd))
            yield from [note for note in notes if note][-1:]

    def connections(self, output: str) -> list[str]:
        subjects, has_failed = self._journal.subjects, self._has_failed
        notes = [*subjects("refused")]
        notes += (
            f"The sandbox refused a connection to {self._name(path)}, a socket of the host's. To allow it, add"
            f' "{path}" to sandbox.network.allowUnixSockets.'
            for path in subjects("socket")
        )
        if has_failed and subjects("listen"):  # some libraries bind a port just to learn whether there is IPv6
            notes.append(self._no_listening())
        notes += (f"The sandbox could not publish port {failure}." for failure in subjects("unpublished"))
        if subjects("direct") or (has_failed and subjects("dns")):
            notes.append(self._offline())
        if has_failed and not subjects("refused") and (ports := subjects("port")):
            nobody = (
                f"Nothing listens on port {', '.join(sorted(ports)[:3])} in this session's sandbox."
                " Start the server in the background, as a command of its own, and give it time."
            )
            notes.append(self._offline() if self._boundary.read_only else nobody)
        if not notes and not self._journal.is_supervised and has_failed and re.search(_OFFLINE, output):
            is_local = not self._job.sandbox.backend.has_namespaces and re.search(r"localhost|127\.0\.0\.1", output)
            notes.append(self._no_listening() if is_local and not self._boundary.read_only else self._offline())
        return notes

    def _refused(self, path: str, line: str) -> str | None:
        access = self._layout.zone(path).access
        if access == "none":
            is_git = "regular files" in line or "file type" in line
            return self._hidden(path) + " Git cannot add it: add other files by name." * is_git
        if access == "read":
            return self._unwritable(path)
        return self._pinned(path) if path in self._layout.pinned and ("busy" in line or "permitted" in line) else None

    def _in_real_temp(self, path: str, line: str) -> str | None:
        if self._layout.zone(path).path != TEMP or not os.path.exists(path):
            return None
        if os.path.lexists(self._job.sandbox.session.real_path(path)):
            return None
        return f'The sandbox has a /tmp of its own. To see the host\'s, add "{path}" to sandbox.filesystem.allowRead.'

    def _hidden(self, path: str) -> str:
        boundary, history = self._boundary, self._job.plan.history
        rule = boundary.hides(path)
        self._explained.add(path)
        if history and within(path, history.objects):
            path = history.objects
            why = f"git holds a copy of the denied {history.denied_file} there. Run git as a command of its own"
        elif within_any(path, boundary.private_folders):
            why = "capgraph's own files are there, and no setting opens them"
        elif rule is None:
            why = "a denied link leads to it, or it could not be searched for denied files"
        elif rule.text.startswith("sandbox."):
            why = f"it is denied by {cite(rule)}. sandbox.filesystem.allowRead can reopen a path inside a denied folder"
        elif boundary.read_denies.match(path):
            why = f"it is denied by {cite(rule)}, and only removing that rule would allow it"
        elif boundary.asks_to_read(path):
            why = f"{cite(rule)} asks first. {self._asking_by(': <', path)}"
        else:
            why = f'it is closed by a {BUILT_IN}. To open it, add "Read({self._name(path)})" to permissions.allow'
        return f"The command tried {self._name(path)}, which the sandbox hides: {why}."

    def _unwritable(self, path: str) -> str | None:
        boundary = self._boundary
        existing = nearest_existing(path)
        if not os.access(existing, os.W_OK) or (within_any(path, _NO_FILES) and existing != "/dev/shm"):
            return None  # it would have been refused outside too
        asking = self._asking_by("touch -c", path)
        if boundary.read_only:
            why = "it is read-only in plan mode and for read-only agents. Only $TMPDIR can be written"
        elif rule := boundary.write_denies.match(path) or boundary.read_denies.match(path):
            why = f"it is denied by {cite(rule)}, and only removing that rule would allow it"
        elif rule := boundary.write_asks.match(path):
            why = f"{cite(rule)} asks first. {asking}"
        elif boundary.protecting(path):
            why = f"it is protected. {asking}"
        elif within_any(path, boundary.writable) or is_protected(path.removesuffix(".lock"), boundary.workspace):
            leave = ", with dangerouslyDisableSandbox and approval" if boundary.settings.allow_unsandboxed else ""
            why = f"it is protected, and can only be changed outside the sandbox{leave}"
        else:
            grant, step = existing if os.path.isdir(existing) else os.path.dirname(existing), ""
            if grant == boundary.workspace.home and path != grant:  # too much to give for one file
                grant = next(place for place in ancestors(path) if os.path.dirname(place) == grant)
                step = "" if os.path.lexists(grant) else "create it and "
            why = f'to allow it, {step}add "{grant}" to sandbox.filesystem.allowWrite. For scratch files, use $TMPDIR'
        return f"The sandbox refused a write to {self._name(path)}: {why}."

    def _pinned(self, path: str) -> str:
        return f"The sandbox keeps {self._name(path)} in place, as it holds denied or protected files."

    def _no_listening(self) -> str:
        return (
            f"The sandbox refused a local port: {self._job.sandbox.backend.name} has no private network, so it would"
            " be open on this machine. To allow it, turn on sandbox.network.allowLocalBinding."
        )

    def _offline(self) -> str:
        if self._boundary.read_only:
            return "The sandbox has no network in plan mode and for read-only agents."
        return (
            "The sandbox refused a direct connection: only programs that use $HTTPS_PROXY reach the network, so use an"
            " https:// address in place of ssh. A program in sandbox.excludedCommands runs outside the sandbox."
        )

    def _name(self, path: str) -> str:
        return shown(path, self._boundary.workspace)

    def _asking_by(self, start: str, path: str) -> str:
        word = shlex.quote(os.path.relpath(path, self._job.cwd) if within(path, self._job.cwd) else path)
        return f"Start the command with `{start} {word} &&`, which asks for approval"


def _paths_in(line: str, cwd: str) -> Iterator[str]:
    """In an error message a path is quoted, or else stands before a colon, as the program's name does first."""
    bare = [found[1] for found in re.finditer(_BEFORE_COLON, line) if found.start()]
    for word in re.findall(_QUOTED, line) or bare:
        if "\0" not in word:
            yield os.path.realpath(os.path.join(cwd, word))
