"""One conversation: what its main thread shares with all its descendants."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.budget import Budget
from capgraph.agents.models import Models
from capgraph.agents.records import Header, Restriction
from capgraph.agents.runtime import Runtime
from capgraph.agents.team import Team
from capgraph.core.diagnostics import CapgraphError, Source
from capgraph.core.facts import Principal
from capgraph.core.rules import Rule
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.system.folders import project_folder, user_folder

if TYPE_CHECKING:
    from capgraph.agents.transcript import Transcripts
    from capgraph.executor.history import History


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


class Tree:
    def __init__(self, runtime: Runtime, conversation_id: str | None = None, owner: Owner = NOBODY) -> None:
        self.id = conversation_id or os.urandom(6).hex()
        self.runtime = runtime
        self.owner = owner
        self.budget = Budget(runtime.config.limits)
        self.models = Models(runtime)
        self.kept: Policy | None = None
        """The restrictions of the command lines that ran the conversation before."""
        self._merged: tuple[Policy, tuple[Rule, ...], Policy] | None = None
        self._workspace: tuple[Workspace, Workspace] | None = None

    @property
    def policy(self) -> Policy:
        """The session's, with the owner's rules. It stays the same object until one of them changes."""
        config, owner = self.runtime.config, self.owner
        principal = None if config.managed_rules_only else owner.principal
        remembered = self.runtime.remembered(principal.name) if principal else ()
        if owner.policy is None and self.kept is None and not remembered:
            return config.policy
        if self._merged is None or self._merged[0] is not config.policy or self._merged[1] != remembered:
            merged = config.policy | (owner.policy or Policy()) | (self.kept or Policy()) | Policy(allow=remembered)
            self._merged = config.policy, remembered, merged
        return self._merged[2]

    @cached_property
    def history(self) -> History:
        from capgraph.executor.history import History  # most policies need none, and `check` must start quickly

        return History(self.runtime.store, self.runtime.store.conversations(self.owner.name).key(self.id))

    @cached_property
    def spill_folder(self) -> str:
        """Where large results are saved. No agent may read another principal's."""
        root, name = self.runtime.config.workspace.root, self.owner.name
        if name is None:
            return project_folder(root, "results")
        return project_folder(root, "principal-results", sha256(ascii(name).encode()).hexdigest()[:32])

    @property
    def workspace(self) -> Workspace:
        shared = self.runtime.config.workspace
        if self.owner.name is None:
            return shared
        if self._workspace is None or self._workspace[0] is not shared:
            others = (folder for folder in shared.readable if folder != project_folder(shared.root, "results"))
            private = tuple(os.path.realpath(user_folder(kind)) for kind in ("state", "cache"))
            temp = self.runtime.services.world(shared.root).of(self.owner.name).temp
            self._workspace = shared, replace(shared, readable=(*others, self.spill_folder), private=private, temp=temp)
        return self._workspace[1]

    @cached_property
    def team(self) -> Team:
        return Team()

    def adopt(self, header: Header) -> None:
        """Take over what a stored conversation was run with. Raises if it would now be less restricted."""
        if header.has_policy and self.owner.policy is None:
            raise CapgraphError(f"Conversation {self.id} had a policy of its own. Give it again: resume(policy=...).")
        self.owner = replace(self.owner, instructions=self.owner.instructions or header.instructions)
        self.models.last_run = header.settings
        if header.restrictions:
            source = Source(f"conversation {self.id}", scope="cli")
            rules = [(each.verdict, parse_rule(each.rule, source, each.base)) for each in header.restrictions]
            ask, deny = ([rule for verdict, rule in rules if verdict == wanted] for wanted in ("ask", "deny"))
            self.kept, self._merged = Policy(ask=ask, deny=deny), None

    @property
    def restrictions(self) -> tuple[Restriction, ...]:
        """The deny and ask rules of every command line that has run this conversation."""
        policy = self.policy
        lists: dict[Literal["ask", "deny"], tuple[Rule, ...]] = {"ask": policy.ask, "deny": policy.deny}
        given = (
            Restriction(verdict, rule.text, rule.base)
            for verdict, rules in lists.items()
            for rule in rules
            if rule.source and rule.source.scope == "cli"
        )
        return tuple(dict.fromkeys(given))

    def remember(self, rules: Sequence[Rule]) -> None:
        if self.runtime.config.managed_rules_only:
            raise CapgraphError("The managed settings admit no allow rules but their own.")
        self.runtime.remember(rules, self.owner.name)

    @cached_property
    def transcripts(self) -> Transcripts:
        from capgraph.agents.transcript import Transcripts  # `check` stores nothing

        return Transcripts(self.runtime.store.conversations(self.owner.name), self.id)
