"""Agent definitions, from frontmatter and from `[agents.NAME]`.

A fault in one agent never stops the others. If it leaves the agent's limits in doubt, the agent is sealed: it keeps
its name and has no tools.
"""

from collections.abc import Collection, Iterable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from capgraph.config import kinds
from capgraph.config.agent_keys import FIELDS, agent_settings, allowed_tools, disallowed_tools, split_switches
from capgraph.config.files import ConfigFile
from capgraph.config.hooks import read_hooks
from capgraph.config.schema import Setting
from capgraph.config.servers import Ban, ServerBuilder, read_entry
from capgraph.config.syntax.nodes import Node
from capgraph.config.trust import TrustGate
from capgraph.core.agents import AgentDefinition
from capgraph.core.diagnostics import Diagnostic, Topic
from capgraph.core.rules import Mode, Rule, is_looser, stricter_mode
from capgraph.core.settings import ServerConfig
from capgraph.core.text import printable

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
                    shared += kinds.names(item, file)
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
