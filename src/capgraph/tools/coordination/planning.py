"""Tools for planning work: plan mode, the checklist, and questions to the user.

Only the user's approval, given to the main thread, ends plan mode.
"""

from capgraph.core.facts import Effects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Question, Tool, ToolError
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import array, boolean, choice, fields, string


class EnterPlanMode(Tool):
    info = ToolInfo(
        spec=ToolSpec(
            "EnterPlanMode",
            "Switch to plan mode before a large or uncertain change. "
            "You can then only read, until the user approves your plan.",
            fields(),
        ),
        needs_user=True,
        access="free",
    )

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        if context.launch.role != "main":
            raise ToolError("Only the main thread can enter plan mode.")
        if context.launch.mode == "plan":
            return ToolResult.of("You are already in plan mode.")
        if context.user is None:
            raise ToolError("There is nobody to approve a plan, so plan mode could never be left. Go on without it.")
        context.switch_mode("plan")
        return ToolResult.of("Plan mode is on. Investigate without changing anything, then submit your plan.")


class ExitPlanMode(Tool):
    info = ToolInfo(
        spec=ToolSpec(
            "ExitPlanMode",
            "In plan mode, submit your finished plan. If the user approves it, plan mode ends and you carry it out.",
            fields("plan", plan=string("The plan, in Markdown.")),
        ),
        access="free",
        main_field="plan",
    )

    async def run(self, arguments: Json, context: Context) -> ToolResult:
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


_OPTION = fields("label", label=string("A few words."), description=string("What choosing it means.", empty=True))
_QUESTION = fields(
    "question",
    question=string("The whole question."),
    header=string("Its topic, in a word or two.", empty=True),
    options=array(_OPTION),
    multiSelect=boolean("Several options may be chosen."),
)


class AskUserQuestion(Tool):
    info = ToolInfo(
        spec=ToolSpec(
            "AskUserQuestion",
            "Ask the user about a choice that is theirs to make, and wait for the answer. "
            "They may pick an option or answer in their own words.",
            fields("questions", questions=array(_QUESTION, minItems=1, maxItems=4)),
        ),
        needs_user=True,
        access="free",
    )

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        user = context.user
        if user is None or context.launch.role in ("background", "teammate"):
            raise ToolError("There is nobody to ask. Make the best choice yourself, and say what you assumed.")
        answers = []
        for asked in arguments["questions"]:
            options = tuple((option["label"], option.get("description", "")) for option in asked.get("options", ()))
            answer = await user.answer(Question(asked["question"], options, asked.get("multiSelect", False)))
            answers.append(f"Q: {asked['question']}\nA: {answer or '(no answer)'}")
        return ToolResult.of("\n\n".join(answers))
