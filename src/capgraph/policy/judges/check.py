"""One call while it is checked: the rules that bind it, and the steps that every kind of action goes through."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from capgraph.core.actions import Action, Runs, Sandboxed
from capgraph.core.agents import AgentDefinition
from capgraph.core.calls import PreparedCall
from capgraph.core.rules import Reason, Rule
from capgraph.core.text import some
from capgraph.core.tools import Json, ToolInfo
from capgraph.policy.conditional_rules import Conditions
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.policy.protections import Protections, protections
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.names import ToolNames

Finder = Callable[[RuleList], Rule | None]
"""Looks one action up in one list."""


class CallCheck:
    """Each step gives a `Reason` when it settles the action, and None to pass it on. So judges chain them with `or`."""

    def __init__(self, call: PreparedCall, context: AgentContext) -> None:
        self.call = call
        self.context = context
        self.tool = tool = call.tool
        self.arguments = arguments = call.arguments
        self.actions = actions = call.actions
        self.conditions = Conditions(call, context)
        self.policy = policy = self.conditions.policy
        """With the conditional rules that hold for this call."""
        self.agent = agent = context.definition
        self.launch = launch = context.launch
        self.workspace = context.workspace
        self.mode = "default" if launch.mode == "bypassPermissions" and policy.disable_bypass else launch.mode
        self.denies = (policy.denying, _disallowing(agent.disallowed)) if agent.disallowed else (policy.denying,)
        self.limits = _limits(agent, tool, arguments)
        """The arguments that the agent's `tools` confines this tool to."""
        self.sandbox = box = _sandboxed(actions)
        self.auto_allowed = bool(box and box.auto_allow and not box.unenforced and not self._denies_every_path())
        self.blanket = policy.allowing.whole(tool) or policy.allowing.parameter(tool, arguments)
        """The allow rule that covers the call as a whole."""
        self.commands: dict[Runs, Reason | None] = {}
        """The verdicts on commands so far, which those on their files refer to."""

    @property
    def defaults(self) -> Protections:
        return protections(self.policy, self.workspace)

    def under(self, policy: Policy) -> "CallCheck":
        """The same call, judged afresh by this policy."""
        return CallCheck(self.call, replace(self.context, policy=policy))

    def denied(self, action: str, find: Finder) -> Reason | None:
        for rules in self.denies:
            if rule := find(rules):
                where = "" if rules is self.policy.denying else " in this agent's disallowedTools"
                return Reason(action, "deny", f"denied by {rule}{where}", rule)
        return None

    def beyond_limits(self, action: str, kind: str, find: Finder) -> Reason | None:
        rules = self.limits.of_kind(kind) if self.limits else ()
        if self.limits and rules and not find(self.limits):
            return Reason(action, "deny", f"this agent is limited to {', '.join(map(str, rules))}", rules[0])
        return None

    def not_read_only(self, action: str) -> Reason | None:
        """For an action that may change something."""
        if not self.launch.refuses_writes:
            return None
        who = "this agent is read-only, and" if self.launch.read_only else "plan mode"
        return Reason(action, "deny", f"{who} refuses what is not known to be read-only")

    def asked(self, action: str, find: Finder) -> Reason | None:
        rule = find(self.policy.asking)
        return Reason(action, "ask", f"{rule} asks first", rule, mandatory=True) if rule else None

    def allowed(self, action: str, rule: Rule | None) -> Reason | None:
        return Reason(action, "allow", f"allowed by {rule}", rule) if rule else None

    def by_default(self, action: str, why: str = "no rule allows it") -> Reason:
        """The last step, for what no rule speaks of."""
        if self.auto_allowed:
            return Reason(action, "allow", "runs in the sandbox")
        if self.mode == "bypassPermissions":
            return Reason(action, "allow", "allowed in bypassPermissions mode")
        return Reason(action, "ask", why)

    def unless_unenforced(self, reason: Reason) -> Reason:
        """A program that could break a rule which the sandbox does not enforce must ask, whatever allows it."""
        if not (self.sandbox and self.sandbox.unenforced):
            return reason
        gaps = self.sandbox.unenforced
        if boundless := next((rule for rule in gaps if (rule.argument or "").startswith("//**")), None):
            remedy = f"no search covers every disk, so start it at a folder: Read({str(boundless.argument)[2:]})"
        elif self.sandbox.unsealed:
            remedy = "Landlock cannot while a call adds or removes files beside them, and bubblewrap can"
        else:
            remedy = "bubblewrap would"
        why = f"this sandbox does not enforce {some([rule.text for rule in gaps])} ({remedy}); {reason.why}"
        return replace(reason, verdict="ask", why=why, mandatory=True)

    def is_enforced(self, rule: Rule) -> bool:
        """Whether the sandbox itself keeps the command to this path rule. It could not run under a bare `Read`."""
        if self.sandbox is None:
            return False
        if rule.argument is None:
            return rule.tool == "Edit" and self.sandbox.read_only
        return rule not in self.sandbox.unenforced

    @property
    def cannot_write(self) -> bool:
        return self.sandbox is not None and self.sandbox.read_only

    def _denies_every_path(self) -> bool:
        bare = (self.policy.denying.every_path("read"), self.policy.denying.every_path("edit"))
        return any(rule and not self.is_enforced(rule) for rule in bare)


@lru_cache(maxsize=256)
def _disallowing(rules: tuple[Rule, ...]) -> RuleList:
    return RuleList(rules, of_agent=True)


@lru_cache(maxsize=256)
def _confining(rules: tuple[Rule, ...]) -> RuleList:
    return RuleList(rules, granting=True, of_agent=True)


@lru_cache(maxsize=256)
def _named(rules: tuple[Rule, ...]) -> ToolNames:
    return ToolNames(rules)  # read as assembly reads it, so that whatever it shows is confined


def _sandboxed(actions: Sequence[Action]) -> Sandboxed | None:
    for action in actions:
        if isinstance(action, Sandboxed):
            return action
    return None


def _limits(agent: AgentDefinition, tool: ToolInfo, arguments: Json) -> RuleList | None:
    entries = _named(agent.tools).matching(tool) if agent.tools else ()
    if not entries or any(rule.argument is None for rule in entries):
        return None
    limits = _confining(entries)
    return None if limits.parameter(tool, arguments) else limits
