"""Scheduling the calls of one reply. Adjacent `concurrent` calls run together, and any other call runs alone (R46).

Calls are authorised one at a time, so prompts come in call order and each verdict counts the calls before it.
A call that waits for approval keeps its place: a later call overtakes it only if both are `concurrent`.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from capgraph.core.calls import Outcome, Pending
from capgraph.core.events import CallFinished, CallPaused, CallStarted
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import ToolCall
from capgraph.executor.call import Call
from capgraph.executor.context import Caller, RunOptions

_PARALLEL_CALLS = 32
_CLEANUP_SECONDS = 10


async def run_calls(caller: Caller, graph: ToolGraph, calls: Sequence[ToolCall], options: RunOptions) -> list[Outcome]:
    """Run calls that were made against `graph`, and give their outcomes in call order."""
    return await _Batch(caller, [Call(caller, graph, call, options) for call in calls], options).run()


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
        """How many calls, from the first, have had their tool loads and mode switches applied."""
        self._is_stopped = False
        """A hook has told the agent to stop, so none of its later calls starts."""

    async def run(self) -> list[Outcome]:
        parallel = max(_PARALLEL_CALLS, self._caller.runtime.limits.live_agents)  # each foreground agent is one call
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            for call in self._calls:
                if len(self._running) >= parallel:
                    await self._wait_until_running(at_most=parallel - 1)
                await self._start(call)
                if task.cancelling() > cancellations:  # a tool swallowed the cancellation
                    raise asyncio.CancelledError
            if self._running:
                await self._wait_until_running(at_most=0)
        except BaseException:
            await self._cancel_all()
            raise
        return [self._outcomes[call] for call in self._calls]

    async def _start(self, call: Call) -> None:
        await call.prepare()
        if call.outcome is None and not call.concurrent and (self._running or self._options.await_turn):
            await self._wait_until_running(at_most=0)
            if self._options.await_turn:
                await self._options.await_turn(call.concurrent)
            await call.prepare()
        self._emit_started(call)
        if call.outcome is None and self._is_stopped:
            call.cancel()
        if call.outcome is None:
            await (call.hold() if self._is_held(call) else call.authorise())
        if call.outcome is not None:
            self._finish(call)
        elif call.concurrent and (self._running or call is not self._calls[-1]):
            self._running.add(asyncio.create_task(self._run_call(call)))
        else:
            if self._running:  # a hook's rewrite may have made the call non-concurrent
                await self._wait_until_running(at_most=0)
            await self._run_call(call)

    def _is_held(self, call: Call) -> bool:
        """Whether the call must follow an earlier call that waits for approval."""
        return bool(self._pending) and any(not (call.concurrent and earlier.concurrent) for earlier in self._pending)

    async def _run_call(self, call: Call) -> None:
        if self._options.await_turn:
            await self._options.await_turn(call.concurrent)
        await call.run()
        self._finish(call)

    async def _wait_until_running(self, *, at_most: int) -> None:
        while len(self._running) > at_most:
            done, self._running = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if not task.cancelled():
                    task.result()
            if any(task.cancelled() for task in done):  # by something other than this batch, such as a closing loop
                raise asyncio.CancelledError

    async def _cancel_all(self) -> None:
        for task in self._running:
            task.cancel()
        try:
            if self._running:
                await asyncio.wait(self._running, timeout=_CLEANUP_SECONDS)
        finally:
            for position, call in enumerate(self._calls):
                if position >= self._started:
                    self._emit_started(call)
                if call.outcome is None:
                    call.cancel()
                self._finish(call)

    def _emit_started(self, call: Call) -> None:
        self._started += 1
        self._caller.emit(CallStarted(self._caller.id, call.unwrapped))

    def _finish(self, call: Call) -> None:
        if call in self._outcomes:
            return
        assert call.outcome
        self._outcomes[call] = outcome = call.outcome
        while self._applied < len(self._calls) and (next_call := self._calls[self._applied]) in self._outcomes:
            self._applied += 1
            next_call.apply_loads_and_modes()
        if self._options.on_outcome:
            self._options.on_outcome(outcome)
        if isinstance(outcome, Pending):
            self._pending.append(call)
            self._caller.emit(CallPaused(self._caller.id, call.unwrapped, outcome.approvals))
        else:
            self._is_stopped |= outcome.stop is not None
            self._caller.emit(CallFinished(self._caller.id, call.unwrapped, outcome.result, outcome.decision))


class CallOrder:
    """A FIFO readers-writer lock: concurrent calls share it, and any other call holds it exclusively.

    Hosts and frameworks submit each call of a reply separately, all at once. This gives them the order of one batch.
    """

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._running: set[asyncio.Event] = set()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[Callable[[bool], Awaitable[None]]]:
        """Join the queue. Yields a `RunOptions.await_turn`, as only a prepared call knows which lock mode it needs."""
        ended = asyncio.Event()

        async def await_turn(concurrent: bool) -> None:
            if concurrent:
                self._running.add(ended)
                await queue_lock.aclose()
            else:
                for other in list(self._running):
                    await other.wait()

        async with AsyncExitStack() as queue_lock:
            await queue_lock.enter_async_context(self._queue)
            try:
                yield await_turn
            finally:
                self._running.discard(ended)
                ended.set()
