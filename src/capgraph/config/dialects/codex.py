"""Codex's `config.toml`, and its `.rules` files."""

from collections.abc import Iterator
from itertools import product
from math import prod

from capgraph.config.dialects.translation import (
    Restriction,
    Translation,
    command_rule,
    in_seconds,
    literal,
    tool_rule,
    with_entries,
    with_texts,
)
from capgraph.config.syntax.nodes import Malformed, Node

_UNRESTRICTED = (None, "auto", "approve")
"""The approval modes that ask no more than capgraph does by default."""
_READ_ELSEWHERE = ("default_tools_approval_mode", "supports_parallel_tool_calls")
_MOST_COMMANDS = 10_000
"""The most rules made from one pattern, whose alternatives multiply."""
_DECISIONS: dict[object, Restriction] = {"forbidden": "deny", "prompt": "ask"}


def translate(table: Node) -> Translation:
    found = Translation()
    for name, entry in table.at("mcp_servers").entries:
        found.servers[name] = with_entries(with_texts(entry, literal), _key)
        if (mode := entry.at("default_tools_approval_mode")).value not in _UNRESTRICTED:
            found.restrict("ask", tool_rule(name), mode.line)
        for tool, settings in entry.at("tools").entries:
            if settings.at("enabled").value is False:
                found.restrict("deny", tool_rule(name, tool), settings.line)
            elif settings.at("approval_mode").value not in _UNRESTRICTED:
                found.restrict("ask", tool_rule(name, tool), settings.line)
    for key, strict in (("sandbox_mode", "read-only"), ("approval_policy", "untrusted")):
        if (node := table.at(key)).value == strict:
            found.gap(f'`{key} = "{strict}"`', node.line)
    for key in ("default_permissions", "permissions"):
        if (node := table.at(key)).value:
            found.gap(f"`{key}`", node.line)
    return found


def _key(key: str, node: Node) -> Iterator[tuple[str, Node]]:
    if key == "startup_timeout_ms":
        yield from in_seconds("connect_timeout", node)
    elif key == "env_vars":
        yield key, Node([item.get("name") or item for item in node.items], node.line)
    elif key not in _READ_ELSEWHERE and not (key == "tools" and node.is_table):
        yield key, node


def translate_rules(text: str) -> Translation:
    """The file is Starlark, whose calls Python can parse. Nothing in it is run."""
    import ast  # slow to import, and few projects have such a file

    found = Translation()
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:  # the last two are for deep nesting
        why = str(error) or "they are nested too deep"
        raise Malformed(f"the rules cannot be read: {why}", getattr(error, "lineno", None), "mend the file") from None
    for statement in statements:
        try:
            match statement:
                case ast.Expr(ast.Call(ast.Name("prefix_rule"), [], keywords)):
                    rule = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
                case _:
                    raise ValueError
            if verdict := _DECISIONS.get(rule.get("decision")):
                choices = [[word] if isinstance(word, str) else word for word in rule["pattern"]]
                if prod(map(len, choices)) > _MOST_COMMANDS:
                    raise ValueError
                for words in product(*choices):
                    found.restrict(verdict, command_rule(" ".join(words)), statement.lineno)
        except (ValueError, TypeError, KeyError):
            found.gap("this statement", statement.lineno, "is no plain `prefix_rule`, and is not translated")
    return found
