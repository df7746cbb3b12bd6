"""What one conversation has done, as far as the policy cares: its labels, its quota use and its vouched values.

The history is in the store, under the conversation's id. So all the conversation's agents share it, and neither
compaction, a resume nor a second process can lose a label. A decision reads only the few entries that bear on its
call, and so costs the same however long the conversation is.

A call's labels and quota use are recorded once it is allowed, before it runs. The next call of the same reply then
sees them, and so does a resume after a crash.
"""

import re
import time
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from capgraph.core.calls import PreparedCall
from capgraph.core.facts import Facts
from capgraph.core.json_values import json_digest
from capgraph.core.messages import ToolResult
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Decision
from capgraph.core.tables import UNTRUSTED
from capgraph.core.text import printable
from capgraph.core.tools import Json
from capgraph.policy.context import AgentContext
from capgraph.policy.flow import addresses_among, destinations, labels_brought, values_in, values_vouched
from capgraph.policy.quotas import uses_of
from capgraph.policy.traits import scalars
from capgraph.store.quotas import Charge, OverQuota, Reservation
from capgraph.store.store import Store

_WRITTEN = "Written: "
"""Prefixes an address that the model wrote after untrusted text. Vouched values are lower case, so none collides."""
_TOUCH_SECONDS = 3600
_HANDOVER_SECONDS = 3600
"""Long, because the host may ask its user between the hook and the call."""


