"""The keys of an agent. One that may be meant as a limit is read as that limit, however it is spelt."""

from collections.abc import Iterator
from functools import lru_cache

from capgraph.config import kinds
from capgraph.config.fields import FORBIDDING, Field, Reader, Schema, Setting, read_field
from capgraph.config.files import ConfigFile
from capgraph.config.spelling import fold
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.diagnostics import Level


def _unless_inherited(read: Reader) -> Reader:
    return lambda node, file: None if node.value in ("inherit", "") else read(node, file)


def _foreign_permissions(node: Node, file: ConfigFile) -> None:
    if any(word in str(node.plain()).lower() for word in ("deny", "ask", "false", "read", "plan")):
        raise Malformed("an agent has no such field", node.line, "use `tools`, `disallowedTools` or `permissionMode`")


_AGENT = Schema(
    (
        Field("name", kinds.word),
        Field("description", kinds.text),
        Field("prompt", kinds.text, "prompt systemPrompt instructions"),
        Field("tools", kinds.subtree, "tools allowedTools"),
        Field("disallowed_tools", kinds.subtree, "disallowedTools"),
        Field("permission_mode", _unless_inherited(kinds.mode), "permissionMode mode", guards=True),
        Field("read_only", kinds.boolean, "readOnly", guards=True),
        Field("model", _unless_inherited(kinds.word)),
        Field("max_turns", kinds.count, "maxTurns"),
        Field("background", kinds.boolean, "is_background"),
        Field("hooks", kinds.subtree, each="entry", guards=True),
        Field("required_mcp_servers", kinds.names, "requiredMcpServers required_servers", guards=True),
        Field("mcp_servers", kinds.subtree, "mcpServers mcp", each="item"),
        Field("permission", _foreign_permissions, "permissions", guards=True),
    )
)
FIELDS = {field.key: field for field in _AGENT.fields}

LIMITS = ("tools", "disallowed_tools", "read_only", "permission_mode")
"""Of two readings of one of these, the narrower counts."""

_CLAUDE_CODE_ONLY = frozenset(
    {"color", "skills", "memory", "effort", "isolation", "initialprompt", "omitclaudemd", "autocompactwindow"}
    | {"experimental"}
)
_FOREIGN_MODES = ("subagent", "primary", "all", "agent")
"""What `mode` holds in the files of OpenCode and VS Code."""


@lru_cache(maxsize=1024)
def field_of(key: str) -> str | None:
    """The field that a key is for, or was probably meant for."""
    if exact := _AGENT.field(key):
        return exact.key
    folded = fold(key)
    if (near := _AGENT.field(_AGENT.misspelt(key) or "")) and near.key not in ("name", "model", "prompt"):
        return near.key if len(folded) > 4 or near.key in ("tools", "hooks") else None
    is_about_tools = "tool" in folded and " " not in key
    forbids = FORBIDDING.search(folded) or folded.startswith(("disable", "no"))
    if (forbids and is_about_tools) or folded in ("deny", "denied", "denylist", "disallow", "disallowed"):
        return "disallowed_tools"
    return "tools" if is_about_tools or folded in ("allow", "allowed", "allowlist") else None


def is_agent_key(key: str) -> bool:
    return field_of(key) is not None


def is_exact(key: str) -> bool:
    return _AGENT.field(key) is not None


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
        usual = field.key if file.is_toml else (*field.also.split(), field.key)[0]
        file.report("warning", f"`{key}` is read as `{usual}`", line, f"write `{usual}`")
    if repeated and field.key != "prompt":
        outcome = "the narrower reading counts" if field.key in LIMITS else field.when_repeated
        file.report("warning", f"`{key}` is given twice; {outcome}", line, "remove one")
