"""Names of tools, servers, fields and agents that match nothing.

An unknown name may be another product's, or come from code, so only a near miss is a warning.
"""

from collections.abc import Collection, Iterator, Sequence

from capgraph.agents.setup import Setup
from capgraph.assembly.servers import servers_named, unoffered
from capgraph.config.spelling import Corrections, builtin_meant, is_known, near_miss
from capgraph.core.agents import FORK, AgentDefinition
from capgraph.core.diagnostics import Diagnostic, Level, Source, suggestion
from capgraph.core.facts import Principal
from capgraph.core.rules import Rule
from capgraph.core.text import some
from capgraph.core.tools import Catalogue, Json, ToolInfo
from capgraph.policy.expressions import Compiled, compiled
from capgraph.policy.policy import Policy
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.parameters import ParameterMatcher
from capgraph.policy.rules.parse import kind_of
from capgraph.policy.rules.resources import ResourceMatcher
from capgraph.policy.traits import misdescribed
from capgraph.review.lint.rules import not_yet_reported
from capgraph.review.reach import with_inline

_PRINCIPAL_SCHEMA = {"properties": dict.fromkeys(Principal.__struct_fields__, True)}


def misnamed(setup: Setup) -> Iterator[Diagnostic]:
    policy, agent_names = setup.config.policy, [*setup.definitions, FORK]
    tabled = (*(each.rule for each in policy.rules), *(quota.tool for quota in policy.quotas))
    rules = (*policy.deny, *policy.ask, *policy.allow, *tabled)
    granting = {*policy.allow, *(each.rule for each in policy.rules if each.grants)}
    everything = with_inline(setup, *setup.inline)
    yield from _misnamed_in(rules, granting, everything, agent_names)
    yield from _misnamed_items(rules, everything)
    yield from _misnamed_in_tables(policy, everything.tools)
    yield from _unknown_names(not_yet_reported(rules, setup.config), everything)
    for name, agent in setup.config.agents.items():
        catalogue, listed = with_inline(setup, name), agent.tools or ()
        yield from _misnamed_in((*listed, *agent.disallowed), listed, catalogue, agent_names)
        yield from _absent_servers(agent, [server.name for server in catalogue.servers])


def _misnamed_in(
    rules: Sequence[Rule], granting: Collection[Rule], catalogue: Catalogue, agent_names: Sequence[str]
) -> Iterator[Diagnostic]:
    yield from unoffered(rules, catalogue)
    yield from _misnamed_fields(rules, granting, catalogue)
    for rule, meant in _meant(rules, catalogue).items():
        yield Diagnostic("warning", f"{rule} matches no tool", rule.source, f"did you mean {meant}?")
    for rule in (rule for rule in rules if kind_of(rule) == "agent"):
        for name in map(str.strip, (rule.argument or "").split(",")):
            if "*" not in name and (near := near_miss(name, agent_names)) and near.casefold() != name.casefold():
                yield Diagnostic("warning", f"{rule} names no agent: {name}", rule.source, f"did you mean {near}?")


def _misnamed_items(rules: Sequence[Rule], catalogue: Catalogue) -> Iterator[Diagnostic]:
    for rule in (rule for rule in rules if kind_of(rule) in ("resource", "prompt")):
        if meant := Corrections(catalogue).item_meant(rule):
            yield Diagnostic("warning", f"{rule} names nothing", rule.source, f"did you mean {rule.tool}({meant})?")
        elif not any(ResourceMatcher.of(rule).is_for(server.name) for server in catalogue.servers):
            remedy = "write the server's name before the colon"
            yield Diagnostic("warning", f"{rule} names no server", rule.source, remedy)


def _absent_servers(agent: AgentDefinition, configured: Sequence[str]) -> Iterator[Diagnostic]:
    """Servers that an agent names and nobody configured. A missing required server only hides the agent."""
    for verb, servers in (("requires", agent.required_servers), ("declares", agent.shared_servers)):
        for server in (server for server in servers if server not in configured):
            message = f"agent {agent.name} {verb} server {server}, which is not configured"
            if near := near_miss(server, configured):
                yield Diagnostic("warning", message, agent.source, f"did you mean {near}?")
            elif verb == "declares":
                yield Diagnostic("note", message, agent.source, "configure it, or take it out of `mcpServers`")


def _unmatched(rules: Sequence[Rule], catalogue: Catalogue) -> list[Rule]:
    """The rules that match no tool, except those on a configured server, which `unoffered` reports."""
    plain = {tool.name for tool in catalogue.tools}
    doubtful = [rule for rule in rules if rule.tool not in plain and not servers_named(rule, catalogue)]
    names = ToolNames(doubtful)
    matched = {rule for tool in catalogue.tools for rule in names.matching(tool)}
    return [rule for rule in doubtful if rule not in matched]


