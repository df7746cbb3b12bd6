"""An agent's calls: a single one that a program makes, or those of one reply."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress

from capgraph.agents.actor import Actor
from capgraph.agents.records import Asked
from capgraph.core.calls import Outcome, Paused, Pending
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer
from capgraph.core.tools import Json
from capgraph.executor import prepare
from capgraph.executor.context import RunOptions
from capgraph.store.backend import StoreDown
from capgraph.store.store import Store
from capgraph.system.cancellation import uninterrupted


async def call(actor: Actor, name: str, given: Json | str, *, pause: bool = False) -> Outcome:
    """Run one call through the executor, loading its tool first if that is deferred."""
    view = actor.view
    request, graph = prepare.as_call(view, name, given, f"call_{os.urandom(6).hex()}"), view.graph
    if graph.state(meant := prepare.unwrap(request, graph).name) == "deferred":
        actor.load([meant])
        graph = actor.graph
    options = RunOptions(elicitor=actor.elicitor, pause=pause, direct=True)
    [outcome] = await actor.runtime.executor.run(actor, graph, [request], options)
    return outcome


async def finish_turn(actor: Actor, graph: ToolGraph, *, pause: bool) -> str | None:
    """Run the calls of `actor.turn` that have no answer yet. Gives the reason if a hook stops the agent.

    Raises `Paused` if any of them has to wait.
    """
    turn = actor.turn
    turn.pause = pause

    def keep(outcome: Outcome) -> None:
        if isinstance(outcome, Pending):
            asked = Asked(tuple(approval.id for approval in outcome.approvals))
            turn.approvals.update(asked.approvals)
            actor.record_waiting()
            actor.record(asked)
            return
        turn.answer(answer := Answer(outcome.call.id, outcome.result))
        actor.record(answer)
        is_visible = graph.state(prepare.unwrap(outcome.call, graph).name) != "removed"  # a parent's model reads these
        if outcome.decision and outcome.decision.verdict != "allow" and is_visible:
            for told in actor.lineage():
                whose = "" if told is actor else f"{actor.definition.name}: "
                told.refused.append(f"{whose}{outcome.call.name} ({outcome.decision})")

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
    try:
        outcomes = await actor.runtime.executor.run(actor, graph, calls, options)
    except asyncio.CancelledError:
        await uninterrupted(_withdraw(actor.runtime.store, turn.approvals))
        raise
    if pending := [outcome for outcome in outcomes if isinstance(outcome, Pending)]:
        actor.require_transcript()
        raise Paused([approval for outcome in pending for approval in outcome.approvals])
    await _withdraw(actor.runtime.store, turn.approvals)
    return next((outcome.stop for outcome in outcomes if not isinstance(outcome, Pending) and outcome.stop), None)


async def _withdraw(store: Store, approvals: Iterable[str]) -> None:
    """A call may end without using its approval, when cancelled or settled by a new rule. Nobody is still asked."""
    with suppress(StoreDown):  # they expire anyway
        for id in approvals:
            if stored := await store.run(store.approvals.get, id):
                await store.run(store.approvals.withdraw, stored.key)
