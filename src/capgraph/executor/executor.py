"""The calls of one reply. Neighbours that are safe for their input run together, and any other runs alone (R46).

Calls are admitted one by one, so prompts come in call order and each call is judged by what earlier ones left. A call
that waits for approval keeps its place: later calls pass it only if they could have run beside it.
"""

import asyncio
from collections.abc import Sequence

from capgraph.core.calls import Outcome, Pending
from capgraph.core.events import CallFinished, CallPaused, CallStarted
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall
from capgraph.executor.call import Call
from capgraph.executor.context import Caller, CallServices, RunOptions

__all__ = ["CallServices", "Executor"]

_CLEANUP_SECONDS = 10
_DEFAULTS = RunOptions()


class Executor:
    """One for a session."""

    def __init__(self, services: CallServices, *, parallel: int = 32) -> None:
        self._services = services
        self._parallel = parallel

    async def run(
        self, caller: Caller, graph: ToolGraph, calls: Sequence[ToolCall], options: RunOptions = _DEFAULTS
    ) -> list[Outcome]:
        """Run calls that were made against `graph`, and give their outcomes in call order."""
        batch = _Batch(caller, [Call(self._services, caller, graph, call, options) for call in calls], options)
        return await batch.run(self._parallel)


class _Batch:
    def __init__(self, caller: Caller, calls: Sequence[Call], options: RunOptions) -> None:
        self._caller = caller
        self._calls = calls
        self._options = options
        self._running: set[asyncio.Task[None]] = set()
        self._outcomes: dict[Call, Outcome] = {}
        self._pending: list[Call] = []
        self._started = 0
        self._applied = 0
        self._is_stopped = False
        """A hook has told the agent to stop, so none of its later calls starts."""

    async def run(self, parallel: int) -> list[Outcome]:
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            for call in self._calls:
                if len(self._running) >= parallel:
                    await self._wait(parallel - 1)
                await self._start(call)
                if task.cancelling() > cancellations:  # a tool swallowed the cancellation
                    raise asyncio.CancelledError
            if self._running:
                await self._wait(0)
        except BaseException:
            await self._abandon()
            raise
        return [self._outcomes[call] for call in self._calls]

    async def _start(self, call: Call) -> None:
        await call.prepare()
        if call.outcome is None and not call.concurrent and (self._running or self._options.await_turn):
            await self._wait(0)
            if self._options.await_turn:
                await self._options.await_turn(call.concurrent)
            await call.prepare()
        self._announce(call)
        if call.outcome is None and self._is_stopped:
            call.cancel()
        if call.outcome is None:
            await (call.hold() if self._is_held(call) else call.admit())
        if call.outcome is not None:
            self._report(call)
        elif call.concurrent and (self._running or call is not self._calls[-1]):
            self._running.add(asyncio.create_task(self._perform(call)))
        else:
            if self._running:  # a hook's rewrite may have made the call unsafe beside them
                await self._wait(0)
            await self._perform(call)

    def _is_held(self, call: Call) -> bool:
        return bool(self._pending) and any(not (call.concurrent and earlier.concurrent) for earlier in self._pending)

    async def _perform(self, call: Call) -> None:
        if self._options.await_turn:
            await self._options.await_turn(call.concurrent)
        await call.perform()
        self._report(call)

    async def _wait(self, most: int) -> None:
        """Until no more than this many are running."""
        while len(self._running) > most:
            done, self._running = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if not task.cancelled():
                    task.result()
            if any(task.cancelled() for task in done):  # by something other than this batch, such as a closing loop
                raise asyncio.CancelledError

    async def _abandon(self) -> None:
        for task in self._running:
            task.cancel()
        try:
            if self._running:
                await asyncio.wait(self._running, timeout=_CLEANUP_SECONDS)
        finally:
            for position, call in enumerate(self._calls):
                if position >= self._started:
                    self._announce(call)
                if call.outcome is None:
                    call.cancel()
                self._report(call)

    def _announce(self, call: Call) -> None:
        self._started += 1
        self._caller.emit(CallStarted(self._caller.id, call.meant))

    def _report(self, call: Call) -> None:
        if call in self._outcomes:
            return
        assert call.outcome
        self._outcomes[call] = outcome = call.outcome
        while self._applied < len(self._calls) and (turn := self._calls[self._applied]) in self._outcomes:
            self._applied += 1
            turn.change_agent()
        if self._options.on_outcome:
            self._options.on_outcome(outcome)
        if isinstance(outcome, Pending):
            self._pending.append(call)
            self._caller.emit(CallPaused(self._caller.id, call.meant, outcome.approvals))
        else:
            self._is_stopped |= outcome.stop is not None
            self._caller.emit(CallFinished(self._caller.id, call.meant, outcome.result, outcome.decision))
