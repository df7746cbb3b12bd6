"""The bounds on one tree of agents. A bound refuses at once: waiting for room could deadlock a parent."""

from collections.abc import Iterator
from contextlib import contextmanager

from capgraph.core.ports import ToolError
from capgraph.core.settings import Limits


class LimitReached(ToolError):
    """Ends the agent that meets it, or fails the call that would have started one."""


class Budget:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._live = self._spawns = self._turns = self._tokens = 0

    @contextmanager
    def seat(self, depth: int) -> Iterator[None]:
        """Room for one more agent, this many levels below the main thread."""
        self._require(depth=depth - 1, live_agents=self._live, spawns=self._spawns)
        self._spawns += 1
        self._live += 1
        try:
            yield
        finally:
            self._live -= 1

    def take_turn(self) -> None:
        self._require(turns=self._turns, tokens=self._tokens)
        self._turns += 1

    def spend(self, tokens: int) -> None:
        self._tokens += tokens

    def _require(self, **used: int) -> None:
        for key, amount in used.items():
            limit: int | None = getattr(self._limits, key)
            if limit is not None and amount >= limit:
                raise LimitReached(f"The limit on {key.replace('_', ' ')} is reached: `{key} = {limit}` in [limits].")