class History:
    """The methods block, and may raise `StoreDown`. Call them only for a policy that `uses_history`."""

    def __init__(self, store: Store, conversation: str) -> None:
        self._store = store
        self.conversation = conversation
        self.known = Facts()
        """What was last read from the store, or recorded in it."""
        self._unstored: dict[str, str] = {}
        self.submitted: set[str] = set()
        """For a program's own loop: the ids of the calls already labelled. Any other call ran outside capgraph."""
        self._observed: set[str] = set()
        self._touched = 0.0

    def added_to(self, facts: Facts) -> Facts:
        """An agent's own facts, with those of its conversation."""
        known = self.known
        return replace(facts, labels={**facts.labels, **known.labels}, quota_use=known.quota_use, vouched=known.vouched)

    def recall(self, call: PreparedCall, context: AgentContext) -> AgentContext:
        """Read the labels, quota use and vouched values that bear on the call, and return the context with them."""
        policy, store = context.policy, self._store
        self.labels()
        if policy.quotas:
            scopes = {self._scope(quota.per, context) for quota in policy.quotas}
            used = {key: float(amount) for scope in scopes for key, amount in store.quotas.used(scope).items()}
            self.known = replace(self.known, quota_use=used)
        if policy.flow.enabled and UNTRUSTED in self.added_to(context.facts).labels:
            wanted = {value for each in destinations(call, policy) for value in each.spellings} - self.known.vouched
            vouched = store.vouched.among(self.conversation, wanted)
            self.known = replace(self.known, vouched=self.known.vouched | vouched) if vouched else self.known
        return replace(context, facts=self.added_to(context.facts))

    def start(self, call: PreparedCall, context: AgentContext) -> Reservation | Decision:
        """Record a call that is about to run. Gives a denial if another call has used up a quota meanwhile."""
        self._touch()
        uses = {use.key: use for use in ([] if call.late else uses_of(call, context))}
        charges = [
            Charge(self._scope(use.quota.per, context), key, use.amount, use.quota.max, use.quota.seconds)
            for key, use in uses.items()
        ]
        try:
            reservation = self._store.quotas.reserve(charges)
        except OverQuota as over:
            return Decision("deny", (uses[over.charge.quota].refusal(call.tool.readable_name, over.left),))
        if context.policy.flow.enabled and UNTRUSTED in self.known.labels and call.tool.access != "reads":
            written = addresses_among(value for text in scalars(call.arguments) for value in values_in(text))
            self._store.vouched.add(self.conversation, {_WRITTEN + value for value in written})
        self.label_for(call, context)
        if self._unstored:
            self.label({})
        return reservation

    def finish(self, call: PreparedCall, context: AgentContext, result: ToolResult) -> None:
        """Record the values that a result vouches for, except addresses that the model may have planted in its data."""
        if context.policy.flow.enabled:
            vouched, values = self._store.vouched, values_vouched(call, result, context.policy)
            suspects = addresses_among(values) if UNTRUSTED in self.known.labels else ()
            planted = vouched.among(self.conversation, [_WRITTEN + value for value in suspects])
            vouched.add(self.conversation, values - {each.removeprefix(_WRITTEN) for each in planted})

    def labels(self) -> Mapping[str, str]:
        self._learn(self._store.labels.of(self.conversation))
        return self.known.labels

    def assume(self, labels: Mapping[str, str]) -> None:
        """Start with these labels. They are stored with the first call that runs, so inspection stores nothing."""
        self._learn(labels)
        self._unstored.update(labels)

    def label(self, labels: Mapping[str, str]) -> None:
        """Add labels, each with the call that brought it. They hold in this process even if the store is down."""
        self.assume(labels)
        self._touch()
        self._learn(self._store.labels.add(self.conversation, self._unstored))
        self._unstored.clear()

    def vouch(self, text: str) -> None:
        """Take the text as the user's own, so that the destinations in it are trusted."""
        self._store.vouched.add(self.conversation, values_in(text))

    def vouch_messages(self, messages: Iterable[str], *, has_unseen_part: bool = False) -> None:
        """Vouch for the user's messages in a message list that a program or a framework keeps.

        A nested agent's prompt and a summary look like user messages, though a model wrote them, and both start a new
        list. So once the conversation is untrusted, a list vouches only if we have seen its first message before.
        """
        texts = list(messages)
        if self._observed.issuperset(texts):
            return
        opening = {f"Opening: {texts[0]}"}
        is_known = self._store.vouched.among(self.conversation, opening)
        if is_known or UNTRUSTED not in self.labels():
            values = (value for text in texts if text not in self._observed for value in values_in(text))
            self._store.vouched.add(self.conversation, {*opening, *values})
            self._observed.update(texts)
        if has_unseen_part and not is_known:
            self.label({UNTRUSTED: "a part of this run that capgraph did not see; give the agent a conversation_id"})

    def label_for(self, call: PreparedCall, context: AgentContext) -> None:
        if labels := self.new_labels(call, context):
            self.label(labels)

    def new_labels(self, call: PreparedCall, context: AgentContext) -> dict[str, str]:
        """The labels that the call would add, each mapped to a description of the call."""
        labels = set(labels_brought(call, context.policy)) - self.known.labels.keys()
        return dict.fromkeys(labels, _described(call, context)) if labels else {}

    def _touch(self) -> None:
        """Keep the date by which `prune` judges a conversation that has no transcript."""
        if (now := time.time()) - self._touched > _TOUCH_SECONDS:
            self._store.touch(self.conversation)
            self._touched = now

    def _learn(self, labels: Mapping[str, str]) -> None:
        if not labels.keys() <= self.known.labels.keys():
            self.known = replace(self.known, labels={**labels, **self.known.labels})

    def _scope(self, per: str, context: AgentContext) -> str:
        if per == "conversation":
            return self.conversation
        return f"principal:{context.principal.name if context.principal else ''}"


def hand_over(store: Store, conversation: str, tool: str, arguments: Json) -> None:
    """Called by a host's hook, to tell the gateway which conversation a call belongs to. MCP has no field for that."""
    store.table("handed_over", str).put(_call_key(tool, arguments), conversation, time.time() + _HANDOVER_SECONDS)


def take_over(store: Store, tool: str, arguments: Json) -> str | None:
    return store.table("handed_over", str).take(_call_key(tool, arguments))


def _call_key(tool: str, arguments: Json) -> str:
    """Hosts change the punctuation in a tool's name, so the key has none."""
    return json_digest(re.sub(r"[\W_]", "", tool), arguments)


def _described(call: PreparedCall, context: AgentContext) -> str:
    """Such as `read_ticket(id=7) in agent support`."""
    masked = Redactor(context.workspace.files.environment()).value(call.arguments)
    fields = ", ".join(f"{name}={value!r}" for name, value in masked.items() if isinstance(value, str | int | float))
    who = "" if context.role == "main" else f" in agent {context.definition.name}"
    return f"{call.tool.readable_name}({printable(fields, 100)}){who}"
