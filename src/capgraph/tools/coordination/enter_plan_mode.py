"""EnterPlanMode: the main thread gives up changing things until a plan is approved."""

from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, Tool, ToolError
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import fields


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
