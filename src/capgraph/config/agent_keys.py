"""The keys of an agent, and its tool lists. What may be meant as a limit is read as one, however it is spelt."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated

from msgspec import Struct, field

from capgraph.config import kinds
from capgraph.config.files import ConfigFile
from capgraph.config.rules import also_meant, is_known, read_rule, report_misspelt
from capgraph.config.schema import FORBIDDING, Field, Schema, Setting, declared_fields, read_field
from capgraph.config.spelling import fold
from capgraph.config.syntax.nodes import Malformed, Node, check_length
from capgraph.core.diagnostics import Level
from capgraph.core.keys import Key
from capgraph.core.rules import Mode, Rule
from capgraph.core.tools import BUILTIN_NAMES
from capgraph.policy.rules.parse import rule_notes


def _unless_inherited(read: kinds.Reader) -> kinds.Reader:
    return lambda node, file: None if node.value in ("inherit", "") else read(node, file)


def _foreign_permissions(node: Node, file: ConfigFile) -> None:
    if any(word in str(node.plain()).lower() for word in ("deny", "ask", "false", "read", "plan")):
        raise Malformed("an agent has no such field", node.line, "use `tools`, `disallowedTools` or `permissionMode`")


class AgentEntry(Struct, frozen=True, kw_only=True):
    name: Annotated[str | None, Key("By default, the name of its file or table.")] = None
    description: Annotated[str, Key("When a model should use it.", read=kinds.text)] = ""
    prompt: Annotated[
        str,
        Key("Its system prompt: in an agent file, the body.", also="prompt systemPrompt instructions", read=kinds.text),
    ] = ""
    tools: Annotated[
        Node | None,
        Key(
            "Its only tools. `[]` is none, and `Bash(git *)` limits Bash to those commands.", also="tools allowedTools"
        ),
    ] = None
    disallowed_tools: Annotated[
        Node | None, Key("Beats `tools`. `Bash(rm *)` denies those calls and leaves Bash.", also="disallowedTools")
    ] = None
    permission_mode: Annotated[
        Mode | None, Key("Its mode.", "mode", also="permissionMode mode", read=_unless_inherited(kinds.mode))
    ] = None
    read_only: Annotated[bool, Key("It can change nothing. Plan and Explore always are.", "off", also="readOnly")] = (
        False
    )
    model: Annotated[str | None, Key("By default, its parent's.", read=_unless_inherited(kinds.word))] = None
    max_turns: Annotated[int | None, Key("Model requests in one run.", "higher", also="maxTurns", strict=False)] = None
    background: Annotated[bool, Key("It always runs in the background.", "off", also="is_background", strict=False)] = (
        False
    )
    hooks: Annotated[Mapping[str, Node], Key("Hooks for its calls, by event.", strict=True)] = field(
        default_factory=dict
    )
    required_servers: Annotated[
        Sequence[str],
        Key(
            "It is available only while these servers provide tools.",
            "fewer",
            name="required_mcp_servers",
            also="requiredMcpServers required_servers",
            read=kinds.names,
        ),
    ] = ()
    shared_servers: Annotated[
        tuple[Node, ...],
        Key(
            "Names of session servers, and inline `{NAME: entry}` tables.",
            "more",
            name="mcp_servers",
            also="mcpServers mcp",
        ),
    ] = ()


AGENT = Schema(
    (
        *declared_fields(AgentEntry, {}),
        Field("permission", _foreign_permissions, Key("", also="permissions", strict=True)),
    )
)
FIELDS = {each.key: each for each in AGENT.fields}

LIMITS = ("tools", "disallowed_tools", "read_only", "permission_mode")
"""When a file gives one of these keys twice, the stricter value counts."""

_CLAUDE_CODE_ONLY = frozenset(
    {"color", "skills", "memory", "effort", "isolation", "initialprompt", "omitclaudemd", "autocompactwindow"}
    | {"experimental"}
)
_FOREIGN_MODES = ("subagent", "primary", "all", "agent")
"""What `mode` holds in the files of OpenCode and VS Code."""


@lru_cache(maxsize=1024)
def field_of(key: str) -> str | None:
    """The field that a key is for, or was probably meant for."""
    if exact := AGENT.field(key):
        return exact.key
    folded = fold(key)
    if (near := AGENT.field(AGENT.misspelt(key) or "")) and near.key not in ("name", "model", "prompt"):
        return near.key if len(folded) > 4 or near.key in ("tools", "hooks") else None
    is_about_tools = "tool" in folded and " " not in key
    forbids = FORBIDDING.search(folded) or folded.startswith(("disable", "no"))
    if (forbids and is_about_tools) or folded in ("deny", "denied", "denylist", "disallow", "disallowed"):
        return "disallowed_tools"
    return "tools" if is_about_tools or folded in ("allow", "allowed", "allowlist") else None


def is_agent_key(key: str) -> bool:
    return field_of(key) is not None


def is_exact(key: str) -> bool:
    return AGENT.field(key) is not None


def agent_settings(table: Node, file: ConfigFile) -> Iterator[Setting]:
    has_tools = any(is_exact(key) and field_of(key) == "tools" for key, _ in table.entries)
    seen, unknown = set(), []
    for key, node in table.entries:
        meant = field_of(key)
        if meant is None or (meant == "tools" and has_tools and not is_exact(key)):
            if fold(key) not in _CLAUDE_CODE_ONLY:
                unknown.append((key, node.line))
        elif not (fold(key) == "mode" and node.value in _FOREIGN_MODES):
            _report_spelling(key, FIELDS[meant], node.line, file, repeated=meant in seen)
            seen.add(meant)
            is_blank_list = meant == "tools" and node.value is None
            yield from read_field(FIELDS[meant], key, Node([], node.line) if is_blank_list else node, file)
    if unknown:
        message = f"unknown keys are ignored: {', '.join(key for key, _ in unknown)}"
        level: Level = "warning" if file.is_toml else "note"
        file.report(level, message, unknown[0][1], "remove them, unless another tool reads them")


def _report_spelling(key: str, field: Field, line: int | None, file: ConfigFile, *, repeated: bool) -> None:
    if not is_exact(key) or fold(key) == "allowedtools":
        usual = field.key if file.is_toml else (*field.declared.also.split(), field.key)[0]
        file.report("warning", f"`{key}` is read as `{usual}`", line, f"write `{usual}`")
    if repeated and field.key != "prompt":
        outcome = "the narrower reading counts" if field.key in LIMITS else field.when_repeated
        file.report("warning", f"`{key}` is given twice; {outcome}", line, "remove one")


_MARK = re.compile(r"\\.|[()]|[,;|\n，、；]|(?<!\s)[^\S\n]++(?!\()")
_EXCEPTION = re.compile(r"(?i)^[-!^~]|(?:^|\s)(?:except|excluding|but|no|not|never|without|minus)(?:[\s:]|$)")


def allowed_tools(node: Node, file: ConfigFile) -> tuple[Rule, ...] | None:
    """None is every tool. An entry that cannot be read gives nothing, and the others hold."""
    words = list(_words(node, file))
    for word, line in words:
        if _EXCEPTION.search(word.partition("(")[0]):
            raise Malformed(f"{word!r} reads like an exception", line, "list what to leave out in `disallowedTools`")
    is_everything = any(word == "*" for word, _ in words)
    rules: dict[str, Rule] = {}
    for word, line in words:
        with file.reporting("error" if is_everything else "warning", "`tools`"):
            rules.setdefault(word, read_rule(word, line, file))
    _report_unknown_tools(list(rules.values()), node.line, file)
    return None if is_everything else tuple(rules.values())


def disallowed_tools(node: Node, file: ConfigFile) -> Iterator[Rule]:
    for word, line in _words(node, file):
        rule = read_rule(word, line, file)
        file.diagnostics.extend(rule_notes(rule, "deny"))
        yield rule
        yield from also_meant(rule, file)


def split_switches(node: Node, file: ConfigFile) -> tuple[Node, Node]:
    """`tools: {write: false}`, as OpenCode has it, as a list of those switched on and one of those switched off."""
    on = [Node(name, switch.line) for name, switch in node.entries if kinds.boolean(switch, file)]
    off = [Node(name, switch.line) for name, switch in node.entries if not kinds.boolean(switch, file)]
    return Node("*" if off and not on else on, node.line), Node(off, node.line)


def _words(node: Node, file: ConfigFile) -> Iterator[tuple[str, int | None]]:
    for item in node.items:
        if item.value is not None and not isinstance(item.value, str):
            raise kinds.mismatch(item, "tool names", "list them like `Read, Grep`")
        check_length(item.value or "", item.line)
        for part in _split(item.value or "", at_spaces=False):
            # Spaces divide a list only if every piece is a tool. Else `all but Bash` would give Bash.
            pieces = list(_split(part, at_spaces=True))
            words = pieces if all(map(is_known, pieces)) else [part]
            yield from ((word, item.line) for word in words if word.lower() != "none")


def _split(text: str, *, at_spaces: bool) -> Iterator[str]:
    """At commas and their like, outside parentheses."""
    depth, start, parts = 0, 0, []
    for mark in _MARK.finditer(text):
        if mark[0] in ("(", ")"):
            depth = max(0, depth + (1 if mark[0] == "(" else -1))
        elif not depth and mark[0][0] != "\\" and (at_spaces or mark[0] == "\n" or not mark[0].isspace()):
            parts.append(text[start : mark.start()])
            start = mark.end()
    return filter(None, (part.strip().strip("\"'`“”‘’") for part in (*parts, text[start:])))


def _report_unknown_tools(rules: list[Rule], line: int | None, file: ConfigFile) -> None:
    unknown = []
    for rule in rules:
        if report_misspelt([rule.tool], rule.source.line if rule.source else line, file):
            continue
        if rule.tool not in BUILTIN_NAMES and not rule.tool.startswith("mcp__") and "*" not in rule.tool:
            unknown.append(rule.tool)
    if unknown:
        message = f"`tools` names what is not built in: {', '.join(unknown)}"
        file.report("note", message, line, "keep them if your code or another product provides them")
