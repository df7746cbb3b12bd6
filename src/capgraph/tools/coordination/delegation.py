"""The Agent tool. It describes a spawn and hands it to a port, so no tool imports the loop."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from capgraph.core.actions import Action, Spawns
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Tool
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import boolean, fields, string, without_nulls

DEFAULT_TYPE = "general-purpose"

_DESCRIPTION = """\
Hand a self-contained job to another agent and get its final report. It starts with no knowledge of this \
conversation, so put all that it needs into the prompt, and say what the report should hold. Calls made in one turn \
run side by side. The agent types on offer are announced in the conversation."""

_INPUT = fields(
    "description",
    "prompt",
    description=string("The job in a few words, shown to the user.", empty=True),
    prompt=string("The whole job."),
    subagent_type=string(f"Default: {DEFAULT_TYPE}.", empty=True),
    model=string("Default: the agent's own, or else yours.", empty=True),
    run_in_background=boolean("Return at once, and be told when it ends. It cannot ask for approvals."),
    name=string("Where teams are enabled, starts a lasting teammate of this name.", empty=True),
)


class Spawn(Struct, frozen=True):
    description: str
    prompt: str
    agent_type: str
    model: str | None = None
    background: bool = False
    name: str | None = None


Spawner = Callable[[Spawn, Context], Awaitable[ToolResult]]


class AgentTool(Tool):
    info = ToolInfo(spec=ToolSpec("Agent", _DESCRIPTION, _INPUT), access="actions", main_field="subagent_type")

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        return without_nulls(arguments) | {"subagent_type": arguments.get("subagent_type") or DEFAULT_TYPE}

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return (Spawns(arguments["subagent_type"], arguments.get("run_in_background", False), arguments.get("name")),)

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return True

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        request = Spawn(
            arguments["description"],
            arguments["prompt"],
            arguments["subagent_type"],
            arguments.get("model"),
            arguments.get("run_in_background", False),
            arguments.get("name"),
        )
        return await self._spawner(request, context)
