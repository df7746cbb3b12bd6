"""What the user has approved for one project. It is kept in the user's state folder, where no pull can change it.

Each thing that a project's files would run or allow is a claim, approved by a hash of its content. So a pull that
changes one server's command holds back that server and nothing else, and an edit that only tightens needs no new
approval. A server or hook that the user defined is a claim too if it would run a file from the project.

The rules that the user answered "always allow" to are stored beside the claims.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, Struct, json

from capgraph.config.commands import explicit_scripts, scripts_of
from capgraph.config.files import MAX_BYTES, read_text
from capgraph.config.syntax.nodes import Malformed
from capgraph.core.diagnostics import CapgraphError, Diagnostic, Source, Topic
from capgraph.core.json_values import json_digest
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Rule
from capgraph.core.settings import ServerConfig
from capgraph.core.text import printable, some
from capgraph.policy.rules.parse import parse_rule
from capgraph.system.files import locked, write_atomic
from capgraph.system.folders import project_folder
from capgraph.system.programs import is_marked_as_script, script_digest

VERSION = 1

REMEDY = "review it with `capgraph trust`, or pass --trust for one run"


class Claim(Struct, frozen=True):
    """One thing that a project asks for."""

    what: str
    """The setting, such as `mcp.git` or `permissions.allow`."""
    content: Any
    """The value as written, with variables unexpanded."""
    source: Source
    scripts: tuple[str, ...]
    """The project's scripts that its command names. Their content is part of the digest."""
    digest: str
    granted: bool

    def __str__(self) -> str:
        """The whole claim, safe to print, with its secrets masked."""
        url = self.content.get("url") if isinstance(self.content, dict) else None
        redactor = Redactor(servers=[ServerConfig(name=self.what, url=str(url))], for_review=True)
        content = redactor.value(self.content, self.what.rpartition(".")[2])
        shown = f"{self.what} = {json.format(json.encode(content), indent=0).decode()}"
        return printable(shown + (f", with {', '.join(self.scripts)}" if self.scripts else ""), MAX_BYTES)


class Trust(Struct, frozen=True):
    root: str
    claims: tuple[Claim, ...] = ()
    strict: bool = False
    """No agent that a user or a project defines may bring a server of its own."""

    @property
    def pending(self) -> tuple[Claim, ...]:
        return tuple(claim for claim in self.claims if not claim.granted)

    def grant(self) -> None:
        """Approve these claims as they were when loaded, whatever the files say by now."""
        trust_store(self.root).add(claim.digest for claim in self.claims)

    def revoke(self) -> bool:
        """Withdraw all trust in the project, and say whether it had any."""
        return trust_store(self.root).clear()

    def remember(self, rules: Iterable[Rule | str]) -> None:
        """Allow these rules in the project from now on: all of them, or none if one does not parse."""
        approvals_store(self.root).add([parse_rule(str(rule)).text for rule in rules])

    def forget(self) -> bool:
        """Drop the remembered rules, and say whether there were any."""
        return approvals_store(self.root).clear()

    def notes(self) -> list[Diagnostic]:
        """One note that lists the pending claims, if there are any."""
        counts = Counter(claim.what for claim in self.pending)
        if not counts:
            return []
        parts = [what if count == 1 else f"{what} ({count})" for what, count in counts.items()]
        message = printable(f"waiting for trust: {some(parts, 8)}")
        return [Diagnostic("note", message, self.pending[0].source, REMEDY, Topic("trust"))]


