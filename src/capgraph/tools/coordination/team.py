"""The tools that teammates coordinate with: mail, and a shared task list."""

from collections.abc import Callable
from typing import Literal, Protocol, get_args

from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Tool
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import choice, fields, string

Status = Literal["pending", "in_progress", "completed"]


class Member(Protocol):
    """A team, as one of its members acts on it. Each method gives the text of the result."""

    def send(self, to: str, message: str) -> str: ...

    def create(self, subject: str, description: str) -> str: ...

    def listing(self) -> str: ...

    def update(self, task_id: str, status: Status) -> str: ...


def _info(name: str, description: str, schema: Json, *, defer: bool) -> ToolInfo:
    return ToolInfo(
        spec=ToolSpec(name, description, schema),
        flag="teams",
        access="free",
        should_defer=defer,
        main_field=next(iter(schema["properties"]), None),
    )


class _TeamTool(Tool):
    def __init__(self, member_of: Callable[[Context], Member]) -> None:
        self._member_of = member_of


class SendMessage(_TeamTool):
    info = _info(
        "SendMessage",
        "Send a message to another member of the team. An idle teammate wakes up to read it.",
        fields(
            "to",
            "message",
            to=string('A teammate\'s name, "lead", or "*" for everyone else.'),
            message=string("What to tell them."),
        ),
        defer=False,
    )

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return ToolResult.of(self._member_of(context).send(arguments["to"], arguments["message"]))


class TaskCreate(_TeamTool):
    info = _info(
        "TaskCreate",
        "Add a task to the team's shared list, for any member to claim.",
        fields(
            "subject",
            subject=string("The task in one line."),
            description=string("All that its owner needs to know.", empty=True),
        ),
        defer=True,
    )

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        member = self._member_of(context)
        return ToolResult.of(member.create(arguments["subject"], arguments.get("description", "")))


class TaskList(_TeamTool):
    info = _info("TaskList", "Show the team's shared tasks, each with its status and owner.", fields(), defer=True)

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return ToolResult.of(self._member_of(context).listing())


class TaskUpdate(_TeamTool):
    info = _info(
        "TaskUpdate",
        "Claim a shared task (in_progress), finish it (completed) or give it back (pending). Claiming fails if "
        "another member holds it.",
        fields("task_id", "status", task_id=string("As TaskList shows it."), status=choice(*get_args(Status))),
        defer=True,
    )

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        """Models send a numeric id as a number, and some spell the field as other products do."""
        task_id = arguments.get("task_id", arguments.get("taskId"))
        return arguments if task_id is None else {**arguments, "task_id": str(task_id)}

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return ToolResult.of(self._member_of(context).update(arguments["task_id"], arguments["status"]))
