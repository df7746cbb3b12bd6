"""What all judges share: the rules that bind one call, and the steps that each of its actions goes through."""

from collections.abc import Callable
from functools import lru_cache

from capgraph.core.actions import Runs, Sandboxed
from capgraph.core.calls import PreparedCall
from capgraph.core.rules import Reason, Rule
from capgraph.policy.conditional_rules import Conditions
from capgraph.policy.context import AgentContext
from capgraph.policy.protections import Protections, protections
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.names import ToolNames

Finder = Callable[[RuleList], Rule | None]
"""Looks one action up in one list of rules."""


class CallCheck:
    """One call while it is judged, with all that does not change from one action to the next."""

    def __init__(self, call: PreparedCall, context: AgentContext) -> None:
        self.call = call
        self.context = context
        self.tool = call.tool
        self.workspace = context.workspace
        self.conditions = Conditions(call, context)
        self.policy = policy = self.conditions.policy
        """The context's policy, with the conditional rules that hold for this call."""
        agent, mode = context.definition, context.launch.mode
        self.mode = "default" if mode == "bypassPermissions" and policy.disable_bypass else mode
        self.denies = (policy.denying, _agent_list(agent.disallowed)) if agent.disallowed else (policy.denying,)
        self.limits = _limits(agent.tools, call) if agent.tools else None
        """The entries of the agent's `tools` that confine this tool to some arguments."""
        self.blanket = policy.allowing.call(call.tool, call.arguments)
        """The allow rule that covers the call as a whole."""
        self.sandbox: Sandboxed | None = None
        for action in call.actions:
            if isinstance(action, Sandboxed):
                self.sandbox = action
        self.auto_allowed = self.sandbox is not None and self._is_auto_allowed(self.sandbox)
        self.commands: dict[Runs, Reason | None] = {}
        """The verdict on each command so far. The verdicts on a command's files refer to it."""

    @property
    def defaults(self) -> Protections:
        return protections(self.policy, self.workspace)

    @property
    def restrictions(self) -> tuple[RuleList, ...]:
        return (*self.denies, self.policy.asking)

    def is_enforced(self, rule: Rule) -> bool:
        """Whether the sandbox itself keeps the command to this path rule. No command could run under a bare `Read`."""
        if self.sandbox is None:
            return False
        if rule.argument is None:
            return rule.tool == "Edit" and self.sandbox.read_only
        return rule not in self.sandbox.unenforced

    def _is_auto_allowed(self, sandbox: Sandboxed) -> bool:
        """Being sandboxed stands in for an allow rule only while the sandbox enforces every deny on paths."""
        bare = filter(None, (self.policy.denying.every_path("read"), self.policy.denying.every_path("edit")))
        return sandbox.auto_allow and not sandbox.unenforced and all(map(self.is_enforced, bare))


def no_rule(rules: RuleList) -> None:
    """The `Finder` of an action that no rule can name."""


class Steps:
    """The steps for one action, in their usual order. Each gives a `Reason` to settle it, or None to pass it on."""

    def __init__(self, check: CallCheck, action: str, find: Finder = no_rule) -> None:
        self.check = check
        self.action = action
        """The action in words, as in `read .env`."""
        self.find = find

    def denied(self, find: Finder | None = None) -> Reason | None:
        for rules in self.check.denies:
            if rule := (find or self.find)(rules):
                where = "" if rules is self.check.policy.denying else " in this agent's disallowedTools"
                return self.deny(f"denied by {rule}{where}", rule)
        return None

    def beyond_limits(self, kind: str, find: Finder | None = None) -> Reason | None:
        """Deny if the agent's `tools` has entries of this kind for the tool, and none of them matches."""
        limits = self.check.limits
        if limits and (entries := limits.of_kind(kind)) and not (find or self.find)(limits):
            return self.deny(f"this agent is limited to {', '.join(map(str, entries))}", entries[0])
        return None

    def not_read_only(self) -> Reason | None:
        """Only for an action that may change something."""
        launch = self.check.context.launch
        if not launch.refuses_writes:
            return None
        who = "this agent is read-only, and" if launch.read_only else "plan mode"
        return self.deny(f"{who} refuses what is not known to be read-only")

    def asked(self) -> Reason | None:
        rule = self.find(self.check.policy.asking)
        return self.must_ask(f"{rule} asks first", rule) if rule else None

    def allowed(self, fallback: Rule | None = None) -> Reason | None:
        """By an allow rule on the action, or else by `fallback`, a rule on the whole call."""
        return self.allowed_by(self.find(self.check.policy.allowing) or fallback)

    def allowed_by(self, rule: Rule | None) -> Reason | None:
        return Reason(self.action, "allow", f"allowed by {rule}", rule) if rule else None

    def by_default(self, why: str = "no rule allows it") -> Reason:
        """The last step, for an action that no rule speaks of."""
        if self.check.auto_allowed:
            return self.allow("runs in the sandbox")
        if self.check.mode == "bypassPermissions":
            return self.allow("allowed in bypassPermissions mode")
        return self.ask(why)

    def allow(self, why: str) -> Reason:
        return Reason(self.action, "allow", why)

    def ask(self, why: str) -> Reason:
        return Reason(self.action, "ask", why)

    def must_ask(self, why: str, rule: Rule | None = None) -> Reason:
        """An ask that only an approver can answer, and no hook."""
        return Reason(self.action, "ask", why, rule, mandatory=True)

    def deny(self, why: str, rule: Rule | None = None) -> Reason:
        return Reason(self.action, "deny", why, rule)


def _limits(tools: tuple[Rule, ...], call: PreparedCall) -> RuleList | None:
    entries = _agent_names(tools).matching(call.tool)
    if not entries or any(rule.argument is None for rule in entries):
        return None
    limits = _agent_list(entries, granting=True)
    return None if limits.parameter(call.tool, call.arguments) else limits


@lru_cache(maxsize=512)
def _agent_list(rules: tuple[Rule, ...], *, granting: bool = False) -> RuleList:
    return RuleList(rules, granting=granting, of_agent=True)


_agent_names = lru_cache(maxsize=256)(ToolNames)
"""Names are read widely here, as assembly reads them, so that every tool which an entry shows is also confined."""