def _meant(rules: Sequence[Rule], catalogue: Catalogue) -> dict[Rule, str]:
    """The MCP tool or server that each rule misses, by a typo in the server's name or in the prefix."""
    corrections = Corrections(catalogue)
    doubtful = (
        rule for rule in _unmatched(rules, catalogue) if rule.tool.startswith("mcp__") or not is_known(rule.tool)
    )
    return {rule: name for rule in doubtful for name in corrections.candidates(rule.tool) if name.startswith("mcp__")}


def _misnamed_fields(rules: Sequence[Rule], granting: Collection[Rule], catalogue: Catalogue) -> Iterator[Diagnostic]:
    """Rules on a field that can never match. For a restriction that is an error, and its tool is refused."""
    names = ToolNames(rule for rule in rules if kind_of(rule) == "parameter")
    fields: dict[Rule, set[str]] = {}
    for tool in (tool for tool in catalogue.tools if tool.server):
        for rule in names.matching(tool):
            if fault := ParameterMatcher.of(rule).why_never(tool):
                level: Level = "warning" if rule in granting else "error"
                yield Diagnostic(level, f"{rule} can never match: {fault[0]}", rule.source, fault[1])
            else:
                fields.setdefault(rule, set()).update(tool.spec.input_schema.get("properties", ()))
    for rule, known in fields.items():
        if (field := ParameterMatcher.of(rule).field) and known and field not in known:
            remedy = suggestion(field, sorted(known), "its fields")
            yield Diagnostic("warning", f"{rule} looks at a field that the tool does not have", rule.source, remedy)


def _unknown_names(rules: Sequence[Rule], catalogue: Catalogue) -> Iterator[Diagnostic]:
    """Unknown names in the permission lists. The loader reports those in agents' lists."""
    explained = _meant(rules, catalogue)
    files: dict[str, dict[str, Source | None]] = {}
    for rule in (rule for rule in _unmatched(rules, catalogue) if rule not in explained):
        if meant := builtin_meant(rule.tool):
            yield Diagnostic("warning", f"{rule} matches no tool", rule.source, f"did you mean {meant}?")
        elif rule.tool.startswith("mcp__") or not is_known(rule.tool):
            name = "__".join(rule.tool.split("__")[:2])
            if "*" not in name:
                files.setdefault(rule.source.file if rule.source else "", {}).setdefault(name, rule.source)
    for names in files.values():
        message = f"rules name what is neither built in nor configured here: {some(list(names))}"
        remedy = "keep them if your code or another product provides them"
        yield Diagnostic("note", message, next(iter(names.values())), remedy)


def _misnamed_in_tables(policy: Policy, tools: Sequence[ToolInfo]) -> Iterator[Diagnostic]:
    for each in policy.rules:
        if each.when is not None:
            yield from _missing_fields(compiled(each.when), each.rule, each.source, tools)
    for quota in policy.quotas:
        if quota.of is not None:
            yield from _missing_fields(compiled(quota.of, "amount"), quota.tool, quota.source, tools)
    for reason in (reason for tool in tools for reason in misdescribed(tool, policy)):
        message, _, remedy = reason.why.partition("; ")
        yield Diagnostic("error", f"{reason.action}: {message}", reason.source, remedy)


def _missing_fields(
    expression: Compiled, rule: Rule, source: Source | None, tools: Sequence[ToolInfo]
) -> Iterator[Diagnostic]:
    """Fields that an expression reads and no tool of its rule has. A rule on paths or hosts binds every tool."""
    names = ToolNames([rule])
    bound = [tool for tool in tools if kind_of(rule) in ("read", "edit", "domain") or names.match(tool)]
    schemas: dict[str, list[Json]] = {
        "input": [tool.spec.input_schema for tool in bound],
        "principal": [_PRINCIPAL_SCHEMA],
    }
    for path in expression.paths:
        variable, *fields = path.split(".")
        if missing := _first_missing(fields, schemas.get(variable, [])):
            field, choices = missing
            owner = rule.tool if variable == "input" else "a principal"
            message = f"`{expression.text}` reads {path}, which {owner} does not have, so it fails on every call"
            yield Diagnostic("warning", message, source, suggestion(field, choices, "its fields"))


def _first_missing(fields: Sequence[str], schemas: Sequence[object]) -> tuple[str, list[str]] | None:
    """The first field of a path that none of the schemas has, with the fields that they have in its place."""
    for field in fields:
        tables = [schema.get("properties") or {} if isinstance(schema, dict) else {} for schema in schemas]
        if not (tables and all(tables)):  # a schema that lists no fields may have any
            return None
        if not (schemas := [table[field] for table in tables if field in table]):
            return field, sorted({name for table in tables for name in table})
    return None
