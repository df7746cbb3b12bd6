"""Which product's format a file named on the command line is in."""

import os

from capgraph.config.dialects import codex, gemini, opencode
from capgraph.config.dialects.translation import Translation
from capgraph.config.syntax.nodes import Node


def translated(table: Node, path: str, *, lists_servers: bool) -> Translation | None:
    """None for a file in our format or Claude Code's. A file under another name is recognised by its keys."""
    folder, name = os.path.basename(os.path.dirname(path)), os.path.basename(path).lower()
    if name.endswith(".toml"):
        is_codex = folder == ".codex" or (lists_servers and name != "capgraph.toml" and table.get("mcp_servers"))
        return codex.translate(table) if is_codex else None
    is_claudes = table.get("permissions") is not None
    is_opencode = (
        name.startswith("opencode.")
        or "opencode" in str(table.at("$schema").value)
        or any(entry.at("type").value in ("local", "remote") for _, entry in table.at("mcp").entries)
    )
    if is_opencode and not is_claudes:
        return opencode.translate(table)
    lists = (("mcp", "allowed"), ("mcp", "excluded"), ("tools", "exclude"), ("tools", "core"))
    is_gemini = (
        folder == ".gemini"
        or "gemini" in name
        or any(isinstance(table.at(*keys).value, list) for keys in lists)
        or any(entry.get(key) for _, entry in table.at("mcpServers").entries for key in ("httpUrl", "trust"))
    )
    return gemini.translate(table) if is_gemini and not is_claudes else None
