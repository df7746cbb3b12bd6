"""What limits the calls of a visible tool: rules on arguments, asks, read-only and the sandbox."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.assembly.assemble import with_every_obstacle
from capgraph.assembly.stages import StageContext
from capgraph.core.actions import Action, Connects, Writes
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import Source
from capgraph.core.graph import Step, ToolGraph, ToolNode
from capgraph.core.rules import Reason, Rule, Verdict
from capgraph.core.settings import SandboxSettings
from capgraph.core.tools import EDIT_TOOLS, SHELL_TOOLS, ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import apply_rules, why_nobody_is_asked
from capgraph.policy.judges.steps import CallCheck
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.parse import kind_of

_PATH_KINDS = {
    **dict.fromkeys(("Read", "Glob", "Grep"), ("read",)),
    **dict.fromkeys(EDIT_TOOLS, ("edit",)),
    **dict.fromkeys(SHELL_TOOLS, ("read", "edit")),
}
_RULES_SHOWN = 6
_EFFECTS = {"deny": "refuses", "ask": "asks about", "allow": "allows"}


class CallNote(Struct, frozen=True):
    verdict: Verdict | Literal["confined"]
    topic: str
    text: str
    source: Source | None = None


class CallNotes:
    """For each tool of one agent, notes on what would deny its calls, ask about them or allow them."""

    def __init__(self, context: AgentContext, sandbox: SandboxSettings) -> None:
        self._context = context
        self._sandbox = sandbox
        self._unattended = why_nobody_is_asked(context)
        self._notes: dict[str, tuple[CallNote, ...]] = {}
        policy = context.policy
        lists: dict[Verdict, tuple[Rule, ...]] = {
            "deny": (*policy.deny, *context.definition.disallowed),
            "ask": policy.ask,
            "allow": policy.allow,
        }
        self._narrow = {verdict: [rule for rule in rules if rule.argument] for verdict, rules in lists.items()}
        self._named = {verdict: ToolNames(rules) for verdict, rules in self._narrow.items()}
        self._conditional = [(each, ToolNames([each.rule])) for each in policy.rules]
        self._unconditional = replace(context, policy=policy.replace(rules=(), quotas=()))
        self._listed = ToolNames(context.definition.tools or ())

    def marked(self, graph: ToolGraph) -> ToolGraph:
        """The graph with complete remedies, and with `refused` on each tool that must ask where nobody can answer."""
        context = self._context
        view = StageContext(context.environment, context.policy, context.definition, context.launch)
        return replace(graph, nodes=tuple(self._marked(with_every_obstacle(node, view)) for node in graph.nodes))

    def of(self, node: ToolNode) -> tuple[CallNote, ...]:
        """The notes for a node of a graph that `marked` returned."""
        return self._notes.get(node.name, ())

    def _marked(self, node: ToolNode) -> ToolNode:
        if node.state == "removed" or node.refused or not (tool := node.tool):
            return node
        usual = self._usual(tool)
        if usual and usual.verdict == "ask" and self._unattended and not self._may_pass_unasked(tool, usual):
            rule = usual.rule
            first = f"remove {rule} from ask" if rule else None if usual.mandatory else f"allow {tool.name} by a rule"
            remedy = ", or ".join(filter(None, (first, "run the agent where it can ask")))
            reason = f"never callable: {usual.why}; {self._unattended}"
            return replace(node, refused=Step("agent", reason, usual.source, rule.text if rule else None, remedy))
        bounds = tuple(self._bounds(tool))
        is_limited = any(note.verdict == "deny" for note in bounds)  # no allow rule reaches past a limit
        rules = (note for note in self._rules(tool) if not (is_limited and note.verdict == "allow"))
        self._notes[node.name] = (*bounds, *rules, *self._otherwise(tool, usual))
        return node

    def _usual(self, tool: ToolInfo) -> Reason | None:
        """The verdict on a call that no rule on arguments singles out. None where there is no typical call."""
        probe: tuple[Action, ...] = ()
        if tool.name in EDIT_TOOLS:
            probe = (Writes(f"{self._context.workspace.root}/\N{HORIZONTAL ELLIPSIS}"),)
        elif tool.name == "WebFetch":
            probe = (Connects("any.invalid"),)
        decision = apply_rules(CallCheck(PreparedCall(tool, {}, probe), self._unconditional))
        if decision.verdict == "deny" or (tool.access == "actions" and not probe and decision.verdict == "allow"):
            return None
        return decision.deciding[0]

    def _may_pass_unasked(self, tool: ToolInfo, ask: Reason) -> bool:
        """Whether the sandbox, a narrower rule or a hook might let some call through unasked."""
        if self._runs_in_sandbox_unasked(tool) and (tool.name in SHELL_TOOLS or not ask.mandatory):
            return True
        conditional = (each for each, names in self._conditional if each.grants and names.match(tool))
        hooks = (
            hook for hook in (*self._context.hooks, *self._context.definition.hooks) if hook.event != "PostToolUse"
        )
        return not ask.mandatory and any((*self._rules_about(tool, "allow"), *conditional, *hooks))

    def _runs_in_sandbox_unasked(self, tool: ToolInfo) -> bool:
        return self._sandbox.enabled and self._sandbox.auto_allow and tool.name in (*SHELL_TOOLS, *EDIT_TOOLS)

    def _rules_about(self, tool: ToolInfo, verdict: Verdict) -> list[Rule]:
        """The rules with an argument that bear on the tool. Path rules bind every tool that touches files."""
        kinds = _PATH_KINDS.get(tool.name, ())
        if verdict == "deny" and tool.name in EDIT_TOOLS:
            kinds += ("read",)
        of_paths = (rule for rule in self._narrow[verdict] if kind_of(rule) in kinds) if kinds else ()
        return list(dict.fromkeys((*self._named[verdict].matching(tool), *of_paths)))

    def _rules(self, tool: ToolInfo) -> Iterator[CallNote]:
        for verdict in self._narrow:
            rules = self._rules_about(tool, verdict)
            for rule in rules[:_RULES_SHOWN]:
                yield CallNote(verdict, "rule", f"{_EFFECTS[verdict]} `{rule}`", rule.source)
            if len(rules) > _RULES_SHOWN:
                yield CallNote(verdict, "rule", f"and {len(rules) - _RULES_SHOWN:,} more {verdict} rules")
        for each, names in self._conditional:
            if names.match(tool):
                when = f" when `{each.when}`" if each.when else ""
                yield CallNote(each.verdict, "rule", f"{_EFFECTS[each.verdict]} `{each.rule}`{when}", each.source)

    def _bounds(self, tool: ToolInfo) -> Iterator[CallNote]:
        launch, agent, entries = self._context.launch, self._context.definition, self._listed.matching(tool)
        if entries and all(rule.argument for rule in entries):
            only = ", ".join(f"`{rule}`" for rule in entries)
            yield CallNote("deny", "limit", f"refuses all but {only}", entries[0].source)
        if tool.name not in SHELL_TOOLS:
            return
        if launch.refuses_writes:
            topic, source = ("read-only", agent.read_only_source) if launch.read_only else ("plan mode", None)
            yield CallNote("deny", topic, "refuses a command that might change anything", source)
        if self._sandbox.enabled:
            yield CallNote("confined", "sandbox", "commands run in the sandbox", self._sandbox.source)
        else:
            yield CallNote("ask", "sandbox", "off, so an allowed command is not confined")

    def _otherwise(self, tool: ToolInfo, usual: Reason | None) -> Iterator[CallNote]:
        if self._runs_in_sandbox_unasked(tool) and not (usual and usual.mandatory and tool.name in EDIT_TOOLS):
            yield CallNote("allow", "otherwise", "runs unasked, within the sandbox's bounds")
        elif usual and usual.verdict == "allow":
            yield CallNote("allow", "otherwise", f"runs unasked: {usual.why}", usual.source)
        elif usual:
            yield self._asking(usual.why, usual.source)
        elif tool.name in SHELL_TOOLS and (blanket := self._context.policy.allowing.whole(tool)):
            yield CallNote("allow", "otherwise", f"runs unasked: allowed by {blanket}", blanket.source)
        elif tool.name in SHELL_TOOLS and self._context.mode != "bypassPermissions":
            yield self._asking("no rule allows the command, and it does more than read", None)

    def _asking(self, why: str, source: Source | None) -> CallNote:
        if self._unattended:
            return CallNote("deny", "otherwise", f"is refused: {why}; {self._unattended}", source)
        return CallNote("ask", "otherwise", f"asks: {why}", source)