class TrustGate:
    """Answers whether a claim is approved, and records every claim made. `approved=None` approves all."""

    def __init__(self, root: str, approved: Collection[str] | None) -> None:
        self._root = root
        self._approved = approved
        self.claims: list[Claim] = []

    def admits(self, what: str, content: Any, source: Source, words: Sequence[str] = (), cwd: str = "") -> bool:
        """`words` is the command that the claim would run in `cwd`, if any."""
        scripts = self._digests(words, cwd) if words else {}
        explicit = self._explicit(scripts, words, cwd) if scripts else []
        digest = first = json_digest(ascii(what), content, [scripts[name] for name in explicit])
        if others := [scripts[name] for name in scripts if name not in explicit]:
            digest += f":{json_digest(*others)}"
        granted = self._approved is None or digest in self._approved or self._has_old_approval(first)
        self.claims.append(Claim(what, content, source, tuple(filter(scripts.get, scripts)), digest, granted))
        return granted

    def _explicit(self, scripts: Mapping[str, str], words: Sequence[str], cwd: str) -> list[str]:
        """The scripts that count in the first half of a digest. Older approvals stored only that half."""
        named = dict.fromkeys(explicit_scripts(self._root, words, cwd))
        return [name for name in named if scripts[name] and is_marked_as_script(os.path.join(self._root, name))]

    def _has_old_approval(self, first: str) -> bool:
        """Whether only the digest's first half is stored. Such an approval holds until `upgrade` stores the whole."""
        approved = self._approved or ()
        return first in approved and not any(digest.startswith(f"{first}:") for digest in approved)

    def upgrade(self) -> None:
        """Store the full digest of each claim that the first release approved, so that its next edit is noticed."""
        approved = self._approved or ()
        if approved and (full := [each.digest for each in self.claims if each.granted and each.digest not in approved]):
            with suppress(CapgraphError):  # calls are refused anyway while the state folder cannot be written
                trust_store(self._root).add(full)

    def pins(self, words: Sequence[str]) -> tuple[tuple[str, str], ...]:
        """The path and digest of each script that a command names, so that a later edit can be noticed."""
        digests = {} if self._approved is None else self._digests(words, "")
        return tuple((os.path.join(self._root, name), digest) for name, digest in digests.items())

    def _digests(self, words: Sequence[str], cwd: str) -> dict[str, str]:
        names = scripts_of(self._root, words, cwd)
        return {name: script_digest(os.path.join(self._root, name)) for name in names}


class StoredSet:
    """A versioned set of strings in a file, which several processes may add to at once."""

    def __init__(self, root: str | os.PathLike[str], name: str, key: str) -> None:
        self.root = os.path.realpath(root)
        self.path = project_folder(self.root, name)
        self._key = key

    def read(self) -> list[str]:
        """Raises `Malformed`."""
        text = read_text(self.path)
        if text is None:
            return []
        with suppress(DecodeError, RecursionError):
            match json.decode(text):
                case {"version": int(version)} if version > VERSION:
                    message = f"a newer capgraph wrote this file (format {version}; this one reads {VERSION})"
                    raise Malformed(message, remedy="upgrade capgraph, or delete the file to start afresh")
                case {"version": int(), self._key: list(items)} if all(isinstance(item, str) for item in items):
                    return items
        raise Malformed("the file is damaged", remedy="mend it, or delete it to start afresh")

    def add(self, items: Iterable[str]) -> None:
        """Raises `CapgraphError`, and changes nothing, if the file cannot be read."""
        try:
            with locked(f"{self.path}.lock"):
                merged = list(dict.fromkeys([*self.read(), *items]))
                document = json.encode({"version": VERSION, "project": ascii(self.root)[1:-1], self._key: merged})
                write_atomic(self.path, json.format(document) + b"\n", mode=0o600)
        except Malformed as fault:
            raise CapgraphError(f"{self.path}: {fault} ({fault.remedy})") from None
        except OSError as error:
            raise self._unwritable(error) from None

    def clear(self) -> bool:
        """Whether there was anything to clear."""
        if not os.path.lexists(self.path):
            return False
        try:
            with locked(f"{self.path}.lock"), suppress(FileNotFoundError):
                os.unlink(self.path)
        except OSError as error:
            raise self._unwritable(error) from None
        return True

    def _unwritable(self, error: OSError) -> CapgraphError:
        return CapgraphError(f"cannot write {self.path}: {error.strerror} (XDG_STATE_HOME moves this folder)")


def trust_store(root: str) -> StoredSet:
    return StoredSet(root, "trust.json", "approved")


def approvals_store(root: str | os.PathLike[str]) -> StoredSet:
    return StoredSet(root, "approvals.json", "allow")
