"""Starting an agent's transcript, and making the agent again from it."""

import os

from capgraph.agents.actor import Actor
from capgraph.agents.conversation import NOBODY, Conversation, Owner
from capgraph.agents.runtime import Runtime
from capgraph.agents.transcript import VERSION, Header, ModeSet, Replay
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Mode, stricter_mode
from capgraph.core.tables import UNTRUSTED


def write_header(actor: Actor) -> None:
    """Record what a resume needs, from the agent's present mode and facts. The first header opens the transcript."""
    conversation, transcript = actor.conversation, actor.transcript
    if is_new := not transcript.has_begun:
        if actor.call_id:
            transcript.open(actor.id)
        else:
            transcript.create()
        actor.started_in = actor.facts.cwd
    where = conversation.models.settings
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
        conversation.owner.instructions,
        has_policy=conversation.owner.policy is not None,
        restrictions=conversation.restrictions,
        has_flow=conversation.policy.flow.enabled,
    )
    transcript.write(header)
    transcript.write(ModeSet(actor.context.mode))
    if is_new:
        transcript.write(actor.facts.as_effects())


def resume(
    runtime: Runtime, wanted: str, owner: Owner = NOBODY, *, name: str | None = None, mode: Mode | None = None
) -> Actor:
    """Restore the owner's stored conversation whose id is `wanted`. The id `last` means the newest."""
    stored = runtime.store.conversations(owner.name)
    if wanted != "last" and stored.exists(wanted):
        return restore(Conversation(runtime, wanted, owner), name=name, mode=mode)
    newest = stored.latest(5)
    if wanted == "last" and newest:
        return restore(Conversation(runtime, newest[0], owner), name=name, mode=mode)
    known = f"The latest are: {', '.join(newest)}." if newest else "It has none yet."
    whose = f"Principal {owner.name}" if owner.name else "This project"
    raise CapgraphError(f"{whose} has no conversation {wanted!r}. {known}")


def restore(conversation: Conversation, *, name: str | None = None, mode: Mode | None = None) -> Actor:
    """Rebuild the main actor from its transcript. By default it keeps its definition, and its mode is no looser."""
    with conversation.transcripts.locked():
        replay = Replay(conversation.transcripts.read())
        if (header := replay.header) is None:
            raise CapgraphError(f"Conversation {conversation.id} ended before anything was recorded. Start a new one.")
        conversation.adopt(header)
        actor = Actor.named(conversation, name or header.name, header.role, mode)
        actor.transcript.open()
    actor.restore(header.agent, replay)
    conversation.team.restore(replay.shared_tasks)
    if replay.has_unlabelled_calls and conversation.policy.flow.enabled:
        conversation.history.assume({UNTRUSTED: "calls that this conversation made while [flow] was off"})
    if replay.mode and not mode:
        actor.switch_mode(stricter_mode(replay.mode, actor.context.mode))
    return actor


def restore_child(child: Actor, agent_id: str) -> None:
    """Give a newly made child the state of the subagent that paused under `agent_id`."""
    replay = Replay(child.conversation.transcripts.read(agent_id))
    child.transcript.open(agent_id)
    child.restore(agent_id, replay)
    if replay.mode:
        child.switch_mode(replay.mode)
