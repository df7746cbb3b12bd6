"""`[tools]` and `[flow]`: what a call brings into a conversation, and what it may do after untrusted text has come in.

Nothing can tell which of the model's words injected text has steered. So once a conversation has the label
`untrusted`, a call asks if it cannot be undone, or if it sends data to a destination that nobody trusted has named.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec.structs import replace

from capgraph.core.actions import Action, Connects, Fetches, Reads, Runs, Writes
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import did_you_mean
from capgraph.core.messages import ToolResult
from capgraph.core.rules import Reason, Rule
from capgraph.core.tables import UNTRUSTED, ToolTraits
from capgraph.core.text import printable, some
from capgraph.core.tools import BUILTIN_NAMES, ToolInfo
from capgraph.policy.arguments import resolved
from capgraph.policy.context import AgentContext
from capgraph.policy.domains import DomainMatcher
from capgraph.policy.names import ToolNames
from capgraph.policy.parameters import ParameterMatcher, matches_address
from capgraph.policy.policy import Policy
from capgraph.policy.vouching import Destination, at_path, destinations_in, hosts_linked, scalars, values_returned

_OURS = BUILTIN_NAMES | {"Resource", "Prompt"}
_NOTHING = ToolTraits(trusted=False)


def traits_of(tool: ToolInfo, policy: Policy) -> ToolTraits:
    """All that is said of a tool, added up. `trusted` is False for one that nobody has described."""
    if not policy.tools and tool.traits is None:
        return _NOTHING
    entries = [*_Descriptions.of(policy).naming(tool), *filter(None, [tool.traits])]
    trusted = [each for each in entries if each.trusted]
    returns = None if all(each.returns is None for each in trusted) else _union(entries, "returns")
    said = [
        each.irreversible for each in entries if each.irreversible or (each.trusted and each.irreversible is not None)
    ]
    return ToolTraits(
        reads=_union(entries, "reads"),
        writes=_union(entries, "writes"),
        sends_to=_union(entries, "sends_to"),
        returns=_union([*entries, _default_result(tool)], "returns") if returns is None else returns,
        vouches=_union(trusted, "vouches"),
        irreversible=any(said) if said else _is_hinted_destructive(tool),  # a server's hint may only tighten
        source=next((each.source for each in entries if each.source), None),
        trusted=bool(trusted),
    )


class _Descriptions:
    """As with rules, a name that could mean two tools restricts both, and describes only the one."""

    def __init__(self, policy: Policy) -> None:
        self._entries = {Rule(str(at), name): traits for at, (name, traits) in enumerate(policy.tools)}
        self._widely, self._narrowly = ToolNames(self._entries), ToolNames(self._entries, granting=True)

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, policy: Policy) -> "_Descriptions":
        return cls(policy)

    def naming(self, tool: ToolInfo) -> Iterator[ToolTraits]:
        surely = self._narrowly.matching(tool)
        for rule in self._widely.matching(tool):
            if "*" not in rule.tool or not _is_ours(tool):  # `[tools."*"]` must not make WebFetch trusted
                yield self._entries[rule] if rule in surely else replace(self._entries[rule], trusted=False)

    def naming_exactly(self, tool: ToolInfo) -> Iterator[ToolTraits]:
        return (self._entries[rule] for rule in self._widely.matching(tool) if rule.tool == tool.name)


def _union(entries: Sequence[ToolTraits], field: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word for each in entries for word in getattr(each, field) or ()))


def _default_result(tool: ToolInfo) -> ToolTraits:
    return ToolTraits(returns=() if _is_ours(tool) else (UNTRUSTED,))


def _is_ours(tool: ToolInfo) -> bool:
    """A built-in is described by its actions."""
    return tool.server is None and tool.name in _OURS


def _is_hinted_destructive(tool: ToolInfo) -> bool:
    return tool.hint("destructiveHint") is True and tool.hint("readOnlyHint") is not True


def declared_paths(call: PreparedCall, context: AgentContext) -> Iterator[Action]:
    """The files that `reads` and `writes` point to. They are judged as those of Read and Write are."""
    traits, workspace = traits_of(call.tool, context.policy), context.workspace
    for fields, kind in ((traits.reads, Reads), (traits.writes, Writes)):
        for text in (text for field in fields for text in scalars(at_path(call.arguments, field))):
            path = resolved(text, workspace, context.cwd)
            yield kind(path, recursive=workspace.files.kind(path) == "folder")


def misdescribed(tool: ToolInfo, policy: Policy) -> Iterator[Reason]:
    """A field that the tool lacks guards nothing, so the tool is refused until its description is mended.

    A list may name a spare field, such as `bcc`, if it also names a real one and the spare is no typo.
    """
    fields = tool.spec.input_schema.get("properties")
    if not (policy.tools and fields and isinstance(fields, dict)) or tool.spec.input_schema.get("additionalProperties"):
        return
    for traits in _Descriptions.of(policy).naming_exactly(tool):
        for names in (traits.reads, traits.writes, traits.sends_to):
            absent = [name for name in names if name not in fields and name.partition(".")[0] not in fields]
            for name in absent:
                near = did_you_mean(name, fields.keys() - set(names))
                if near or len(absent) == len(names):
                    remedy = f"did you mean {near}?" if near else f"its fields are {some(list(fields), 12)}"
                    why = f"its description names a field {name}, which it does not have; {remedy}"
                    rule = Rule(f"[tools.{tool.name}]", tool.name, source=traits.source)
                    yield Reason(tool.readable_name, "deny", why, rule)


def labels_brought(call: PreparedCall, policy: Policy) -> tuple[str, ...]:
    """The labels that the call's result will put on the conversation."""
    labels = traits_of(call.tool, policy).returns
    if labels is None:
        labels = _default_result(call.tool).returns if policy.flow.enabled else ()
    actions = [call.late] if call.late else call.actions
    fetches = any(
        isinstance(each, Connects | Fetches) or (isinstance(each, Runs) and each.uses_network) for each in actions
    )
    return (*(labels or ()), *([UNTRUSTED] if fetches else ()))


