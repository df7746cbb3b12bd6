"""Reading a resource or getting a prompt, in the shape of a tool, so that it is prepared and judged as a call."""

from collections.abc import Sequence

from capgraph.core.actions import Action
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Tool, ToolError
from capgraph.core.tools import ItemKind, Json
from capgraph.policy.rules.resources import PROMPT, RESOURCE, fetching


class Fetch(Tool):
    """Reading a resource or a prompt, as a call. It is in no graph: `check` judges it, and the gateway runs it."""

    def __init__(self, kind: ItemKind) -> None:
        self.kind = kind
        self.info = PROMPT if kind == "prompt" else RESOURCE
        self.field = self.info.main_field or ""

    def written(self, text: str) -> Json:
        """The input that `SERVER:URI` or `SERVER:NAME` stands for."""
        server, _, name = text.partition(":")
        if not name or name.startswith("//"):
            raise ToolError(f"Give {self.info.name} its server too, as SERVER:{self.field.upper()}.")
        return {"server": server, self.field: name}

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return fetching(self.kind, arguments["server"], arguments[self.field], context.workspace).actions

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return True

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        raise ToolError("Only `capgraph serve` passes resources and prompts on.")


FETCHES = {fetch.info.name: fetch for fetch in (Fetch("resource"), Fetch("prompt"))}
