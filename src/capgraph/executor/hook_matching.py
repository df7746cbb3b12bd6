"""Which hooks a call sets off. A hook is matched broadly so that it can object, and narrowly before it may allow."""

import re
from collections.abc import Iterator
from functools import lru_cache

from capgraph.core.actions import Sandboxed
from capgraph.core.calls import PreparedCall
from capgraph.core.rules import Decision, Reason, Rule
from capgraph.core.settings import Hook
from capgraph.core.tools import EDIT_TOOLS, ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.policy import Policy
from capgraph.system.programs import script_digest

_WHY_HELD = {
    "untrusted": "is not trusted, so it cannot run; review it with `capgraph trust`",
    "unsupported": "is of a kind that capgraph cannot run",
    None: "was edited after this session started; review it with `capgraph trust`, and start again",
}


def hooks_of(context: AgentContext) -> tuple[Hook, ...]:
    return context.hooks + context.definition.hooks


def triggers(hook: Hook, call: PreparedCall, context: AgentContext) -> bool:
    """A hook's `if` is read as an ask rule here, so `git -C lib push` sets off a guard on `Bash(git push *)`."""
    if hook.meant and triggers(hook.meant, call, context):
        return True
    if not _names_tool(hook.matcher, call.tool):
        return False
    if hook.condition is None:
        return True
    decision = _decide_under(_policy(hook.condition, granting=False), call, context)
    return decision.verdict == "deny" or any(reason.rule for reason in decision.reasons)


def may_allow(hook: Hook, call: PreparedCall, context: AgentContext) -> bool:
    """A hook's `if` is read as an allow rule here, so `Edit(src/**)` does not reach `vendor/src/`."""
    if not _names_tool(hook.matcher, call.tool):
        return False
    return (
        hook.condition is None
        or _decide_under(_policy(hook.condition, granting=True), call, context).verdict == "allow"
    )


def is_held(hook: Hook) -> bool:
    """Whether the hook cannot run, or one of its scripts has changed since it was trusted."""
    return bool(hook.held) or any(script_digest(path) != digest for path, digest in hook.scripts)


def is_guard(hook: Hook, tool: ToolInfo) -> bool:
    """Whether the hook may refuse the call or redact its result. The result of an edit holds nothing new."""
    redacts = hook.event == "PostToolUse" and not hook.is_async and tool.name not in EDIT_TOOLS
    return redacts or hook.event == "PreToolUse"


def held_guards(call: PreparedCall, context: AgentContext) -> Iterator[Reason]:
    """A guard that cannot run might have objected, so a person must decide in its place."""
    for hook in hooks_of(context):
        if is_guard(hook, call.tool) and triggers(hook, call, context) and is_held(hook):
            why = f"the hook that guards it ({hook.source}) {_WHY_HELD[hook.held]}"
            yield Reason(call.tool.readable_name, "ask", why, mandatory=True)


def _decide_under(policy: Policy, call: PreparedCall, context: AgentContext) -> Decision:
    """The verdict under this policy alone, with no mode and no sandbox to allow anything."""
    actions = [action for action in call.actions if not isinstance(action, Sandboxed)]
    bare = AgentContext(policy=policy, workspace=context.workspace)
    return decide(PreparedCall(call.tool, call.arguments, actions), bare)


@lru_cache(maxsize=256)
def _policy(rule: Rule, *, granting: bool) -> Policy:
    return Policy(allow=[rule]) if granting else Policy(ask=[rule])


def _names_tool(matcher: str, tool: ToolInfo) -> bool:
    matcher = matcher.strip()
    alias = f"mcp__{tool.server}__{tool.raw_name or tool.name}" if tool.server else tool.name
    names = (tool.name, "Task" if alias == "Agent" else alias)
    if matcher in ("", "*"):
        return True
    if re.fullmatch(r"[\w|,\s-]+", matcher):
        return any(name in re.split(r"\s*[|,]\s*", matcher) for name in names)
    try:
        return any(re.search(matcher, name) for name in names)
    except re.error:
        return True  # fail closed: a guard with a broken matcher runs for every tool
