"""The events that `Agent.run` gives."""

from capgraph.core.events import (
    AgentFinished,
    AgentStarted,
    CallFinished,
    CallPaused,
    CallProgress,
    CallStarted,
    Compacted,
    Event,
    ModeChanged,
    PrefixBroken,
    Replied,
    RequestFailed,
    Retrying,
    TextDelta,
    Warned,
)

__all__ = [
    "AgentFinished",
    "AgentStarted",
    "CallFinished",
    "CallPaused",
    "CallProgress",
    "CallStarted",
    "Compacted",
    "Event",
    "ModeChanged",
    "PrefixBroken",
    "Replied",
    "RequestFailed",
    "Retrying",
    "TextDelta",
    "Warned",
]
