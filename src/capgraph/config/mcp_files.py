"""How files describe MCP servers, in any client's spelling: the keys of one entry, and the files that list entries.

The result is a `ServerDraft` for each entry. `servers` turns drafts into servers.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.commands import is_own_gateway
from capgraph.config.files import MEGABYTE, ConfigFile, read_text
from capgraph.config.readers import text
from capgraph.config.schema import Schema, Setting, by_key, combined
from capgraph.config.spelling import fold, near_miss
from capgraph.config.syntax.jsonc import Path, parse_json
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.diagnostics import Level, Source, Topic
from capgraph.core.keys import Key
from capgraph.core.settings import OAuthSettings
from capgraph.core.text import printable

GATEWAY = "capgraph"
"""The name of the gateway among a host's servers."""

_WRAPPERS = ("mcpServers", "servers", "context_servers", "mcp")
_SWITCHES = ("disabledMcpServers", "disabledMcpjsonServers")


def _timeout(node: Node, file: ConfigFile) -> float:
    """Claude Code counts milliseconds and some other clients seconds. Nobody means less than a second."""
    number = readers.number(node, file)
    return number if number < 1000 else number / 1000


_transport = readers.one_of(
    "stdio", "http", "sse", also={"streamable-http": "http", "local": "stdio", "remote": "http"}
)


def _target(help: str, also: str = "", **more: Any) -> Key:
    """Declare a key that says what runs, or where. A fault in such a key keeps the server from starting."""
    return Key(help, "changed", also=also, strict=True, **more)


class ServerEntry(Struct, frozen=True, kw_only=True):
    transport: Annotated[
        Literal["stdio", "http", "sse"] | None,
        _target("Implied by `command` or `url`.", "type transportType", read=_transport),
    ] = None
    command: Annotated[tuple[str, ...], _target("The program of a local server.", read=text, replaces=True)] = ()
    args: Annotated[tuple[str, ...], _target("Its arguments.", read=text, replaces=True)] = ()
    env: Annotated[Mapping[str, str], _target("A variable to set for it.", "environment", read=text, secret=True)] = {}
    env_vars: Annotated[tuple[str, ...], Key("Variables to pass on to it.", "more")] = ()
    env_file: Annotated[str | None, Key("A file of `NAME=value` lines for it.", "changed")] = None
    cwd: Annotated[str, _target("Where it starts, from the project root.")] = "."
    sandbox: Annotated[bool, Key("Run it in the sandbox.", "off", also="sandboxEnabled")] = False

    url: Annotated[str | None, _target("The address of a remote server.", "serverUrl httpUrl")] = None
    headers: Annotated[
        Mapping[str, str], Key("A header to send.", "changed", also="http_headers", read=text, secret=True)
    ] = {}
    env_http_headers: Annotated[Mapping[str, str], Key("A header to take from a variable.", "changed")] = {}
    bearer_token_env_var: Annotated[str | None, Key("The variable that holds its bearer token.", "changed")] = None
    headers_helper: Annotated[str | None, Key("A command that prints more headers, as JSON.", "changed")] = None
    oauth: Annotated[OAuthSettings, Key("For `capgraph login`.")] = OAuthSettings()

    enabled: Annotated[bool, Key("A server that is off is listed as `blocked`.", "on")] = True
    disabled: Annotated[bool, Key("The reverse of `enabled`.", "off")] = False
    connect_timeout: Annotated[float | None, Key("In seconds; 30 by default.", also="startup_timeout_sec")] = None
    call_timeout: Annotated[float | None, Key("In seconds.", also="tool_timeout_sec")] = None
    timeout: Annotated[
        float | None, Key("`call_timeout` in milliseconds, or in seconds if it is under 1,000.", read=_timeout)
    ] = None
    always_load: Annotated[bool | None, Key("True never defers its tools, and false always does.")] = None
    enabled_tools: Annotated[
        Sequence[str] | None,
        Key("Its only tools, by its own names.", "more", also="includeTools allowedTools tools", read=readers.names),
    ] = None
    disabled_tools: Annotated[
        tuple[tuple[str, ...], ...],
        Key(
            "Tools to leave out, by either name or a glob.",
            "fewer",
            also="excludeTools disallowedTools",
            read=readers.names,
        ),
    ] = ()
    trust_hints: Annotated[
        bool, Key("Tools that it marks `readOnlyHint` count as read-only, and run unasked.", "on", strict=False)
    ] = False
    required: Annotated[bool, Key("An interactive run waits for it.")] = False
    lazy: Annotated[bool, Key("List its tools from the snapshot, and start it at its first call.")] = False
    pinned: Annotated[bool, Key("Withhold its tools that differ from the snapshot.", "off")] = False


ENTRY = Schema(
    ServerEntry,
    foreign="description name title category complexity version gallery dev targets tags autoApprove alwaysAllow trust",
)


