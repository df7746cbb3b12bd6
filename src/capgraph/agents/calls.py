"""Submitting an actor's calls to the executor: a program's single call, or the calls of a model's reply.

A reply's calls are a `Turn`, whose progress goes to the transcript as it happens. So a turn that paused can be finished
by any process, and no call runs twice.
"""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from capgraph.agents.actor import Actor
from capgraph.agents.transcript import Asked, Waiting
from capgraph.core.calls import Outcome, Paused, Pending
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer
from capgraph.core.tools import Json
from capgraph.executor.batch import run_calls
from capgraph.executor.context import RunOptions
from capgraph.executor.prepare import as_call, unwrap
from capgraph.store.backend import StoreDown
from capgraph.store.store import Store
from capgraph.system.cancellation import uninterrupted


async def call_directly(actor: Actor, name: str, given: Json | str, *, pause: bool = False) -> Outcome:
    """Run one call that a program or a person makes, loading its tool first if the tool is deferred."""
    view = actor.view()
    call, graph = as_call(view, name, given, f"call_{os.urandom(6).hex()}"), view.graph
    if graph.state(tool := unwrap(call, graph).name) == "deferred":
        actor.load([tool])
        graph = actor.graph
    [outcome] = await run_calls(actor, graph, [call], RunOptions(pause=pause, direct=True))
    return outcome


async def finish_turn(actor: Actor, graph: ToolGraph, *, pause: bool) -> str | None:
    """Run the calls of `actor.turn` that have no answer yet. Returns the reason if a hook stops the agent.

    Raises `Paused` if any call has to wait for approval.
    """
    turn = actor.turn
    turn.pause = pause

    def record(outcome: Outcome) -> None:
        if isinstance(outcome, Pending):
            asked = Asked(tuple(approval.id for approval in outcome.approvals))
            turn.approvals.update(asked.approvals)
            _record_waiting(actor)
            actor.transcript.write(asked)
            return
        turn.answer(answer := Answer(outcome.call.id, outcome.result))
        actor.transcript.write(answer)
        if outcome.decision and outcome.decision.verdict != "allow":
            _note_refusal(actor, graph, outcome)

    options = RunOptions(
        pause=pause,
        stable_ids=True,
        resumed={call_id: subagent is not None for call_id, subagent in turn.waiting.items()},
        on_wait=lambda: _record_waiting(actor),
        on_outcome=record,
    )
    actor.transcript.require_writable()
    calls = [call for call in turn.calls if call.id not in turn.answers]
    try:
        outcomes = await run_calls(actor, graph, calls, options)
    except asyncio.CancelledError:
        await uninterrupted(_withdraw(actor.runtime.store, turn.approvals))
        raise
    if pending := [outcome for outcome in outcomes if isinstance(outcome, Pending)]:
        actor.transcript.require_writable()
        raise Paused([approval for outcome in pending for approval in outcome.approvals])
    await _withdraw(actor.runtime.store, turn.approvals)
    return next((outcome.stop for outcome in outcomes if not isinstance(outcome, Pending) and outcome.stop), None)


def _note_refusal(actor: Actor, graph: ToolGraph, outcome: Outcome) -> None:
    """List the call in the reports of this agent and its ancestors. A model reads those, so skip a removed tool."""
    if graph.state(unwrap(outcome.call, graph).name) != "removed":
        for ancestor in actor.lineage():
            whose = "" if ancestor is actor else f"{actor.definition.name}: "
            ancestor.refused.append(f"{whose}{outcome.call.name} ({outcome.decision})")


def _record_waiting(actor: Actor, subagents: Mapping[str, str] | None = None) -> None:
    """Note which calls of the turn have not started, here and in each ancestor that waits for this agent."""
    turn, parent = actor.turn, actor.parent
    unstarted = (call.id for call in turn.calls if call.id not in turn.started and call.id not in turn.answers)
    waiting = {**dict.fromkeys(unstarted), **turn.waiting, **(subagents or {})}
    if waiting != turn.waiting:
        turn.waiting = waiting
        actor.transcript.write(Waiting(waiting))
    if parent and not actor.detached and actor.call_id in parent.turn.started:
        _record_waiting(parent, {actor.call_id: actor.id})


async def _withdraw(store: Store, approvals: Iterable[str]) -> None:
    """Withdraw unused approvals. A call leaves its approval unused if it is cancelled, or a new rule settles it."""
    with suppress(StoreDown):  # they expire anyway
        for id in approvals:
            if stored := await store.run(store.approvals.get, id):
                await store.run(store.approvals.withdraw, stored.key)
