"""OpenCode's `opencode.json`.

Its last matching permission wins, whereas our strictest does. So a deny that a later line relaxes becomes an ask,
unless it leaves a server a plain list of tools.
"""

import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from msgspec import Struct

from capgraph.config.dialects.translation import (
    Restriction,
    Translation,
    in_seconds,
    literal,
    tool_rule,
    with_entries,
    with_texts,
)
from capgraph.config.syntax.nodes import Node

_TOOLS = {
    "bash": "Bash",
    "read": "Read",
    "edit": "Edit",
    "write": "Write",
    "glob": "Glob",
    "grep": "Grep",
    "task": "Agent",
    "webfetch": "WebFetch",
    "websearch": "WebSearch",
    "skill": "Skill",
}
_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class _PermissionLine(Struct, frozen=True):
    pattern: str
    action: str
    line: int | None

    @property
    def verdict(self) -> Restriction:
        return "deny" if self.action == "deny" else "ask"

    def relaxes(self, earlier: "_PermissionLine") -> bool:
        is_looser = _STRICTNESS.get(self.action, 1) < _STRICTNESS.get(earlier.action, 1)
        return is_looser and (fnmatchcase(self.pattern, earlier.pattern) or fnmatchcase(earlier.pattern, self.pattern))


def translate(table: Node, others: Collection[str] = ()) -> Translation:
    found = Translation(
        {name: with_entries(with_texts(entry, _variables), _key) for name, entry in table.at("mcp").entries}
    )
    switches = [(tool, Node("allow" if on.value else "deny", on.line)) for tool, on in table.at("tools").entries]
    permission = table.at("permission")
    entries = [*switches, *(permission.entries if permission.is_table else [("*", item) for item in permission.items])]
    by_server: dict[str, list[_PermissionLine]] = {name: [] for name in (*found.servers, *others)}
    for tool, node in entries:
        permissions = [
            _PermissionLine(pattern, str(action.value), action.line)
            for pattern, action in (node.entries if node.is_table else (("*", node),))
        ]
        servers = {} if tool in _TOOLS else _servers_named(tool, by_server)
        for server, pattern in servers.items():
            by_server[server] += (_PermissionLine(pattern, each.action, each.line) for each in permissions)
        if tool in _TOOLS:
            _restrict_tool(found, tool, permissions)
        elif (tool == "*" or not servers) and any(each.action != "allow" for each in permissions):
            found.gap(f"the permission `{tool}`", node.line)
    for server, permissions in by_server.items():
        _restrict_server(found, server, permissions)
    for name, agent in table.at("agent").entries:
        if agent.at("permission").value or agent.at("tools").value:
            found.gap(f"the limits of agent `{name}`", agent.line, f"are not translated; [agents.{name}] can say them")
    return found


def _variables(text: str) -> str:
    """Translate `{env:NAME}` and `{file:PATH}`. An unset variable is empty."""
    return re.sub(
        r"\{(env|file):([^{}]+)\}", lambda m: f"${{{m[2]}:-}}" if m[1] == "env" else f"${m[0]}", literal(text)
    )


def _key(key: str, node: Node) -> Iterator[tuple[str, Node]]:
    if key == "timeout":
        yield from in_seconds("connect_timeout", node)
    elif key == "oauth":
        yield (
            key,
            Node(tuple(("scopes" if name == "scope" else name, value) for name, value in node.entries), node.line),
        )
    elif (key, node.value) != ("type", "remote"):  # "remote" may be HTTP or SSE, so leave it to the URL
        yield key, node


def _servers_named(tool: str, servers: Collection[str]) -> dict[str, str]:
    """For a pattern over names like `SERVER_TOOL`: each server that it bears on, with the pattern for its tools."""
    prefixes = {server: re.sub(r"[^\w-]", "_", server) + "_" for server in servers}
    return {
        server: tool.removeprefix(prefix) if tool.startswith(prefix) else tool if tool.startswith("*") else "*"
        for server, prefix in prefixes.items()
        if tool.startswith((prefix, "*")) or (tool.endswith("*") and fnmatchcase(prefix, tool))
    }


def _restrictions(permissions: list[_PermissionLine]) -> Iterator[tuple[_PermissionLine, list[_PermissionLine]]]:
    """Each deny or ask that a later line does not replace, with the later lines that relax it."""
    for index, each in enumerate(permissions):
        exceptions = [later for later in permissions[index + 1 :] if later.relaxes(each)]
        if each.action != "allow" and not any(fnmatchcase(each.pattern, later.pattern) for later in exceptions):
            yield each, exceptions


def _restrict_tool(found: Translation, tool: str, permissions: list[_PermissionLine]) -> None:
    for each, exceptions in _restrictions(permissions):
        what = f'`"{each.pattern}": "{each.action}"` for {tool}'
        if each.pattern == "*" and exceptions:
            found.gap(what, each.line, "has exceptions, and is not translated")
        elif rule := _rule(tool, each.pattern):
            found.restrict("ask" if exceptions else each.verdict, rule, each.line)
            if exceptions:
                found.gap(what, each.line, "has exceptions, so it asks about all the calls that it matches")
        else:
            found.gap(what, each.line)


def _rule(tool: str, pattern: str) -> str | None:
    if pattern == "*":
        return _TOOLS[tool]
    if tool in ("read", "edit", "write"):
        return f"{'Read' if tool == 'read' else 'Edit'}({_path(pattern)})"
    return f"{_TOOLS[tool]}({pattern.replace('?', '*')})" if tool in ("bash", "task") else None


def _path(pattern: str) -> str:
    """Translate a path pattern. In OpenCode `*` also spans folders."""
    pattern = re.sub(r"^\$HOME(?=/)", "~", pattern)
    pattern = re.sub(r"(?<=/)\*+$", "**", re.sub(r"^\*+/", "**/", pattern))
    return re.sub(r"(?<=/)\*(?=[^*/])", "**/*", "/" + pattern if pattern.startswith("/") else pattern)


def _restrict_server(found: Translation, server: str, permissions: list[_PermissionLine]) -> None:
    for each, exceptions in _restrictions(permissions):
        entry, kept = found.servers.get(server, Node((), each.line)), [later.pattern for later in exceptions]
        if each.pattern == "*" and exceptions and each.action == "ask":
            continue  # an MCP call that no rule allows asks anyway
        if each.pattern == "*" and exceptions and not any("*" in name or "?" in name for name in kept):
            only = Node([Node(name, each.line) for name in kept], each.line)
            found.servers[server] = Node((*entry.entries, ("enabled_tools", only)), entry.line)
            continue
        found.restrict("ask" if exceptions else each.verdict, tool_rule(server, each.pattern), each.line)
        if exceptions:
            what = f"the restriction on `{server}_{each.pattern}`"
            found.gap(what, each.line, "has exceptions, so it asks about all the calls that it matches")
