"""Agent definitions, from `[agents.NAME]` and from agent files.

`AgentEntry` declares the keys. `read_agent_file` turns a file into the same table that `[agents.NAME]` is, and
`AgentBuilder` makes a definition from either. Any key that may be meant as a limit is read as one, however it is spelt.

A fault in one agent never stops the others. If it leaves the agent's limits in doubt, the agent keeps its name and
gets no tools.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.files import ConfigFile, read_text
from capgraph.config.hooks import read_hooks
from capgraph.config.mcp_files import read_entry
from capgraph.config.rules import allowed_tools, disallowed_tools
from capgraph.config.schema import FORBIDDING, Field, Schema, Setting
from capgraph.config.servers import Ban, ServerBuilder
from capgraph.config.spelling import fold
from capgraph.config.syntax.frontmatter import Frontmatter, KeyBlock, parse_frontmatter
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.trust import TrustGate
from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import Diagnostic, Level, Topic
from capgraph.core.keys import Key
from capgraph.core.rules import Mode, Rule, is_looser, stricter_mode
from capgraph.core.settings import ServerConfig
from capgraph.core.text import printable

_ALWAYS_READ_ONLY = ("Explore", "Plan")

_LIMITS = ("tools", "disallowed_tools", "read_only", "permission_mode")
"""When a file gives one of these keys twice, the stricter value counts."""

_CLAUDE_CODE_ONLY = frozenset(
    {"color", "skills", "memory", "effort", "isolation", "initialprompt", "omitclaudemd", "autocompactwindow"}
    | {"experimental"}
)
_FOREIGN_MODES = ("subagent", "primary", "all", "agent")
"""What `mode` holds in the files of OpenCode and VS Code."""


def _unless_inherited(read: readers.Reader) -> readers.Reader:
    return lambda node, file: None if node.value in ("inherit", "") else read(node, file)


def _foreign_permissions(node: Node, file: ConfigFile) -> None:
    if any(word in str(node.plain()).lower() for word in ("deny", "ask", "false", "read", "plan")):
        raise Malformed("an agent has no such field", node.line, "use `tools`, `disallowedTools` or `permissionMode`")


class AgentEntry(Struct, frozen=True, kw_only=True):
    name: Annotated[str | None, Key("By default, the name of its file or table.")] = None
    description: Annotated[str, Key("When a model should use it.", read=readers.text)] = ""
    prompt: Annotated[
        str,
        Key(
            "Its system prompt: in an agent file, the body.", also="prompt systemPrompt instructions", read=readers.text
        ),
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
        Mode | None, Key("Its mode.", "mode", also="permissionMode mode", read=_unless_inherited(readers.mode))
    ] = None
    read_only: Annotated[bool, Key("It can change nothing. Plan and Explore always are.", "off", also="readOnly")] = (
        False
    )
    model: Annotated[str | None, Key("By default, its parent's.", read=_unless_inherited(readers.word))] = None
    max_turns: Annotated[int | None, Key("Model requests in one run.", "higher", also="maxTurns", strict=False)] = None
    background: Annotated[bool, Key("It always runs in the background.", "off", also="is_background", strict=False)] = (
        False
    )
    hooks: Annotated[Mapping[str, Node], Key("Hooks for its calls, by event.", strict=True)] = {}
    required_servers: Annotated[
        Sequence[str],
        Key(
            "It is available only while these servers provide tools.",
            "fewer",
            name="required_mcp_servers",
            also="requiredMcpServers required_servers",
            read=readers.names,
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


AGENT = Schema(AgentEntry, extra=[Field("permission", _foreign_permissions, Key("", also="permissions", strict=True))])


class AgentDraft(Struct, frozen=True):
    """An agent as written."""

    name: str
    """The name of its file or table, used when the agent has no `name` key."""
    table: Node
    file: ConfigFile
    diagnostics: Sequence[Diagnostic] = ()
    """The faults in its frontmatter."""


def read_agent_file(file: ConfigFile) -> AgentDraft | None:
    """An unreadable file still defines its agent, so that no other definition of that name takes its place."""
    stem = os.path.basename(file.path)[: -len(".md")]
    expected = not stem.isupper()  # README.md and its like are no agents
    own = file.buffered()
    entries: list[tuple[str, Node]] = []
    with own.reporting("error"):
        header = parse_frontmatter(read_text(file.path, legacy=True) or "", _field_meant, expected=expected)
        if header is None:
            level: Level = "warning" if expected else "note"
            named = replace(file, about=Topic("agent", stem))
            named.report(level, "no frontmatter, so this is not an agent", 1, "start the file with a --- line")
            return None
        if header.repairs:
            repair = header.repairs[0]
            message = f"the frontmatter is not valid YAML ({repair.problem}); its fields were recovered"
            own.report("warning", message, repair.line, repair.remedy)
        entries += _header_entries(header, own)
        if header.body:
            entries.append(("prompt", Node(header.body)))
    return AgentDraft(stem, Node(tuple(entries), 1), file, own.diagnostics)


def _header_entries(header: Frontmatter, file: ConfigFile) -> Iterator[tuple[str, Node]]:
    given = {_field_meant(block.key) for block in header.blocks}
    for block in header.blocks:
        if _field_meant(block.key):
            yield from _header_entry(block, file)
        elif block.key != "meta":
            yield block.key, Node(None, block.line)  # never parsed, so it cannot fail
    for block in header.doubtful:
        key, owner = _field_meant(block.key), _owner(block, header)
        if _narrows(block, given) and owner not in ("hooks", "mcp_servers", "permission"):
            message = f"`{block.key}` stands inside another value, and is taken as the agent's own to be safe"
            file.report("warning", message, block.line, "start the line with it, outside any example")
            yield from _header_entry(block, file)
        elif key in ("name", "description") and key not in given and owner == "meta":
            yield from _header_entry(block, file)


def _narrows(doubtful: KeyBlock, given: set[str | None]) -> bool:
    """Whether a key in a doubtful place is safe to honour, because it can only restrict the agent."""
    key = _field_meant(doubtful.key)
    if key == "permission_mode":
        return doubtful.lines[0].strip("\"'") in ("plan", "dontAsk")
    if key == "tools":
        return key not in given and (_is_exact(doubtful.key) or fold(doubtful.key) == "tool")
    return key in _LIMITS


def _owner(doubtful: KeyBlock, header: Frontmatter) -> str:
    """The top-level key in whose value the doubtful key stands. `metadata` counts as `meta`."""
    key = next((block.key for block in reversed(header.blocks) if block.line < doubtful.line), "")
    return _field_meant(key) or key.removesuffix("data")


def _header_entry(block: KeyBlock, file: ConfigFile) -> Iterator[tuple[str, Node]]:
    harmless = _field_meant(block.key) in ("name", "description", "prompt", "model", "background")
    with file.reporting("warning" if harmless else "error", f"`{block.key}`"):
        yield block.key, block.read()


class AgentBuilder(Struct, frozen=True, kw_only=True):
    gate: TrustGate
    servers: ServerBuilder
    session_servers: Collection[str]
    mode: Mode
    """The loosest mode that a project's agent may have without trust."""
    servers_barred: str | None
    """If set, the reason why only managed agents may define servers."""
    hook_scopes: Collection[str]
    """The scopes whose hooks run."""

    def build_all(self, drafts: Iterable[AgentDraft]) -> dict[str, AgentDefinition]:
        """Drafts come lowest precedence first."""
        agents: dict[str, AgentDefinition] = {}
        for draft in drafts:
            agent = self._build(draft)
            if earlier := agents.get(agent.name):
                agent = self._replacing(agent, earlier, replace(draft.file, about=Topic("agent", agent.name)))
            agents[agent.name] = agent
        return agents

    def _replacing(self, agent: AgentDefinition, earlier: AgentDefinition, file: ConfigFile) -> AgentDefinition:
        here = agent.source or file.at(None)
        if earlier.source and earlier.source.scope == file.scope:
            message = f"agent `{agent.name}` is also defined at {earlier.source}; this one counts"
            file.report("warning", message, here.line, "rename or remove one")
        lifts_read_only = earlier.read_only and not agent.read_only and file.needs_trust
        if lifts_read_only and not self.gate.admits(f"agents.{agent.name}.read_only", False, here):
            return replace(agent, read_only=True)
        return agent

    def _build(self, draft: AgentDraft) -> AgentDefinition:
        file = replace(draft.file, diagnostics=list(draft.diagnostics))
        if not draft.table.is_table:
            file.report("error", "an agent must be a table", draft.table.line, "write [agents.NAME]")
        given: dict[str, list[Setting]] = {field.key: [] for field in AGENT.fields}
        for setting in _read_keys(draft.table, file):
            given[setting.field.key].append(setting)
        last: dict[str, Any] = {key: settings[-1].value for key, settings in given.items() if settings}
        name = draft.name if file.is_toml else last.get("name", draft.name)
        agent = AgentDefinition(
            name=name,
            description=last.get("description", "").strip(),
            prompt=last.get("prompt", "").strip(),
            source=file.at(draft.table.line),
            **_tool_lists(given, file),
            mode=self._mode(name, given["permission_mode"], file),
            read_only=name in _ALWAYS_READ_ONLY or any(setting.value for setting in given["read_only"]),
            read_only_source=next((file.at(each.node.line) for each in given["read_only"] if each.value), None),
            model=last.get("model"),
            max_turns=last.get("max_turns") or None,
            background=last.get("background", False),
            hooks=read_hooks(given["hooks"] if file.scope in self.hook_scopes else (), self.gate, f"agents.{name}."),
            required_servers=tuple(server for setting in given["required_mcp_servers"] for server in setting.value),
        )
        if errors := file.errors:
            agent = replace(agent, tools=(), tools_source=errors[0].source, read_only=True)
        else:
            agent = self._with_servers(agent, [setting.value for setting in given["mcp_servers"]], file)
            _report_gaps(agent, "name" in last, file)
        draft.file.diagnostics.extend(_for_agent(found, name) for found in file.diagnostics)
        return agent

    def _mode(self, name: str, settings: list[Setting], file: ConfigFile) -> Mode | None:
        if not settings:
            return None
        mode = stricter_mode(*(setting.value for setting in settings))
        if file.needs_trust and is_looser(self.mode, mode):
            return mode if self.gate.admits(f"agents.{name}.permission_mode", mode, settings[0].source) else self.mode
        return mode

    def _with_servers(self, agent: AgentDefinition, items: list[Node], file: ConfigFile) -> AgentDefinition:
        shared: list[str] = []
        inline: dict[str, ServerConfig] = {}
        for item in items:
            if not item.is_table:
                with file.reporting("warning", "`mcpServers`"):
                    shared += readers.names(item, file)
            for name, node in item.entries:
                if node.value is None:
                    shared.append(name)
                else:
                    inline[name] = self._inline_server(agent.name, name, node, file)
        return replace(agent, shared_servers=tuple(dict.fromkeys(shared)), inline_servers=tuple(inline.values()))

    def _inline_server(self, agent: str, name: str, node: Node, file: ConfigFile) -> ServerConfig:
        barred = None
        if self.servers_barred and file.scope != "managed":
            barred = Ban(self.servers_barred, "define it as a session server, and list it in `mcpServers` by name")
        elif name in self.session_servers:
            barred = Ban("a session server has this name", "rename it, or list the session's server by name alone")
        if barred:
            file.report(
                "warning", f"server `{name}` of agent `{agent}` is blocked: {barred.reason}", node.line, barred.remedy
            )
        return self.servers.build(read_entry(name, node, file), subject=f"agents.{agent}.", barred=barred)


