"""Which product a file that was named on the command line is for."""

import os

from capgraph.config.dialects import codex, gemini, opencode
from capgraph.config.dialects.translation import Translation, at
from capgraph.config.syntax.nodes import Node


def translated(table: Node, path: str, *, lists_servers: bool) -> Translation | None:
    """None for a file that is written as ours or Claude Code's are. A copy is known by the keys in it."""
    folder, name = os.path.basename(os.path.dirname(path)), os.path.basename(path).lower()
    if name.endswith(".toml"):
        is_codex = folder == ".codex" or (lists_servers and name != "capgraph.toml" and table.get("mcp_servers"))
        return codex.translate(table) if is_codex else None
    is_claudes = table.get("permissions") is not None
    is_opencode = (
        name.startswith("opencode.")
        or "opencode" in str(at(table, "$schema").value)
        or any(at(entry, "type").value in ("local", "remote") for _, entry in at(table, "mcp").entries)
    )
    if is_opencode and not is_claudes:
        return opencode.translate(table)
    lists = (("mcp", "allowed"), ("mcp", "excluded"), ("tools", "exclude"), ("tools", "core"))
    is_gemini = (
        folder == ".gemini"
        or "gemini" in name
        or any(isinstance(at(table, *keys).value, list) for keys in lists)
        or any(entry.get(key) for _, entry in at(table, "mcpServers").entries for key in ("httpUrl", "trust"))
    )
    return gemini.translate(table) if is_gemini and not is_claudes else None
