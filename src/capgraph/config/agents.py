"""Agent definitions, from frontmatter and from `[agents.NAME]`.

A fault in one agent never stops the others. If it leaves the agent's limits in doubt, the agent is sealed: it keeps
its name and has no tools.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Struct, field
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.files import ConfigFile, read_text
from capgraph.config.hooks import read_hooks
from capgraph.config.mcp_files import read_entry
from capgraph.config.rules import also_meant, read_rule, report_misspelt
from capgraph.config.schema import FORBIDDING, Field, Schema, Setting, declared_fields, read_field
from capgraph.config.servers import Ban, ServerBuilder
from capgraph.config.spelling import fold, is_known
from capgraph.config.syntax.frontmatter import Frontmatter, KeyBlock, parse_frontmatter
from capgraph.config.syntax.nodes import Malformed, Node, check_length
from capgraph.config.trust import TrustGate
from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import Diagnostic, Level, Topic
from capgraph.core.keys import Key
from capgraph.core.rules import Mode, Rule, is_looser, stricter_mode
from capgraph.core.settings import ServerConfig
from capgraph.core.text import printable
from capgraph.core.tools import BUILTIN_NAMES
from capgraph.policy.rules.parse import rule_notes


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
    on = [Node(name, switch.line) for name, switch in node.entries if readers.boolean(switch, file)]
    off = [Node(name, switch.line) for name, switch in node.entries if not readers.boolean(switch, file)]
    return Node("*" if off and not on else on, node.line), Node(off, node.line)


def _words(node: Node, file: ConfigFile) -> Iterator[tuple[str, int | None]]:
    for item in node.items:
        if item.value is not None and not isinstance(item.value, str):
            raise readers.mismatch(item, "tool names", "list them like `Read, Grep`")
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


_ALWAYS_READ_ONLY = ("Explore", "Plan")


class AgentDraft(Struct, frozen=True):
    """An agent as written."""

    name: str
    """The name of its file or table, used when the agent has no `name` key."""
    table: Node
    file: ConfigFile
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """What was found in getting this far."""


class AgentBuilder(Struct, frozen=True, kw_only=True):
    gate: TrustGate
    servers: ServerBuilder
    session_servers: Collection[str]
    mode: Mode
    """The loosest that an agent may have without trust."""
    servers_barred: str | None
    """Why only managed agents may bring servers."""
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
        frees = earlier.read_only and not agent.read_only and file.needs_trust
        if frees and not self.gate.admits(f"agents.{agent.name}.read_only", False, here):
            return replace(agent, read_only=True)
        return agent

    def _build(self, draft: AgentDraft) -> AgentDefinition:
        file = replace(draft.file, diagnostics=list(draft.diagnostics))
        if not draft.table.is_table:
            file.report("error", "an agent must be a table", draft.table.line, "write [agents.NAME]")
        given: dict[str, list[Setting]] = {key: [] for key in FIELDS}
        for setting in agent_settings(draft.table, file):
            given[setting.field.key].append(setting)
        last: dict[str, Any] = {key: settings[-1].value for key, settings in given.items() if settings}
        name = draft.name if file.is_toml else last.get("name", draft.name)
        tools, tools_line, disallowed = _tool_lists(given, file)
        agent = AgentDefinition(
            name=name,
            description=last.get("description", "").strip(),
            prompt=last.get("prompt", "").strip(),
            source=file.at(draft.table.line),
            tools=tools,
            tools_source=None if tools is None else file.at(tools_line),
            disallowed=disallowed,
            mode=self._mode(name, given["permission_mode"], file),
            read_only=name in _ALWAYS_READ_ONLY or any(setting.value for setting in given["read_only"]),
            read_only_source=next((file.at(each.node.line) for each in given["read_only"] if each.value), None),
            model=last.get("model"),
            max_turns=last.get("max_turns") or None,
            background=last.get("background", False),
            hooks=read_hooks(given["hooks"] if file.scope in self.hook_scopes else (), self.gate, f"agents.{name}."),
            required_servers=tuple(server for setting in given["required_mcp_servers"] for server in setting.value),
        )
        errors = [found for found in file.diagnostics if found.level == "error"]
        if errors:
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


def _tool_lists(
    given: dict[str, list[Setting]], file: ConfigFile
) -> tuple[tuple[Rule, ...] | None, int | None, tuple[Rule, ...]]:
    """The allowlist, its line and the denylist. Of several allowlists, only what is in all of them counts."""
    tools: tuple[Rule, ...] | None = None
    line = None
    denied = [setting.value for setting in given["disallowed_tools"]]
    for node in (setting.value for setting in given["tools"]):
        with file.reporting("error", "`tools`"):
            if node.is_table:
                node, switched_off = split_switches(node, file)
                denied.append(switched_off)
            if (listed := allowed_tools(node, file)) is not None:
                texts = {rule.text for rule in (listed if tools is None else tools)}
                tools, line = tuple(rule for rule in listed if rule.text in texts), node.line
    disallowed: list[Rule] = []
    for node in denied:
        with file.reporting("error", "`disallowedTools`"):
            disallowed += disallowed_tools(node, file)
    return tools, line, tuple(disallowed)


def _report_gaps(agent: AgentDefinition, is_named: bool, file: ConfigFile) -> None:
    line = agent.source.line if agent.source else None
    if not is_named and not file.is_toml:
        file.report("note", f"no `name`, so the agent is called `{agent.name}` after its file", line, "add a `name`")
    if not agent.description:
        file.report("note", f"agent `{agent.name}` has no `description`", line, "say when a model should use it")


def _for_agent(found: Diagnostic, agent: str) -> Diagnostic:
    """An error has sealed this agent, and so need not stop the others."""
    found = replace(found, about=Topic("agent", agent))
    if found.level != "error":
        return found
    return replace(found, level="warning", message=f"{found.message}; agent `{printable(agent)}` gets no tools")


def read_agent_file(file: ConfigFile) -> AgentDraft | None:
    """A file that cannot be read still defines its agent, so that no other of that name takes its place."""
    stem = os.path.basename(file.path)[: -len(".md")]
    expected = not stem.isupper()  # README.md and its like are no agents
    own = replace(file, diagnostics=[])
    entries: list[tuple[str, Node]] = []
    with own.reporting("error"):
        header = parse_frontmatter(read_text(file.path, legacy=True) or "", is_agent_key, expected=expected)
        if header is None:
            level: Level = "warning" if expected else "note"
            named = replace(file, about=Topic("agent", stem))
            named.report(level, "no frontmatter, so this is not an agent", 1, "start the file with a --- line")
            return None
        if header.repairs:
            repair = header.repairs[0]
            message = f"the frontmatter is not valid YAML ({repair.problem}); its fields were recovered"
            own.report("warning", message, repair.line, repair.remedy)
        entries += _entries(header, own)
        if header.body:
            entries.append(("prompt", Node(header.body)))
    return AgentDraft(stem, Node(tuple(entries), 1), file, own.diagnostics)


def _entries(header: Frontmatter, file: ConfigFile) -> Iterator[tuple[str, Node]]:
    given = {field_of(block.key) for block in header.blocks}
    for block in header.blocks:
        if field_of(block.key):
            yield from _entry(block, file)
        elif block.key != "meta":
            yield block.key, Node(None, block.line)  # never parsed, so it cannot fail
    for block in header.doubtful:
        key, owner = field_of(block.key), _owner(block, header)
        if _narrows(block, given) and owner not in ("hooks", "mcp_servers", "permission"):
            message = f"`{block.key}` stands inside another value, and is taken as the agent's own to be safe"
            file.report("warning", message, block.line, "start the line with it, outside any example")
            yield from _entry(block, file)
        elif key in ("name", "description") and key not in given and owner == "meta":
            yield from _entry(block, file)


def _narrows(doubtful: KeyBlock, given: set[str | None]) -> bool:
    """Whether honouring it could only take something away that the author may have meant to take."""
    key = field_of(doubtful.key)
    if key == "permission_mode":
        return doubtful.lines[0].strip("\"'") in ("plan", "dontAsk")
    if key == "tools":
        return key not in given and (is_exact(doubtful.key) or fold(doubtful.key) == "tool")
    return key in LIMITS


def _owner(doubtful: KeyBlock, header: Frontmatter) -> str:
    key = next((block.key for block in reversed(header.blocks) if block.line < doubtful.line), "")
    return field_of(key) or key.removesuffix("data")


def _entry(block: KeyBlock, file: ConfigFile) -> Iterator[tuple[str, Node]]:
    harmless = field_of(block.key) in ("name", "description", "prompt", "model", "background")
    with file.reporting("warning" if harmless else "error", f"`{block.key}`"):
        yield block.key, block.read()
