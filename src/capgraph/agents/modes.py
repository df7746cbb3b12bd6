"""One agent's permission mode, under those of its ancestors."""

from __future__ import annotations

from capgraph.core.rules import Mode, stricter_mode


class Modes:
    """Each agent has its own, so none can operate another's plan mode (R26)."""

    def __init__(self, own: Mode, above: Modes | None = None) -> None:
        self.own = own
        self._above = above
        self._after_plan: Mode = "default" if own == "plan" else own

    def below(self, wanted: Mode | None) -> Modes:
        """Those of a child: with no mode of its own it inherits, and otherwise the stricter applies."""
        return Modes(stricter_mode(wanted or self.effective, self.effective), self)

    @property
    def effective(self) -> Mode:
        """Read live, so that a parent that enters plan mode binds the children that are already running."""
        return stricter_mode(self.own, self._above.effective) if self._above else self.own

    @property
    def never_asks(self) -> bool:
        """`dontAsk` holds below it even where the stricter `plan` is the effective mode."""
        return self.own == "dontAsk" or bool(self._above and self._above.never_asks)

    def switch(self, mode: Mode | None) -> bool:
        """Says whether that changed anything. None leaves plan mode. A child can only tighten its mode."""
        if mode is None:
            mode = self._after_plan
        if self._above:
            mode = stricter_mode(mode, self.own)
        if mode != "plan":
            self._after_plan = mode
        before, self.own = self.own, mode
        return mode != before
