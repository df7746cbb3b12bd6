"""Trust in what a project's own files would run or allow.

Each such thing is a claim, approved by a hash of its content. So a pull that changes one server's command holds
that server back and nothing else, and an edit that only tightens needs no new approval.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from hashlib import file_digest, sha256
from typing import Any

from msgspec import Struct, json

from capgraph.config.stored_set import StoredSet
from capgraph.config.syntax.text import MAX_BYTES
from capgraph.core.diagnostics import Diagnostic, Source, Topic
from capgraph.core.paths import within
from capgraph.core.redaction import Redactor
from capgraph.core.settings import ServerConfig
from capgraph.core.text import printable, some

REMEDY = "review it with `capgraph trust`, or pass --trust for one run"

_SCRIPTS = (".py", ".sh", ".bash", ".zsh", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php", ".ps1", ".bat", ".cmd")
_ROOT_VARIABLE = r"""["']?\$\{?(?:CLAUDE_PROJECT_DIR|workspaceFolder)\}?["']?"""


class Claim(Struct, frozen=True):
    """One thing that a project asks for."""

    what: str
    """The setting, such as `mcp.git` or `permissions.allow`."""
    content: Any
    """Its value as written, with variables unexpanded."""
    source: Source
    scripts: tuple[str, ...]
    """The project's scripts that it names. Their content is part of the digest."""
    digest: str
    granted: bool

    def __str__(self) -> str:
        """In full, safe to print, and without the secrets that are written into it."""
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

    def notes(self) -> list[Diagnostic]:
        """One note for all that is waiting."""
        counts = Counter(claim.what for claim in self.pending)
        if not counts:
            return []
        parts = [what if count == 1 else f"{what} ({count})" for what, count in counts.items()]
        message = printable(f"waiting for trust: {some(parts, 8)}")
        return [Diagnostic("note", message, self.pending[0].source, REMEDY, Topic("trust"))]


def trust_store(root: str) -> StoredSet:
    return StoredSet(root, "trust.json", "approved")


class TrustGate:
    """Answers whether a claim is approved, and keeps the list of those made. `approved=None` approves all."""

    def __init__(self, root: str, approved: Collection[str] | None) -> None:
        self._root = root
        self._approved = approved
        self.claims: list[Claim] = []

    def admits(self, what: str, content: Any, source: Source, words: Sequence[str] = (), cwd: str = "") -> bool:
        """`words` are those of the command that it would run in `cwd`, if any."""
        scripts = dict(self._scripts(words, cwd)) if words else {}
        digest = sha256(json.encode([ascii(what), content, list(scripts.values())], order="sorted")).hexdigest()
        granted = self._approved is None or digest in self._approved
        self.claims.append(Claim(what, content, source, tuple(scripts), digest, granted))
        return granted

    def _scripts(self, words: Sequence[str], cwd: str) -> Iterable[tuple[str, str]]:
        for name in named_programs(self._root, words, cwd):
            if os.path.isfile(path := os.path.join(self._root, name)):
                with suppress(OSError), open(path, "rb") as file:
                    if name.endswith(_SCRIPTS) or file.peek().startswith(b"#!"):  # a binary changes with each build
                        yield name, file_digest(file, "sha256").hexdigest()


def named_programs(root: str, words: Sequence[str], cwd: str = "") -> Iterable[str]:
    """What a command run in `cwd` starts with, and the scripts that it names, if they are inside the project.

    They are given from the root, whether or not they exist.
    """

    def resolved(word: str) -> str:
        return re.sub(_ROOT_VARIABLE, lambda _: root, word).strip("\"'")

    line = " ".join(words)
    starts = {word for word in (*words[:1], *re.findall(r"(?:^|[;&|(])\s*([^\s;&|()]+)", line)) if "/" in word}
    for word in (*words, *re.split(r"[\s;&|()=]+", line)):
        if word in starts or word.rstrip("\"'").endswith(_SCRIPTS):
            path = os.path.normpath(os.path.join(root, resolved(cwd), resolved(word)))
            if within(path, root):
                yield os.path.relpath(path, root)
