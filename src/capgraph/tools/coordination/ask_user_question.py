"""AskUserQuestion: put choices to the person at the main thread."""

from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Question, Tool, ToolError
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import array, boolean, fields, string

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
