"""The tool layer for LLM agents: which tools the model sees, which calls may happen, and why.

The names below, `capgraph.events` and `capgraph.integrations` are the public API. All else may change.
"""

from importlib import import_module

from capgraph.core.version import __version__

TYPE_CHECKING = False  # type checkers know the name, and importing `typing` would slow every hook

if TYPE_CHECKING:
    from capgraph.agents.agent import Agent
    from capgraph.core.calls import Paused, PendingApproval
    from capgraph.core.diagnostics import CapgraphError, ConfigError
    from capgraph.core.facts import Principal
    from capgraph.core.graph import ToolGraph
    from capgraph.core.messages import Image, Text, ToolResult
    from capgraph.core.ports import Approval, ApprovalRequest, Question, ToolError, User
    from capgraph.core.rules import Decision
    from capgraph.executor.responders import ApprovalQueue
    from capgraph.policy.policy import Policy
    from capgraph.session import Server, Session
    from capgraph.store.backend import Busy, StoreDown
    from capgraph.tools.function import tool
    from capgraph.tools.signatures import ToolContext

__all__ = [
    "Agent",
    "Approval",
    "ApprovalQueue",
    "ApprovalRequest",
    "Busy",
    "CapgraphError",
    "ConfigError",
    "Decision",
    "Image",
    "Paused",
    "PendingApproval",
    "Policy",
    "Principal",
    "Question",
    "Server",
    "Session",
    "StoreDown",
    "Text",
    "ToolContext",
    "ToolError",
    "ToolGraph",
    "ToolResult",
    "User",
    "__version__",
    "tool",
]

_HOMES = {
    "agents.agent": ("Agent",),
    "core.calls": ("Paused", "PendingApproval"),
    "core.facts": ("Principal",),
    "core.diagnostics": ("CapgraphError", "ConfigError"),
    "core.graph": ("ToolGraph",),
    "core.messages": ("Image", "Text", "ToolResult"),
    "core.ports": ("Approval", "ApprovalRequest", "Question", "ToolError", "User"),
    "core.rules": ("Decision",),
    "executor.responders": ("ApprovalQueue",),
    "policy.policy": ("Policy",),
    "session": ("Server", "Session"),
    "store.backend": ("Busy", "StoreDown"),
    "tools.signatures": ("ToolContext",),
    "tools.function": ("tool",),
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name):
        """Import on first use: a command that needs one layer should not pay for them all."""
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
