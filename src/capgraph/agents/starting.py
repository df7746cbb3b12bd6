"""The three ways in which a conversation begins: afresh, as a fork, or from a transcript."""

from collections.abc import Sequence

from capgraph.agents.actor import Actor
from capgraph.agents.loop import Conversation
from capgraph.agents.prompts import system_prompt
from capgraph.agents.runtime import Runtime
from capgraph.agents.transcript import MAIN_FILE, VERSION, Header, ModeSet, Past, Transcript, find
from capgraph.agents.tree import Tree
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import Answer, Reply, ToolResult
from capgraph.core.rules import Mode, stricter_mode
from capgraph.wire.thread import Entry, Thread

_TAKEN_OVER = ToolResult.of("This call is the original agent's to see through.")


def begin(actor: Actor, description: str = "", entries: Sequence[Entry] = ()) -> Conversation:
    """A conversation with its own system prompt, after whatever is already on record."""
    _open_transcript(actor)
    thread = Thread.restore(
        actor.model,
        system_prompt(actor),
        entries,
        extra_body=actor.tree.models.settings.extra_body,
        announce_tokens=actor.runtime.environment.search.announce_tokens,
        record=actor.record,
    )
    actor.load(thread.found)
    return Conversation(actor, thread, description)


def fork(actor: Actor, original: Thread, description: str) -> Conversation:
    """The calls of the turn that forks get one fixed answer, so that all its forks share their prefix."""
    _open_transcript(actor)
    thread = original.fork(record=actor.record)
    last = thread.messages[-1] if thread.messages else None
    for call in last.calls if isinstance(last, Reply) else ():
        thread.append(Answer(call.id, _TAKEN_OVER))
    return Conversation(actor, thread, description)


def resume(runtime: Runtime, wanted: str, *, name: str | None = None, mode: Mode | None = None) -> tuple[Actor, Past]:
    """The main thread of a stored conversation. Unless told otherwise it is the same agent, in no looser a mode."""
    root = runtime.config.workspace.root
    tree = Tree(runtime, find(root, wanted))
    transcript = Transcript.of(root, tree.id)
    transcript.claim()
    try:
        past = Past(transcript.read())
        if past.header is None:
            raise CapgraphError(f"Conversation {tree.id} ended before anything was recorded. Start a new one.")
        tree.models.last_run = past.header.settings
        actor = Actor.main(runtime, runtime.definition(name or past.header.name), mode=mode, tree=tree)
    except BaseException:
        transcript.close()
        raise
    actor.id, actor.transcript = past.header.agent, transcript
    if past.mode and not mode:
        actor.switch_mode(stricter_mode(past.mode, actor.mode))
    for text in past.undelivered:
        actor.inbox.put_back(text)
    for task_id, description in past.unfinished.items():
        actor.inbox.post(f"Background task {task_id} ({description}) was lost when the last run ended.", ended=task_id)
    return actor, past


def _open_transcript(actor: Actor) -> None:
    parent = actor.parent.id if actor.parent else None
    if actor.transcript is None:
        file = f"{actor.id}.jsonl" if parent else MAIN_FILE
        actor.transcript = Transcript.of(actor.workspace.root, actor.tree.id, file)
        if not parent:
            actor.transcript.claim()
    name = None if actor.definition is MAIN else actor.definition.name
    where = actor.tree.models.settings
    actor.record(Header(VERSION, actor.id, name, actor.role, parent, actor.model.id, where.provider, where.base_url))
    actor.record(ModeSet(actor.mode))
