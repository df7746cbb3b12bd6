"""What a Python tool can ask to be told about its call."""

from typing import Any, Generic, TypeVar

from capgraph.core.facts import Principal
from capgraph.core.ports import Context

Deps = TypeVar("Deps")


class ToolContext(Generic[Deps]):
    """Annotate a parameter with this type to receive it. The model neither sees that parameter nor can set it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.deps: Deps = context.deps
        """What was given to `Session.agent`."""
        self.principal: Principal | None = context.principal
        self.conversation_id = context.conversation_id
        self.call_id = context.call_id
        """The model's id for the call. It stays the same across a pause and a resume."""
        self.framework: Any = context.framework
        """Through an adapter, the framework's own context object."""

    @property
    def idempotency_key(self) -> str:
        """Stable like `call_id`, and also unique across agents and conversations."""
        if self.framework is not None:  # the framework holds the conversation, and may resume it with another agent
            return f"{self.principal.name if self.principal else ''}:{self.call_id}"
        return f"{self.conversation_id}:{self._context.agent_id}:{self.call_id}"

    def progress(self, message: str | None = None, done: float | None = None, total: float | None = None) -> None:
        """Emit a `CallProgress` event. A synchronous tool may call this from its thread."""
        self._context.progress(message, done, total)
