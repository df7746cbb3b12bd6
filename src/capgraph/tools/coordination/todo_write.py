"""TodoWrite: an agent's own checklist."""

from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import array, choice, fields, string

_BOXES = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}

_TODO = fields(
    "content",
    "status",
    content=string("What is to be done."),
    status=choice(*_BOXES),
    activeForm=string('Shown while it is in progress, such as "Running the tests".', empty=True),
)


class TodoWrite(Tool):
    info = ToolInfo(
        spec=ToolSpec(
            "TodoWrite",
            "Keep a checklist for work of several steps. Each call replaces the whole list. "
            "Update it as you start and finish each item.",
            fields("todos", todos=array(_TODO)),
        ),
        access="free",
    )

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        todos = tuple(arguments["todos"])
        context.report(Effects(todos=todos))
        lines = (f"{_BOXES[todo['status']]} {todo['content']}" for todo in todos)
        return ToolResult.of("\n".join(lines) or "The list is empty.")
