"""Background work, of commands and agents alike, and the inbox that brings an agent its notices."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from capgraph.agents.transcript import Delivered, Posted, TaskStarted, Transcript
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import ToolResult
from capgraph.core.ports import ToolError, Work

_TAIL = 20_000
"""Characters of a task's output that are kept while it runs, and that the notice of its end holds."""
_ENDED_KEPT = 100


class Inbox:
    """What an agent will be told before its next request."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._waiting: list[str] = []
        self._changed = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def post(self, text: str, *, ended: str | None = None) -> None:
        self._transcript.write(Posted(text, ended))
        self.put_back(text)

    def put_back(self, text: str) -> None:
        """Queue a notice that the transcript already has. An empty text only wakes the waiters."""
        if text:
            self._waiting.append(text)
        self._changed.set()

    def deliver(self, tell: Callable[[str], None]) -> None:
        if self._waiting:
            tell("\n\n".join(self._waiting))
            self._waiting.clear()
            self._transcript.write(Delivered())

    async def wait(self, may_come: Callable[[], bool] = lambda: True) -> bool:
        """Wait for mail, as long as some may still come. Says whether there is any."""
        await self.until(lambda: bool(self._waiting) or not may_come())
        return bool(self._waiting)

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition, which is tested again after each post. The end of a task always posts."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()


class Task:
    def __init__(self, task_id: str, description: str, work: Work, is_busy: Callable[[], bool] | None) -> None:
        self.id = task_id
        self.description = description
        self.is_busy = is_busy
        """Whether the task's agent is working. None for a command: no run waits for those, as a server never ends."""
        self.output = ""
        self.watchers = 0
        self.future = asyncio.ensure_future(work(self._write))

    @property
    def is_idle(self) -> bool:
        """A teammate that waits for mail."""
        return self.is_busy is not None and not self.is_busy()

    def _write(self, text: str) -> None:
        self.output = (self.output + text)[-_TAIL:]

    @contextmanager
    def watched(self) -> Iterator[None]:
        """A task that ends while a call waits for it posts no notice, since that call reports the end."""
        self.watchers += 1
        try:
            yield
        finally:
            self.watchers -= 1

    @property
    def result(self) -> ToolResult:
        if self.future.cancelled():
            return ToolResult.error(f"It was stopped.\n{self.output}".rstrip())
        if error := self.future.exception():
            return ToolResult.error(str(error) if isinstance(error, CapgraphError) else f"It failed: {error!r}")
        return self.future.result()


class Tasks:
    """The background tasks of one agent. They are stopped when the agent closes."""

    def __init__(self, inbox: Inbox, transcript: Transcript) -> None:
        self._inbox = inbox
        self._transcript = transcript
        self.running: dict[str, Task] = {}
        self._ended: deque[Task] = deque(maxlen=_ENDED_KEPT)

    def start(
        self, description: str, work: Work, *, task_id: str | None = None, is_busy: Callable[[], bool] | None = None
    ) -> str:
        task = Task(task_id or f"task-{os.urandom(4).hex()}", description, work, is_busy)
        self.running[task.id] = task
        self._transcript.write(TaskStarted(task.id, description))
        task.future.add_done_callback(lambda _: self._end(task))
        return task.id

    def _end(self, task: Task) -> None:
        self._ended.append(self.running.pop(task.id))
        result = task.result
        text = result.text
        if len(text) > _TAIL:
            text = f"[TaskOutput gives the whole result. It ends:]\n{text[-_TAIL:]}"
        how = "failed" if result.is_error and not task.future.cancelled() else "ended"
        notice = f"Background task {task.id} ({task.description}) {how}:\n{text}"
        self._inbox.post("" if task.watchers else notice, ended=task.id)

    def busy(self) -> bool:
        return any(task.is_busy() for task in self.running.values() if task.is_busy)

    async def output(self, task_id: str, wait: float) -> ToolResult:
        task = self._find(task_id)
        with suppress(TimeoutError), task.watched():
            async with asyncio.timeout(wait):
                await self._inbox.until(lambda: task.id not in self.running or task.is_idle)
        if task.future.done():
            return task.result
        state = "idle until it gets a message" if task.is_idle else "still running"
        return ToolResult.of(f"{task_id} is {state}. Its latest output:\n{task.output or '(none yet)'}")

    async def stop(self, task_id: str) -> ToolResult:
        task = self._find(task_id)
        if not task.future.cancel():
            return ToolResult.of(f"{task_id} had already ended.")
        with task.watched():
            await asyncio.wait([task.future])
        return ToolResult.of(f"{task_id} is stopped.")

    def _find(self, task_id: str) -> Task:
        task = self.running.get(task_id) or next((task for task in self._ended if task.id == task_id), None)
        if task is None:
            raise ToolError(f"There is no task {task_id}. Running now: {', '.join(self.running) or 'none'}.")
        return task

    async def stop_all(self, *, commands: bool = True) -> None:
        futures = [task.future for task in self.running.values() if commands or task.is_busy]
        for future in futures:
            future.cancel()
        if futures:
            await asyncio.wait(futures)
