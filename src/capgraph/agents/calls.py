"""An agent's calls: a single one that a program makes, or those of one reply."""

import os

from capgraph.agents.actor import Actor
from capgraph.core.calls import Outcome, Paused, Pending
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer
from capgraph.core.tools import Json
from capgraph.executor import prepare
from capgraph.executor.context import RunOptions


async def call(actor: Actor, name: str, given: Json | str, *, pause: bool = False) -> Outcome:
    """Run one call through the executor, loading its tool first if that is deferred."""
    request = prepare.written(actor.view, name, given, f"call_{os.urandom(6).hex()}")
    if actor.graph.state(meant := prepare.unwrap(request, actor.graph).name) == "deferred":
        actor.load([meant])
    options = RunOptions(elicitor=actor.elicitor, pause=pause, direct=True)
    [outcome] = await actor.runtime.executor.run(actor, actor.graph, [request], options)
    return outcome


async def finish_turn(actor: Actor, graph: ToolGraph, *, pause: bool) -> str | None:
    """Run the calls of `actor.turn` that have no answer yet. Gives the reason if a hook stops the agent.

    Raises `Paused` if any of them has to wait.
    """
    turn = actor.turn
    turn.pause = pause

    def keep(outcome: Outcome) -> None:
        if isinstance(outcome, Pending):
            return actor.record_waiting()
        turn.answer(answer := Answer(outcome.call.id, outcome.result))
        actor.record(answer)
        is_visible = graph.state(prepare.unwrap(outcome.call, graph).name) != "removed"  # a parent's model reads these
        if outcome.decision and outcome.decision.verdict != "allow" and is_visible:
            for told in actor.lineage():
                whose = "" if told is actor else f"{actor.definition.name}: "
                told.refused.append(f"{whose}{outcome.call.name} ({outcome.decision})")
        return None

    options = RunOptions(
        elicitor=actor.elicitor,
        pause=pause,
        stable_ids=True,
        resumed={call_id: subagent is not None for call_id, subagent in turn.waiting.items()},
        on_wait=actor.record_waiting,
        on_outcome=keep,
    )
    actor.require_transcript()
    calls = [call for call in turn.calls if call.id not in turn.answers]
    outcomes = await actor.runtime.executor.run(actor, graph, calls, options)
    if pending := [outcome for outcome in outcomes if isinstance(outcome, Pending)]:
        actor.require_transcript()
        raise Paused([approval for outcome in pending for approval in outcome.approvals])
    return next((outcome.stop for outcome in outcomes if not isinstance(outcome, Pending) and outcome.stop), None)
