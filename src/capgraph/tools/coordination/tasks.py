"""TaskOutput and TaskStop: an agent's handle on the commands and agents that it runs in the background."""

from collections.abc import Callable
from typing import Protocol

from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import boolean, fields, integer, string

_TASK_ID = string("The id that starting it gave.")
_DEFAULT_WAIT_MS = 30_000
_LONGEST_WAIT_MS = 600_000


class Background(Protocol):
    """The background tasks of one agent."""

    async def output(self, task_id: str, wait: float) -> ToolResult: ...

    async def stop(self, task_id: str) -> ToolResult: ...


class _TaskTool(Tool):
    def __init__(self, background_of: Callable[[Context], Background]) -> None:
        self._background_of = background_of


class TaskOutput(_TaskTool):
    info = ToolInfo(
        spec=ToolSpec(
            "TaskOutput",
            "Get the result of a background command or agent, or its output so far. You are told when one ends, "
            "so there is no need to poll.",
            fields(
                "task_id",
                task_id=_TASK_ID,
                block=boolean("Wait for it to end. Default: true."),
                timeout=integer(f"In milliseconds: {_DEFAULT_WAIT_MS} by default, {_LONGEST_WAIT_MS} at most."),
            ),
        ),
        access="free",
        main_field="task_id",
    )

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        timeout = min(arguments.get("timeout", _DEFAULT_WAIT_MS), _LONGEST_WAIT_MS)
        wait = timeout / 1000 if arguments.get("block", True) else 0
        return await self._background_of(context).output(arguments["task_id"], wait)


class TaskStop(_TaskTool):
    info = ToolInfo(
        spec=ToolSpec(
            "TaskStop",
            "Stop a background command or agent, with everything that it started.",
            fields("task_id", task_id=_TASK_ID),
        ),
        access="free",
        main_field="task_id",
    )

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return await self._background_of(context).stop(arguments["task_id"])
