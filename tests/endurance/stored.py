"""Each kind of stored file: how the product adds an item to it, and which items the product then finds there.

Four readers and writers are used directly, here and nowhere else, because no entry point can do the same:

- `StoredHistory` runs only in an interactive terminal, which cannot be killed at a chosen step of its writing.
- `VectorCache` and `TokenFile` are keyed by the model and the server, and the released samples' no longer exist.
- `Transcripts` gives every field that was read, where a resume shows only those that reach the model.
"""

import asyncio
import json
import os
import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from capgraph import Busy, CapgraphError, Session, tool
from capgraph.agents.transcript import Transcripts
from capgraph.cli.terminal.composer import StoredHistory
from capgraph.config.load import load_config
from capgraph.mcp.tokens import TokenFile
from capgraph.store.store import Store
from capgraph.system.folders import project_folder
from capgraph.tools.search.vector_cache import VectorCache
from tests.support.project import InProcess
from tests.support.servers import definition, entry

PADDING = " " + "-" * 3_900
"""With it a line nearly always needs a new block of the disk."""
TOKENS_URL = "http://127.0.0.1/mcp"


def state(project, *parts):
    return Path(project_folder(str(project.root), *parts))


def command(project, *words):
    """Run the command in this process, and give its output. A failure raises `CapgraphError` with what it printed."""
    done = InProcess(project.root).cli(*words)
    if done.returncode:
        raise CapgraphError(done.stdout + done.stderr)
    return done.stdout


def audited(project):
    return json.loads(command(project, "log", "--json"))["entries"]


def typed_history(project):
    def warn(text):
        raise CapgraphError(text)

    return StoredHistory(str(state(project, "history.jsonl")), warn)


def token_file():
    return TokenFile(TOKENS_URL)


def vector_cache():
    return closing(VectorCache("model"))


def records(project, conversation):
    return json.loads(msgspec.json.encode(Transcripts(Store(str(project.root)).conversations(), conversation).read()))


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


def _trust(project, item):
    """Approves the claim of one new agent file, and none that an earlier, failed attempt has left pending."""
    project.agent(item, permissionMode="acceptEdits")
    trust = load_config(project.root).trust
    msgspec.structs.replace(
        trust, claims=[claim for claim in trust.claims if f"{item}.md" in str(claim.source)]
    ).grant()


def _trusted(project):
    return [claim.source for claim in load_config(project.root).trust.claims if claim.granted]


_DEFERRED = [tool(lambda: "", name=f"item_{number}", defer=True) for number in range(100)]


def _in_conversation(project, work):
    """Only one process at a time may hold a conversation, so try until this one does."""

    async def attempt():
        async with Session(project.root, tools=_DEFERRED, builtins=False) as session:
            return await work(await session.agent(conversation_id="conversation"))

    while True:
        with suppress(Busy):
            return asyncio.run(attempt())


def _find_tool(project, item):
    """A transcript holds which tools were found, and a conversation that may pause has a transcript."""
    search = {"type": "tool_use", "id": item, "name": "ToolSearch", "input": {"query": f"select:{item}"}}
    search["input"]["query"] += " " * 2 * len(PADDING)
    _in_conversation(project, lambda agent: agent.execute({"role": "assistant", "content": [search]}, on_ask="pause"))


def _found_tools(project):
    async def found(agent):
        return [each.name for each in agent.graph.found]

    return _in_conversation(project, found)


def _log_in(project, item):
    try:
        asyncio.run(token_file().compare_and_set(item, None, "token", None))
    except OSError as error:  # as the command line shows it
        raise CapgraphError(f"{error.filename}: {error.strerror}") from None


def _servers_file(project, offered):
    path = project.root.parent / f"{offered}-{os.getpid()}.json"
    path.write_text(json.dumps({"mcpServers": {"one": entry([definition(offered)])}}))
    return path


def _snapshot(project, item):
    command(project, "snapshot", "--all", "--mcp-config", _servers_file(project, item))


def _recorded_tools(project):
    shown = command(project, "show", "--offline", "--json", "--mcp-config", _servers_file(project, "never_started"))
    return [each["name"] for each in json.loads(shown)["tools"]]


def _embed(project, item):
    with vector_cache() as cache:
        cache.put(item, (item + PADDING).encode())


def _embedded(project):
    with vector_cache() as cache:
        return [cache.get(f"item_{number}") for number in range(2_000)]


def _edit(project, item):
    call(project, "Edit", file_path="notes.txt", old_string="END", new_string=f"{item}\nEND")


def _whole_notes(project):
    text = (project.root / "notes.txt").read_text()
    assert text.endswith("END")
    return text


KINDS = {
    "trust": Kind(_trust, _trusted),
    "approvals": Kind(
        lambda project, item: load_config(project.root).trust.remember([f"Bash({item})"]),
        lambda project: [rule.text for rule in load_config(project.root).policy.allow],
    ),
    "audit log": Kind(lambda project, item: call(project, "Glob", pattern=item + PADDING), audited),
    "transcript": Kind(_find_tool, _found_tools),
    "tokens": Kind(_log_in, lambda project: token_file().read()),
    "snapshot": Kind(_snapshot, _recorded_tools, replaces=True),
    "history": Kind(
        lambda project, item: typed_history(project).store_string(item + PADDING * 2),
        lambda project: typed_history(project).load_history_strings(),
    ),
    "embeddings": Kind(_embed, _embedded),
    "Write": Kind(
        lambda project, item: call(project, "Write", file_path="notes.txt", content=f"{item}\nEND"),
        _whole_notes,
        replaces=True,
    ),
    "Edit": Kind(_edit, _whole_notes),
}
