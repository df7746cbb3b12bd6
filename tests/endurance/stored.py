"""Each kind of stored file: how the product adds an item to it, and which items the product then finds there."""

import asyncio
import json
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from capgraph.agents.transcript import Posted, Transcript, Transcripts
from capgraph.cli.main import capgraph
from capgraph.cli.terminal.composer import StoredHistory
from capgraph.config.snapshot import read_snapshot
from capgraph.config.trust import approvals_store, remember, trust_store
from capgraph.core.diagnostics import CapgraphError
from capgraph.executor.audit import AuditLog
from capgraph.mcp.tokens import TokenFile
from capgraph.store.store import Store
from capgraph.system.folders import project_folder
from capgraph.tools.search.vector_cache import VectorCache
from tests.support.servers import definition, entry

PADDING = " " + "-" * 3_900
"""With it a line nearly always needs a new block of the disk."""
_TOKENS = "http://127.0.0.1/mcp"


def state(project, *parts):
    return Path(project_folder(str(project.root), *parts))


def audited(project):
    return list(AuditLog(str(state(project, "audit.jsonl"))).entries())


def command(project, *words):
    """Run the command in this process. A failure raises `CapgraphError` with what it printed."""
    done = CliRunner().invoke(capgraph, ["-C", str(project.root), "--trust", *words], catch_exceptions=False)
    if done.exit_code:
        raise CapgraphError(done.output)


def call(project, tool, **arguments):
    command(project, "call", tool, json.dumps(arguments), "--allow", tool)


@dataclass
class Kind:
    add: Callable
    """Takes the project and an item such as `item_1`. Raises `CapgraphError`, or says nothing if it is a cache."""
    read: Callable
    """Gives any value in whose text the items stand."""
    replaces: bool = False
    """Only the latest item is kept."""

    def items(self, project):
        return set(re.findall(r"item_\d+", str(self.read(project))))


def _transcripts(project):
    return Transcripts(Store(str(project.root)).conversations(), "conversation")


def _record(project, item):
    with closing(Transcript(_transcripts(project))) as transcript:
        transcript.open()
        transcript.write(Posted(item + PADDING * 2))
        transcript.require_sound()


def _log_in(project, item):
    try:
        asyncio.run(TokenFile(_TOKENS).compare_and_set(item, None, "token", None))
    except OSError as error:  # as the command line shows it
        raise CapgraphError(f"{error.filename}: {error.strerror}") from None


def _snapshot(project, item):
    servers = project.root.parent / f"{item}.json"
    servers.write_text(json.dumps({"mcpServers": {"one": entry([definition(item)])}}))
    command(project, "snapshot", "--all", "--mcp-config", str(servers))


def _history(project):
    def warn(text):
        raise CapgraphError(text)

    return StoredHistory(str(state(project, "history.jsonl")), warn)


def _embed(project, item):
    with closing(VectorCache("model")) as cache:
        cache.put(item, (item + PADDING).encode())


def _embedded(project):
    cache = VectorCache("model")
    return [cache.get(f"item_{number}") for number in range(2_000)]


def _edit(project, item):
    call(project, "Edit", file_path="notes.txt", old_string="END", new_string=f"{item}\nEND")


def _whole_notes(project):
    text = (project.root / "notes.txt").read_text()
    assert text.endswith("END")
    return text


KINDS = {
    "trust": Kind(
        lambda project, item: trust_store(str(project.root)).add([item]),
        lambda project: trust_store(str(project.root)).read(),
    ),
    "approvals": Kind(
        lambda project, item: remember(project.root, [f"Bash({item})"]),
        lambda project: approvals_store(project.root).read(),
    ),
    "audit log": Kind(lambda project, item: call(project, "Glob", pattern=item + PADDING), audited),
    "transcript": Kind(_record, lambda project: _transcripts(project).read()),
    "tokens": Kind(_log_in, lambda project: TokenFile(_TOKENS).read()),
    "snapshot": Kind(
        _snapshot, lambda project: read_snapshot(str(project.root / "capgraph.snapshot.json")), replaces=True
    ),
    "history": Kind(
        lambda project, item: _history(project).store_string(item + PADDING * 2),
        lambda project: _history(project).load_history_strings(),
    ),
    "embeddings": Kind(_embed, _embedded),
    "Write": Kind(
        lambda project, item: call(project, "Write", file_path="notes.txt", content=f"{item}\nEND"),
        _whole_notes,
        replaces=True,
    ),
    "Edit": Kind(_edit, _whole_notes),
}