class ServerDraft(Struct, frozen=True):
    """A server as one file describes it. With neither a command nor a URL, it amends one described elsewhere."""

    name: str
    node: Node
    file: ConfigFile
    settings: list[Setting]
    fault: Malformed | None
    inputs: Mapping[str, str] = {}

    @property
    def source(self) -> Source:
        return self.file.at(self.node.line)

    @property
    def argv(self) -> list[str]:
        """The command as written."""
        values = {setting.field.key: setting.value for setting in self.settings}
        return [*values["command"], *values.get("args", ())] if values.get("command") else []

    @property
    def is_own_gateway(self) -> bool:
        """Whether this is the entry by which a host reaches this project's gateway."""
        return self.name == GATEWAY and is_own_gateway(self.argv, self.file.place.root)

    def plain(self) -> dict[str, Any]:
        """The entry under our own keys."""
        entry: dict[str, Any] = {}
        for key, settings in by_key(self.settings).items():
            section, _, name = key.rpartition(".")
            value = combined(settings)
            value = [tool for tools in value for tool in tools] if key == "disabled_tools" else value
            (entry.setdefault(section, {}) if section else entry)[name] = (
                list(value) if isinstance(value, tuple) else value
            )
        if argv := self.argv:
            entry |= {"command": argv[0], "args": argv[1:]}
        return {
            key: value for key, value in entry.items() if (key, value) not in (("args", []), ("transport", "stdio"))
        }

    @property
    def amends(self) -> bool:
        return self.node.is_table and not any(_is_target(key) for key, _ in self.node.entries)


def _is_target(key: str) -> bool:
    return (known := ENTRY.field(key)) is not None and known.key in ("command", "url")


def read_entry(name: str, node: Node, file: ConfigFile, inputs: Mapping[str, str] | None = None) -> ServerDraft:
    """A fault costs only this server. So the first error is kept in the draft, and the rest become warnings."""
    file = replace(file, about=Topic("server", name))
    own = file.buffered()
    settings = list(ENTRY.read(node, own))
    if not node.is_table:
        own.report("error", "its entry must be a table", node.line, "give it a `command` or a `url`")
    fault = next(iter(own.errors), None)
    file.diagnostics.extend(
        replace(
            found,
            level="note" if found.level == "note" else "warning",
            message=printable(f"server `{name}`: {found.message}"),
        )
        for found in own.diagnostics
        if found is not fault
    )
    return ServerDraft(name, node, file, settings, Malformed.of(fault) if fault else None, inputs or {})


def read_mcp_file(file: ConfigFile, level: Level) -> list[ServerDraft]:
    """Read a file of Claude Code, Claude Desktop, Cursor or VS Code. A syntax error is reported at `level`."""
    table = file.parse(level)
    return list(server_entries(table, file)) if table else []


def server_entries(table: Node, file: ConfigFile) -> Iterator[ServerDraft]:
    inputs = input_defaults(table)
    wrapped = [(key, node) for key, node in table.entries if fold(key) in map(fold, _WRAPPERS) and not _is_entry(node)]
    for key, node in wrapped:
        if key == "mcp" and node.get("servers"):  # as in VS Code's settings.json
            yield from server_entries(node, file)
        elif node.is_table or not node.value:
            yield from (read_entry(name, entry, file, inputs) for name, entry in node.entries)
        else:
            file.report("warning", f"`{key}` must be a table of names", node.line, 'write {"NAME": {"command": ...}}')
    for key, node in table.entries:
        if not wrapped and _is_entry(node):
            yield read_entry(key, node, file, inputs)
        elif (key, node) not in wrapped and (meant := near_miss(key, _WRAPPERS[:2])):
            file.report("warning", f"unknown key `{key}`, so its servers are not read", node.line, f"write `{meant}`")
    if not wrapped and table.entries and not any(_is_entry(node) for _, node in table.entries):
        file.report("warning", "this file lists no servers", table.line, "put them under `mcpServers`, each by name")


def named_entries(name: str, node: Node, file: ConfigFile) -> list[ServerDraft]:
    """Read one entry of `[mcp]` in a settings file: a server, or a `servers` table that holds servers."""
    is_wrapper = name == "servers" and any(_is_entry(inner) for _, inner in node.entries) and not _is_entry(node)
    return [read_entry(*named, file) for named in (node.entries if is_wrapper else [(name, node)])]


def _is_entry(node: Node) -> bool:
    return any(key in ("command", "url", "type") and not value.is_table for key, value in node.entries)


def input_defaults(table: Node) -> dict[str, str]:
    """The default of each of VS Code's `inputs`."""
    inputs = (item.plain() for item in table.at("inputs").items if item.is_table)
    return {str(item.get("id")): str(item["default"]) for item in inputs if "default" in item}


def read_claude_state(file: ConfigFile) -> tuple[list[ServerDraft], list[ServerDraft], Node]:
    """From `~/.claude.json`: the user's servers, those for this project alone, and the switches for this project.

    The file is mostly history, often megabytes of it, so the parser skips all other parts.
    """
    roots = (file.place.root, file.place.root.replace("\\", "/"))

    def wanted(path: Path) -> bool:
        if path[0] != "projects":
            return path[0] == "mcpServers"
        return len(path) == 1 or (path[1] in roots and (len(path) == 2 or path[2] in ("mcpServers", *_SWITCHES)))

    table = Node(())
    with file.reporting("warning"):
        table = parse_json(read_text(file.path, limit=64 * MEGABYTE) or "", wanted)
    project = next(filter(None, map(table.at("projects").get, roots)), Node(()))
    user, local = (
        [read_entry(name, entry, scoped) for name, entry in holder.at("mcpServers").entries]
        for holder, scoped in ((table, file), (project, replace(file, scope="local")))
    )
    return user, local, Node(tuple(entry for entry in project.entries if entry[0] in _SWITCHES))
