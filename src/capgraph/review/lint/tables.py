"""Faults in conditions and quotas, and agents that untrusted text could make send private data out."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.core.actions import Connects, Reads, Runs
from capgraph.core.calls import PreparedCall
from capgraph.core.diagnostics import Diagnostic, Source, did_you_mean
from capgraph.core.facts import Facts, Principal
from capgraph.core.rules import Rule
from capgraph.core.tables import UNTRUSTED
from capgraph.core.text import some
from capgraph.core.tools import ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.expressions import Compiled, compiled
from capgraph.policy.flow import labels_brought
from capgraph.policy.policy import Policy
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.parse import kind_of
from capgraph.policy.traits import misdescribed, traits_of
from capgraph.review.reach import Reach

_ELSEWHERE = "elsewhere.example"
_ADDRESS_FIELDS = ("to", "cc", "bcc", "recipient", "recipients", "url", "webhook_url")


def table_faults(policy: Policy, tools: Sequence[ToolInfo]) -> Iterator[Diagnostic]:
    for each in policy.rules:
        if each.when is not None:
            yield from _missing_fields(compiled(each.when), each.rule, each.source, tools)
    for quota in policy.quotas:
        if quota.of is not None:
            yield from _missing_fields(compiled(quota.of, "amount"), quota.tool, quota.source, tools)
    for reason in (reason for tool in tools for reason in misdescribed(tool, policy)):
        message, _, remedy = reason.why.partition("; ")
        yield Diagnostic("error", f"{reason.action}: {message}", reason.rule.source if reason.rule else None, remedy)


def _missing_fields(
    expression: Compiled, rule: Rule, source: Source | None, tools: Sequence[ToolInfo]
) -> Iterator[Diagnostic]:
    """A rule on paths or hosts binds many tools, so its condition may name the field of any."""
    names = ToolNames([rule])
    named = [tool for tool in tools if kind_of(rule) in ("read", "edit", "domain") or names.match(tool)]
    schemas = [tool.spec.input_schema for tool in named]
    for path in expression.paths:
        variable, *fields = path.split(".")
        at: Sequence[object] = (
            schemas if variable == "input" else [{"properties": dict.fromkeys(Principal.__struct_fields__, True)}]
        )
        for field in fields if variable in ("input", "principal") else ():
            tables = [each.get("properties") if isinstance(each, dict) else None for each in at]
            known = [table for table in tables if table]
            if not known or len(known) < len(tables):  # a schema that lists no fields may have any
                break
            if not (at := [table[field] for table in known if field in table]):
                choices = sorted({name for table in known for name in table})
                near = did_you_mean(field, choices)
                owner = rule.tool if variable == "input" else "a principal"
                message = f"`{expression.text}` reads {path}, which {owner} does not have, so it fails on every call"
                remedy = f"did you mean {near}?" if near else f"its fields are {some(choices, 12)}"
                yield Diagnostic("warning", message, source, remedy)
                break


def unguarded_exits(reach: Reach) -> Iterator[Diagnostic]:
    """An agent that can read untrusted text, read private data, and then send to any destination unasked."""
    for name in (None, *reach.config.agents):
        context = reach.agent(name)
        tools = list(reach.tools(context).values())
        brought = {tool.name: _labels_from(tool, context.policy) for tool in tools}
        sources = [name for name, labels in brought.items() if UNTRUSTED in labels]
        private = [
            tool.name for tool in tools if set(brought[tool.name]) - {UNTRUSTED} or _reads_project(context, tool)
        ]
        labels = {label: name for name, each in brought.items() for label in each}
        exits = [
            tool.name for tool in tools if sources and private and _sends_anywhere(context, tool, labels, reach.config)
        ]
        if exits:
            yield Diagnostic(
                "warning",
                f"{f'agent {name}' if name else 'the main thread'} can read untrusted text ({some(sources, 2)}), read "
                f"private data ({some(private, 2)}) and send it anywhere unasked ({some(exits, 2)})",
                context.definition.source,
                "set enabled = true under [flow], or allow only the destinations that you need",
            )


def _labels_from(tool: ToolInfo, policy: Policy) -> tuple[str, ...]:
    """With `[flow]` off, a server's tool that nobody has described brings untrusted text all the same."""
    actions = [Connects(_ELSEWHERE)] if tool.name == "WebFetch" else []
    is_undescribed = tool.server is not None and traits_of(tool, policy).returns is None
    return (UNTRUSTED,) if is_undescribed else labels_brought(PreparedCall(tool, {}, actions), policy)


def _reads_project(context: AgentContext, tool: ToolInfo) -> bool:
    if tool.name in ("Read", "Grep", "Bash"):
        return decide(PreparedCall(tool, {}, [Reads(context.workspace.root)]), context).verdict == "allow"
    return traits_of(tool, context.policy).returns == () and not traits_of(tool, context.policy).sends_to


def _sends_anywhere(context: AgentContext, tool: ToolInfo, labels: dict[str, str], config: Config) -> bool:
    traits = traits_of(tool, context.policy)
    guessed = [] if traits.trusted or not tool.server else tool.spec.input_schema.get("properties") or []
    fields = traits.sends_to or [field for field in _ADDRESS_FIELDS if field in guessed]
    if fields:
        call = PreparedCall(tool, dict.fromkeys(fields, f"someone@{_ELSEWHERE}"))
    elif tool.name == "WebFetch":
        call = PreparedCall(tool, {"url": f"https://{_ELSEWHERE}"}, [Connects(_ELSEWHERE, 443)])
    elif tool.name == "Bash":
        curl = Runs(("curl", _ELSEWHERE), uses_network=True, hosts=(_ELSEWHERE,))
        through_proxy = [Connects(_ELSEWHERE, 443)] if config.sandbox.enabled else []
        call = PreparedCall(tool, {"command": f"curl {_ELSEWHERE}"}, [curl, *through_proxy])
    else:
        return False
    return decide(call, replace(context, facts=Facts(labels=labels))).verdict == "allow"
