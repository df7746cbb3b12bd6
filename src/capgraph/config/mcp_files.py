"""Files that list MCP servers, and which entry counts when several have one name."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from capgraph.config.files import ConfigFile
from capgraph.config.schema import Setting
from capgraph.config.servers import Ban, ServerBuilder, ServerDraft, read_entry
from capgraph.config.settings import read_settings
from capgraph.config.spelling import fold, near_miss
from capgraph.config.syntax.jsonc import Path, parse_json
from capgraph.config.syntax.nodes import Node
from capgraph.config.syntax.text import MEGABYTE, read_text
from capgraph.core.diagnostics import Level
from capgraph.core.settings import ServerConfig

_WRAPPERS = ("mcpServers", "servers", "context_servers", "mcp")
_SWITCHES = ("disabledMcpServers", "disabledMcpjsonServers")


def read_mcp_file(file: ConfigFile, level: Level) -> list[ServerDraft]:
    """Of Claude Code, Claude Desktop, Cursor or VS Code. `level` is for a file that cannot be parsed."""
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
    """What stands under `[mcp]` in a settings file: one server, or `servers` and then their names."""
    is_wrapper = name == "servers" and any(_is_entry(inner) for _, inner in node.entries) and not _is_entry(node)
    return [read_entry(*named, file) for named in (node.entries if is_wrapper else [(name, node)])]


def _is_entry(node: Node) -> bool:
    return any(key in ("command", "url", "type") and not value.is_table for key, value in node.entries)


def input_defaults(table: Node) -> dict[str, str]:
    inputs = (item.plain() for item in (table.get("inputs") or Node(None)).items if item.is_table)
    return {str(item.get("id")): str(item["default"]) for item in inputs if "default" in item}


def read_claude_state(file: ConfigFile) -> tuple[list[ServerDraft], list[ServerDraft], list[Setting]]:
    """From `~/.claude.json`: the user's servers, those for this project alone, and the switches for this project.

    The file is mostly history, often megabytes of it, so only these parts are parsed with care.
    """
    roots = (file.place.root, file.place.root.replace("\\", "/"))

    def wanted(path: Path) -> bool:
        if path[0] != "projects":
            return path[0] == "mcpServers"
        return len(path) == 1 or (path[1] in roots and (len(path) == 2 or path[2] in ("mcpServers", *_SWITCHES)))

    table = Node(())
    with file.reporting("warning"):
        table = parse_json(read_text(file.path, limit=64 * MEGABYTE) or "", wanted)
    projects = table.get("projects") or Node(())
    project = next(filter(None, map(projects.get, roots)), Node(()))
    user, local = (
        [read_entry(name, entry, scoped) for name, entry in (holder.get("mcpServers") or Node(())).entries]
        for holder, scoped in ((table, file), (project, replace(file, scope="local")))
    )
    switches = [read_settings(Node(((key, node),)), file) for key, node in project.entries if key in _SWITCHES]
    return user, local, [setting for settings in switches for setting in settings]


def session_servers(
    entries: Sequence[ServerDraft], builder: ServerBuilder, barred: Ban | None
) -> tuple[ServerConfig, ...]:
    """One server for each name, from entries given lowest precedence first. `barred` holds all but managed ones."""
    by_name: dict[str, list[ServerDraft]] = {}
    for entry in (entry for entry in entries if not entry.is_own_gateway):
        same = by_name.setdefault(entry.name, [])
        if same and same[-1].file.at(None) == entry.file.at(None):
            message = f"server `{entry.name}` is given twice; the last one counts"
            entry.file.report("warning", message, entry.node.line, "remove or rename one")
        same.append(entry)
    return tuple(_chosen(same, builder, barred) for same in by_name.values())


def _chosen(entries: list[ServerDraft], builder: ServerBuilder, barred: Ban | None) -> ServerConfig:
    """The highest entry wins whole. While it waits for trust, a server of the user's own keeps its place."""
    whole = [entry for entry in entries if not entry.amends] or entries[-1:]
    amendments = [entry for entry in entries if entry.amends and entry is not whole[-1]]
    if whole[-1].file.scope == "managed":
        return builder.build(whole[-1])
    server = builder.build(whole[-1], amendments, barred=barred)
    own = [entry for entry in whole if not entry.file.needs_trust]
    return builder.build(own[-1], amendments) if server.held == "untrusted" and own and server.from_project else server