def values_vouched(call: PreparedCall, result: ToolResult, policy: Policy) -> set[str]:
    """The values that a result vouches for. Of the built-ins only the user's answers do: a model can write files."""
    traits = traits_of(call.tool, policy)
    if _is_ours(call.tool) and call.tool.name == "AskUserQuestion" and not result.is_error:
        return values_returned(result, call.arguments)
    if result.is_error or not traits.trusted or _is_ours(call.tool):
        return set()
    if traits.returns == ():
        return values_returned(result, call.arguments)
    return values_returned(result, call.arguments, traits.vouches) if traits.vouches else set()


def destinations(call: PreparedCall, policy: Policy) -> list[Destination]:
    found: list[Destination] = []
    for action in [call.late] if call.late else call.actions:
        if isinstance(action, Connects):
            found.append(Destination(action.host))
        elif isinstance(action, Runs):
            found += map(Destination, action.hosts)
    if not call.late and (fields := traits_of(call.tool, policy).sends_to):
        found += (each for field in fields for each in destinations_in(field, call.arguments))
        # A link in a message sends data too, when a preview fetches it or a reader follows it.
        found += hosts_linked(scalars([value for name, value in call.arguments.items() if name not in fields]))
    return list(dict.fromkeys(found))


def judge_flow(call: PreparedCall, context: AgentContext, policy: Policy) -> Iterator[Reason]:
    """`policy` is the one in force for this call, whose allow rules may name a destination."""
    origin = context.facts.labels.get(UNTRUSTED)
    if origin is None or not policy.flow.enabled:
        return
    tool, traits = call.tool, traits_of(call.tool, policy)
    rule, after = Rule("[flow]", tool.name, source=policy.flow.source), f"untrusted text came in with {origin}"
    if traits.irreversible and not call.late:
        yield Reason(tool.readable_name, "ask", f"it cannot be undone, and {after}", rule, mandatory=True)
    elif not traits.trusted and tool.access == "unknown" and not call.late:
        why = f"nothing says what it does, and {after}; describe it under [tools] or in @tool"
        yield Reason(tool.readable_name, "ask", why, rule, mandatory=True)
    unvouched = [each.text for each in destinations(call, policy) if not _is_vouched(each, tool, context, policy)]
    if unvouched:
        why = f"neither the user nor a trusted source named that destination, and {after}"
        yield Reason(f"send to {some([printable(text, 120) for text in unvouched])}", "ask", why, rule, mandatory=True)


def _is_vouched(destination: Destination, tool: ToolInfo, context: AgentContext, policy: Policy) -> bool:
    if not context.facts.vouched.isdisjoint(destination.spellings):
        return True
    host, field = destination.host, destination.field
    for pattern in policy.flow.trusted_destinations:
        if field and matches_address(pattern.lower(), destination.text.lower()):
            return True
        if host and not re.search("[@/]", pattern) and DomainMatcher("WebFetch", pattern).matches((host, None)):
            return True
    if host and policy.allowing.domains.naming(host, 443):
        return True
    rule = policy.allowing.parameter(tool, {field: destination.text}) if field else None
    return rule is not None and bool(ParameterMatcher.of(rule).pattern.strip("*"))
