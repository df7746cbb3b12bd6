"""One conversation: what its main thread shares with all its descendants."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.models import Models
from capgraph.agents.runtime import Runtime
from capgraph.agents.team import Team
from capgraph.agents.transcript import Header, Restriction, Transcripts
from capgraph.core.diagnostics import CapgraphError, Source
from capgraph.core.facts import Principal
from capgraph.core.ports import ToolError
from capgraph.core.rules import Rule
from capgraph.core.settings import Limits
from capgraph.executor.history import History
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule


class Owner(Struct, frozen=True):
    """Whose conversation it is, and what the program adds for them."""

    principal: Principal | None = None
    policy: Policy | None = None
    instructions: str | None = None
    deps: Any = None

    @property
    def name(self) -> str | None:
        return self.principal.name if self.principal else None


NOBODY = Owner()


class Conversation:
    def __init__(self, runtime: Runtime, id: str | None = None, owner: Owner = NOBODY) -> None:
        config, stored = runtime.config, runtime.store.conversations(owner.name)
        self.id = id or os.urandom(6).hex()
        self.runtime = runtime
        self.owner = owner
        self.budget = Budget(config.limits)
        self.models = Models(config.model, config.search, runtime.model_clients)
        self.team = Team()
        self.history = History(runtime.store, stored.key(self.id))
        self.transcripts = Transcripts(stored, self.id)
        self._added = owner.policy
        """The owner's rules, and the restrictions of the command lines that ran the conversation before."""
        self._merged: tuple[Policy, tuple[Rule, ...], Policy] | None = None
        """A cache: the session's policy, the principal's remembered rules, and the merged policy."""

    @property
    def policy(self) -> Policy:
        """The session's policy plus the conversation's own rules. Cached, since caches downstream compare identity."""
        config, principal = self.runtime.config, self.owner.principal
        remembered = self.runtime.remembered(principal.name) if principal and not config.managed_rules_only else ()
        if self._added is None and not remembered:
            return config.policy
        if self._merged is None or self._merged[0] is not config.policy or self._merged[1] != remembered:
            merged = config.policy | (self._added or Policy()) | Policy(allow=remembered)
            self._merged = config.policy, remembered, merged
        return self._merged[2]

    def remember(self, rules: Sequence[Rule]) -> None:
        if self.runtime.config.managed_rules_only:
            raise CapgraphError("The managed settings admit no allow rules but their own.")
        self.runtime.remember(rules, self.owner.name)

    @property
    def restrictions(self) -> tuple[Restriction, ...]:
        """The deny and ask rules of every command line that has run this conversation."""
        lists: dict[Literal["ask", "deny"], tuple[Rule, ...]] = {"ask": self.policy.ask, "deny": self.policy.deny}
        given = (
            Restriction(verdict, rule.text, rule.base)
            for verdict, rules in lists.items()
            for rule in rules
            if rule.source and rule.source.scope == "cli"
        )
        return tuple(dict.fromkeys(given))

    def adopt(self, header: Header) -> None:
        """Restore a stored conversation's instructions, model and rules. Raises if its own policy is now missing."""
        if header.has_policy and self.owner.policy is None:
            raise CapgraphError(f"Conversation {self.id} had a policy of its own. Give it again: resume(policy=...).")
        self.owner = replace(self.owner, instructions=self.owner.instructions or header.instructions)
        self.models.last_run = header.settings
        if header.restrictions:
            source = Source(f"conversation {self.id}", scope="cli")
            rules = [(each.verdict, parse_rule(each.rule, source, each.base)) for each in header.restrictions]
            ask, deny = ([rule for verdict, rule in rules if verdict == wanted] for wanted in ("ask", "deny"))
            self._added, self._merged = (self.owner.policy or Policy()) | Policy(ask=ask, deny=deny), None


class LimitReached(ToolError):
    """Ends the run of the agent that reaches the limit, or fails the Agent call that would exceed it."""


class Budget:
    """The limits on one conversation. A limit refuses at once, since waiting for room could deadlock a parent."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._live = self._spawns = self._turns = self._tokens = 0

    @contextmanager
    def live_agent(self, depth: int) -> Iterator[None]:
        """Count one more agent, this many levels below the main thread."""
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
