"""Gemini CLI's `settings.json`, and its policy files."""

import re
from collections.abc import Collection, Iterator

from capgraph.config.dialects.translation import (
    Restriction,
    Translation,
    command_rule,
    in_seconds,
    texts,
    tool_rule,
    with_entries,
    with_texts,
)
from capgraph.config.syntax.nodes import Node

_TOOLS = {
    **dict.fromkeys(("run_shell_command", "ShellTool"), "Bash"),
    **dict.fromkeys(("read_file", "ReadFileTool"), "Read"),
    **dict.fromkeys(("write_file", "WriteFileTool"), "Write"),
    **dict.fromkeys(("replace", "EditTool"), "Edit"),
    **dict.fromkeys(("glob", "GlobTool"), "Glob"),
    **dict.fromkeys(("grep_search", "search_file_content", "GrepTool"), "Grep"),
    **dict.fromkeys(("web_fetch", "WebFetchTool"), "WebFetch"),
    **dict.fromkeys(("google_web_search", "WebSearchTool"), "WebSearch"),
}
_LISTS: dict[tuple[str, ...], Restriction] = {
    ("tools", "exclude"): "deny",
    ("excludeTools",): "deny",
    ("tools", "confirmationRequired"): "ask",
}
_DECISIONS: dict[object, Restriction] = {"deny": "deny", "ask_user": "ask"}
_PLAIN_RULE = {"toolName", "mcpName", "commandPrefix", "decision", "priority", "denyMessage", "deny_message"}
_VARIABLE = r"\$([A-Za-z_]\w*)|\$\{(\w+)\}"


def translate(table: Node, others: Collection[str] = ()) -> Translation:
    found = Translation({name: with_entries(entry, _key) for name, entry in table.at("mcpServers").entries})
    if (allowed := table.at("mcp", "allowed")).value is not None:
        found.allowed = frozenset(texts(allowed))
    found.excluded = frozenset(texts(table.at("mcp", "excluded")))
    for keys, verdict in _LISTS.items():
        for item in table.at(*keys).items:
            _restrict(found, verdict, str(item.value), item.line, {*found.servers, *others})
    for keys in (("tools", "core"), ("coreTools",), ("policyPaths",), ("adminPolicyPaths",)):
        if (node := table.at(*keys)).value:
            found.gap(f"`{'.'.join(keys)}`", node.line)
    if (mode := table.at("general", "defaultApprovalMode")).value == "plan":
        found.gap("starting in plan mode", mode.line, 'is not translated; `default_mode = "plan"` says the same')
    return found


def _key(key: str, node: Node) -> Iterator[tuple[str, Node]]:
    """A variable that is not set stays as it is written, except in `env`, where it is empty."""
    default = ":-" if key == "env" else ""
    node = with_texts(node, lambda text: re.sub(_VARIABLE, lambda name: f"${{{name[1] or name[2]}{default}}}", text))
    if key == "timeout":
        yield from in_seconds("call_timeout", node)
    elif key == "oauth":
        yield key, Node(tuple(pair for pair in node.entries if pair[0] != "enabled"), node.line)
    else:
        yield key, node
    if key == "httpUrl":
        yield "transport", Node("http", node.line)


def translate_policy(table: Node, servers: Collection[str]) -> Translation:
    """A deny that a higher-priority allow may override becomes an ask, since our denies have no exceptions."""
    found, rules = Translation(), table.at("rule").items
    for rule in rules:
        if not (verdict := _DECISIONS.get(str(rule.at("decision").value))):
            continue
        if extra := sorted(dict(rule.entries).keys() - _PLAIN_RULE):
            found.gap(f"a rule with `{extra[0]}`", rule.line)
            continue
        if any(_overrides(other, rule) for other in rules):
            found.gap("this rule has exceptions, so it", rule.line, "asks about all the calls that it matches")
            verdict = "ask"
        tools, server = texts(rule.at("toolName")) or ["*"], rule.at("mcpName").value
        if prefixes := texts(rule.at("commandPrefix")):
            tools = [f"run_shell_command({prefix})" for prefix in prefixes]
        for tool in tools:
            if server:
                found.restrict(verdict, tool_rule(str(server), tool), rule.line)
            else:
                _restrict(found, verdict, tool, rule.line, servers)
    return found


def _overrides(other: Node, rule: Node) -> bool:
    def priority(node: Node) -> float:
        value = node.at("priority").value
        return value if isinstance(value, int | float) else 0

    def overlap(key: str) -> bool:
        ours, theirs = texts(rule.at(key)) or [""], texts(other.at(key)) or [""]
        return any(a.startswith(b.rstrip("*")) or b.startswith(a.rstrip("*")) for a in ours for b in theirs)

    is_higher = other.at("decision").value == "allow" and priority(other) > priority(rule)
    return is_higher and all(map(overlap, ("toolName", "mcpName", "commandPrefix")))


def _restrict(found: Translation, verdict: Restriction, tool: str, line: int | None, servers: Collection[str]) -> None:
    name, _, argument = tool.removesuffix(")").partition("(")
    prefixes = {prefix: server for server in servers for prefix in (f"mcp_{server}_", f"{server}__")}
    if prefix := max(filter(name.startswith, prefixes), key=len, default=None):
        found.restrict(verdict, tool_rule(prefixes[prefix], name.removeprefix(prefix)), line)
    elif name == "mcp_*":
        found.restrict(verdict, "mcp__*", line)
    elif _TOOLS.get(name) == "Bash" and argument:
        found.restrict(verdict, command_rule(argument), line)
    elif name in _TOOLS and not argument:
        found.restrict(verdict, _TOOLS[name], line)
    else:
        found.gap(f"the restriction on `{tool}`", line)
