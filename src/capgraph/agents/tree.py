"""What a main thread shares with all its descendants."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

from capgraph.agents.budget import Budget
from capgraph.agents.models import Models

if TYPE_CHECKING:
    from capgraph.agents.runtime import Runtime
    from capgraph.agents.team import Team


class Tree:
    def __init__(self, runtime: Runtime, conversation_id: str | None = None) -> None:
        self.id = conversation_id or os.urandom(6).hex()
        self.budget = Budget(runtime.config.limits)
        self.models = Models(runtime)

    @cached_property
    def team(self) -> Team:
        from capgraph.agents.team import Team

        return Team()