def _read_keys(table: Node, file: ConfigFile) -> Iterator[Setting]:
    has_tools = any(_is_exact(key) and _field_meant(key) == "tools" for key, _ in table.entries)
    seen, unknown = set(), []
    for key, node in table.entries:
        meant = _field_meant(key)
        if meant is None or (meant == "tools" and has_tools and not _is_exact(key)):
            if fold(key) not in _CLAUDE_CODE_ONLY:
                unknown.append((key, node.line))
        elif not (fold(key) == "mode" and node.value in _FOREIGN_MODES):
            _report_spelling(key, AGENT[meant], node.line, file, repeated=meant in seen)
            seen.add(meant)
            is_blank_list = meant == "tools" and node.value is None
            yield from AGENT[meant].settings(key, Node([], node.line) if is_blank_list else node, file)
    if unknown:
        message = f"unknown keys are ignored: {', '.join(key for key, _ in unknown)}"
        level: Level = "warning" if file.is_toml else "note"
        file.report(level, message, unknown[0][1], "remove them, unless another tool reads them")


@lru_cache(maxsize=1024)
def _field_meant(key: str) -> str | None:
    """The field that a key is for, or was probably meant for."""
    if exact := AGENT.field(key):
        return exact.key
    folded = fold(key)
    if (near := AGENT.field(AGENT.misspelt(key) or "")) and near.key not in ("name", "model", "prompt"):
        return near.key if len(folded) > 4 or near.key in ("tools", "hooks") else None
    is_about_tools = "tool" in folded and " " not in key
    forbids = re.search(FORBIDDING, folded) or folded.startswith(("disable", "no"))
    if (forbids and is_about_tools) or folded in ("deny", "denied", "denylist", "disallow", "disallowed"):
        return "disallowed_tools"
    return "tools" if is_about_tools or folded in ("allow", "allowed", "allowlist") else None


