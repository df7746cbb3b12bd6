"""The ways in which a conversation begins: afresh, as a fork, or from a transcript."""

import os

from capgraph.agents.actor import Actor, actor_for
from capgraph.agents.loop import AgentLoop
from capgraph.agents.prompts import system_prompt
from capgraph.agents.records import Header, ModeSet
from capgraph.agents.runtime import Runtime
from capgraph.agents.transcript import VERSION, Past
from capgraph.agents.tree import NOBODY, Owner, Tree
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import Answer, Reply, ToolResult
from capgraph.core.redaction import MASK, Redactor
from capgraph.core.rules import Mode, stricter_mode
from capgraph.core.tables import UNTRUSTED
from capgraph.wire.message_thread import Thread

_TAKEN_OVER = ToolResult.of("This call is the original agent's to see through.")


def begin(actor: Actor, description: str = "") -> AgentLoop:
    """A conversation with its own system prompt, after whatever the agent has said before."""
    settings = actor.tree.models.settings
    if MASK in (settings.base_url or ""):
        raise CapgraphError(f"The secret in {settings.base_url} was not stored. Give the base URL again.")
    entries = actor.thread.entries if actor.thread else actor.past.entries if actor.past else ()
    open_transcript(actor)
    thread = Thread.restore(
        actor.model,
        system_prompt(actor),
        entries,
        extra_body=settings.extra_body,
        announce_tokens=actor.runtime.environment.search.announce_tokens,
        record=actor.record,
    )
    actor.past = None
    actor.load(thread.found)
    return AgentLoop(actor, thread, description)


def fork(actor: Actor, original: Thread, description: str) -> AgentLoop:
    """The calls of the turn that forks get one fixed answer, so that all its forks share their prefix."""
    open_transcript(actor)
    thread = original.fork(record=actor.record)
    last = thread.messages[-1] if thread.messages else None
    for call in last.calls if isinstance(last, Reply) else ():
        thread.append(Answer(call.id, _TAKEN_OVER))
    return AgentLoop(actor, thread, description)


def open_transcript(actor: Actor) -> None:
    """Start recording, from the agent's present mode and facts."""
    is_new, tree = actor.transcript is None, actor.tree
    if is_new:
        actor.transcript = tree.transcripts.open(actor.id) if actor.call_id else tree.transcripts.create()
        actor.started_in = actor.facts.cwd
    where = tree.models.settings
    header = Header(
        VERSION,
        actor.id,
        None if actor.definition is MAIN else actor.definition.name,
        actor.role,
        actor.parent.id if actor.parent else None,
        actor.model.id,
        where.provider,
        where.base_url and Redactor(os.environ).text(where.base_url),
        actor.started_in,
        tree.owner.instructions,
        has_policy=tree.owner.policy is not None,
        restrictions=tree.restrictions,
        has_flow=tree.policy.flow.enabled,
    )
    actor.record(header)
    actor.record(ModeSet(actor.mode))
    if is_new:
        actor.record(actor.facts.as_effects())


def resume(
    runtime: Runtime, wanted: str, owner: Owner = NOBODY, *, name: str | None = None, mode: Mode | None = None
) -> Actor:
    """The first agent of one of the owner's stored conversations, or of the newest for `last`."""
    conversations = runtime.store.conversations(owner.name)
    if wanted != "last" and conversations.exists(wanted):
        return restore(Tree(runtime, wanted, owner), name=name, mode=mode)
    newest = conversations.latest(5)
    if wanted == "last" and newest:
        return restore(Tree(runtime, newest[0], owner), name=name, mode=mode)
    known = f"The latest are: {', '.join(newest)}." if newest else "It has none yet."
    whose = f"Principal {owner.name}" if owner.name else "This project"
    raise CapgraphError(f"{whose} has no conversation {wanted!r}. {known}")


def restore(tree: Tree, *, name: str | None = None, mode: Mode | None = None) -> Actor:
    """Unless told otherwise it is the same agent, in no looser a mode."""
    transcript = tree.transcripts.open()
    try:
        past = Past(tree.transcripts.read())
        if (header := past.header) is None:
            raise CapgraphError(f"Conversation {tree.id} ended before anything was recorded. Start a new one.")
        tree.adopt(header)
        actor = actor_for(tree.runtime, name or header.name, header.role, mode, tree=tree)
    except BaseException:
        transcript.close()
        raise
    actor.restore(header.agent, transcript, past)
    tree.team.restore(past.shared_tasks)
    if past.has_unlabelled_calls and tree.policy.flow.enabled:
        tree.history.assume({UNTRUSTED: "calls that this conversation made while [flow] was off"})
    if past.mode and not mode:
        actor.switch_mode(stricter_mode(past.mode, actor.mode))
    return actor


def restore_child(child: Actor, agent_id: str) -> None:
    """Make a new child the subagent that paused under this id."""
    transcripts = child.tree.transcripts
    past = Past(transcripts.read(agent_id))
    child.restore(agent_id, transcripts.open(agent_id), past)
    if past.mode:
        child.switch_mode(past.mode)
