"""The tools with which an agent plans, asks the user, delegates and works in a team.

They reach other agents through the ports of `Context`, so no tool imports the agent loop. Only the user's approval,
given to the main thread, ends plan mode.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, get_args

from capgraph.core.actions import Action, Spawns
from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Question, SpawnRequest, TaskStatus, Tool, ToolError
from capgraph.core.tools import Json, ToolInfo
from capgraph.tools.inputs import array, boolean, choice, define, fields, integer, string, without_nulls

_Run = Callable[[Json, Context], Awaitable[ToolResult]]

_DEFAULT_AGENT = "general-purpose"
_DEFAULT_WAIT_MS = 30_000
_LONGEST_WAIT_MS = 600_000
_BOXES = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


class _FreeTool(Tool):
    """A tool that touches only the state of its agent or team, and so has no actions."""

    def __init__(self, info: ToolInfo, run: _Run) -> None:
        self.info = info
        self._run = run

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        return without_nulls(arguments)

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return await self._run(arguments, context)


def _free_tool(name: str, description: str, schema: Json, **traits: Any) -> Callable[[_Run], Tool]:
    return lambda run: _FreeTool(define(name, description, schema, access="free", **traits), run)


@_free_tool(
    "EnterPlanMode",
    "Switch to plan mode before a large or uncertain change. "
    "You can then only read, until the user approves your plan.",
    fields(),
    needs_user=True,
)
async def _enter_plan_mode(arguments: Json, context: Context) -> ToolResult:
    if context.launch.role != "main":
        raise ToolError("Only the main thread can enter plan mode.")
    if context.launch.mode == "plan":
        return ToolResult.of("You are already in plan mode.")
    if context.user is None:
        raise ToolError("There is nobody to approve a plan, so plan mode could never be left. Go on without it.")
    context.switch_mode("plan")
    return ToolResult.of("Plan mode is on. Investigate without changing anything, then submit your plan.")


@_free_tool(
    "ExitPlanMode",
    "In plan mode, submit your finished plan. If the user approves it, plan mode ends and you carry it out.",
    fields("plan", plan=string("The plan, in Markdown.")),
)
async def _exit_plan_mode(arguments: Json, context: Context) -> ToolResult:
    plan, user = arguments["plan"], context.user
    if context.launch.mode != "plan":
        raise ToolError("You are not in plan mode, so there is no plan to approve.")
    if user is None or context.launch.role != "main":
        return ToolResult.of(
            f"Nobody can approve a plan here, so plan mode stays on. Give the plan as your final answer.\n\n{plan}"
        )
    approval = await user.review_plan(plan)
    remark = f" They said: {approval.message}" if approval.message else ""
    if not approval.allowed:
        return ToolResult.error(f"The user did not approve the plan, and plan mode stays on.{remark}")
    context.switch_mode(None)
    return ToolResult.of(f"The user approved the plan, and plan mode is off.{remark}")


_TODO = fields(
    "content",
    "status",
    content=string("What is to be done."),
    status=choice(*_BOXES),
    activeForm=string('Shown while it is in progress, such as "Running the tests".', empty=True),
)


@_free_tool(
    "TodoWrite",
    "Keep a checklist for work of several steps. Each call replaces the whole list. "
    "Update it as you start and finish each item.",
    fields("todos", todos=array(_TODO)),
)
async def _todo_write(arguments: Json, context: Context) -> ToolResult:
    todos = tuple(arguments["todos"])
    context.report(Effects(todos=todos))
    lines = (f"{_BOXES[todo['status']]} {todo['content']}" for todo in todos)
    return ToolResult.of("\n".join(lines) or "The list is empty.")


_OPTION = fields("label", label=string("A few words."), description=string("What choosing it means.", empty=True))
_QUESTION = fields(
    "question",
    question=string("The whole question."),
    header=string("Its topic, in a word or two.", empty=True),
    options=array(_OPTION),
    multiSelect=boolean("Several options may be chosen."),
)


@_free_tool(
    "AskUserQuestion",
    "Ask the user about a choice that is theirs to make, and wait for the answer. "
    "They may pick an option or answer in their own words.",
    fields("questions", questions=array(_QUESTION, minItems=1, maxItems=4)),
    needs_user=True,
)
async def _ask_user_question(arguments: Json, context: Context) -> ToolResult:
    user = context.user
    if user is None or context.launch.role in ("background", "teammate"):
        raise ToolError("There is nobody to ask. Make the best choice yourself, and say what you assumed.")
    answers = []
    for asked in arguments["questions"]:
        options = tuple((option["label"], option.get("description", "")) for option in asked.get("options", ()))
        answer = await user.answer(Question(asked["question"], options, asked.get("multiSelect", False)))
        answers.append(f"Q: {asked['question']}\nA: {answer or '(no answer)'}")
    return ToolResult.of("\n\n".join(answers))


class _AgentTool(Tool):
    info = define(
        "Agent",
        "Hand a self-contained job to another agent and get its final report. It starts with no knowledge of this "
        "conversation, so put all that it needs into the prompt, and say what the report should hold. Calls made in "
        "one turn run side by side. The agent types on offer are announced in the conversation.",
        fields(
            "description",
            "prompt",
            description=string("The job in a few words, shown to the user.", empty=True),
            prompt=string("The whole job."),
            subagent_type=string(f"Default: {_DEFAULT_AGENT}.", empty=True),
            model=string("Default: the agent's own, or else yours.", empty=True),
            run_in_background=boolean("Return at once, and be told when it ends. It cannot ask for approvals."),
            name=string("Where teams are enabled, starts a lasting teammate of this name.", empty=True),
        ),
        access="actions",
        main_field="subagent_type",
    )

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        return without_nulls(arguments) | {"subagent_type": arguments.get("subagent_type") or _DEFAULT_AGENT}

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return (Spawns(arguments["subagent_type"], arguments.get("run_in_background", False), arguments.get("name")),)

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return True

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        request = SpawnRequest(
            arguments["description"],
            arguments["prompt"],
            arguments["subagent_type"],
            arguments.get("model"),
            arguments.get("run_in_background", False),
            arguments.get("name"),
        )
        return await context.spawn(request)


_TASK_ID = string("The id that starting it gave.")


@_free_tool(
    "TaskOutput",
    "Get the result of a background command or agent, or its output so far. You are told when one ends, "
    "so there is no need to poll.",
    fields(
        "task_id",
        task_id=_TASK_ID,
        block=boolean("Wait for it to end. Default: true."),
        timeout=integer(f"In milliseconds: {_DEFAULT_WAIT_MS} by default, {_LONGEST_WAIT_MS} at most."),
    ),
)
async def _task_output(arguments: Json, context: Context) -> ToolResult:
    timeout = min(arguments.get("timeout", _DEFAULT_WAIT_MS), _LONGEST_WAIT_MS)
    wait = timeout / 1000 if arguments.get("block", True) else 0
    return await context.tasks.output(arguments["task_id"], wait)


@_free_tool(
    "TaskStop",
    "Stop a background command or agent, with everything that it started.",
    fields("task_id", task_id=_TASK_ID),
)
async def _task_stop(arguments: Json, context: Context) -> ToolResult:
    return await context.tasks.stop(arguments["task_id"])


@_free_tool(
    "SendMessage",
    "Send a message to another member of the team. An idle teammate wakes up to read it.",
    fields(
        "to",
        "message",
        to=string('A teammate\'s name, "lead", or "*" for everyone else.'),
        message=string("What to tell them."),
    ),
    flag="teams",
)
async def _send_message(arguments: Json, context: Context) -> ToolResult:
    return ToolResult.of(context.team.send(arguments["to"], arguments["message"]))


@_free_tool(
    "TaskCreate",
    "Add a task to the team's shared list, for any member to claim.",
    fields(
        "subject",
        subject=string("The task in one line."),
        description=string("All that its owner needs to know.", empty=True),
    ),
    flag="teams",
    should_defer=True,
)
async def _task_create(arguments: Json, context: Context) -> ToolResult:
    return ToolResult.of(context.team.create(arguments["subject"], arguments.get("description", "")))


@_free_tool(
    "TaskList",
    "Show the team's shared tasks, each with its status and owner.",
    fields(),
    flag="teams",
    should_defer=True,
)
async def _task_list(arguments: Json, context: Context) -> ToolResult:
    return ToolResult.of(context.team.listing())


class _TaskUpdate(Tool):
    info = define(
        "TaskUpdate",
        "Claim a shared task (in_progress), finish it (completed) or give it back (pending). Claiming fails if "
        "another member holds it.",
        fields("task_id", "status", task_id=string("As TaskList shows it."), status=choice(*get_args(TaskStatus))),
        access="free",
        flag="teams",
        should_defer=True,
    )

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        """Models send a numeric id as a number, and some spell the field as other products do."""
        task_id = arguments.get("task_id", arguments.get("taskId"))
        return arguments if task_id is None else {**arguments, "task_id": str(task_id)}

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        return ToolResult.of(context.team.update(arguments["task_id"], arguments["status"]))


COORDINATION_TOOLS = (
    *(_enter_plan_mode, _exit_plan_mode, _todo_write, _ask_user_question),
    *(_AgentTool(), _task_output, _task_stop),
    *(_send_message, _task_create, _task_list, _TaskUpdate()),
)