def _is_exact(key: str) -> bool:
    return AGENT.field(key) is not None


def _report_spelling(key: str, field: Field, line: int | None, file: ConfigFile, *, repeated: bool) -> None:
    if not _is_exact(key) or fold(key) == "allowedtools":
        usual = field.key if file.is_toml else (*field.declared.also.split(), field.key)[0]
        file.report("warning", f"`{key}` is read as `{usual}`", line, f"write `{usual}`")
    if repeated and field.key != "prompt":
        outcome = "the narrower reading counts" if field.key in _LIMITS else field.when_repeated
        file.report("warning", f"`{key}` is given twice; {outcome}", line, "remove one")


def _tool_lists(given: Mapping[str, list[Setting]], file: ConfigFile) -> dict[str, Any]:
    """The definition's fields for its allowlist and denylist. Several allowlists are intersected."""
    tools: tuple[Rule, ...] | None = None
    source = None
    denied = [setting.value for setting in given["disallowed_tools"]]
    for node in (setting.value for setting in given["tools"]):
        with file.reporting("error", "`tools`"):
            if node.is_table:
                node, switched_off = _split_switches(node, file)
                denied.append(switched_off)
            if (listed := allowed_tools(node, file)) is not None:
                texts = {rule.text for rule in (listed if tools is None else tools)}
                tools, source = tuple(rule for rule in listed if rule.text in texts), file.at(node.line)
    disallowed: list[Rule] = []
    for node in denied:
        with file.reporting("error", "`disallowedTools`"):
            disallowed += disallowed_tools(node, file)
    return {"tools": tools, "tools_source": source, "disallowed": tuple(disallowed)}


def _split_switches(node: Node, file: ConfigFile) -> tuple[Node, Node]:
    """Turn OpenCode's `tools: {write: false}` into two lists: the tools switched on, and those switched off."""
    on = [Node(name, switch.line) for name, switch in node.entries if readers.boolean(switch, file)]
    off = [Node(name, switch.line) for name, switch in node.entries if not readers.boolean(switch, file)]
    return Node("*" if off and not on else on, node.line), Node(off, node.line)


def _report_gaps(agent: AgentDefinition, is_named: bool, file: ConfigFile) -> None:
    line = agent.source.line if agent.source else None
    if not is_named and not file.is_toml:
        file.report("note", f"no `name`, so the agent is called `{agent.name}` after its file", line, "add a `name`")
    if not agent.description:
        file.report("note", f"agent `{agent.name}` has no `description`", line, "say when a model should use it")


def _for_agent(found: Diagnostic, agent: str) -> Diagnostic:
    """Downgrade an error to a warning. The agent has already lost its tools, and other agents must still run."""
    found = replace(found, about=Topic("agent", agent))
    if found.level != "error":
        return found
    return replace(found, level="warning", message=f"{found.message}; agent `{printable(agent)}` gets no tools")
