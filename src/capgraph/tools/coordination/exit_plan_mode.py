"""ExitPlanMode: submit a plan. Only the user's approval, given to the main thread, ends plan mode."""

from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool, ToolError
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import fields, string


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
