"""Cursor and VS Code. They get the gateway and no hook. Untested: the entries follow the editors' manuals."""

import os
from collections.abc import Iterator

from capgraph.core.diagnostics import Diagnostic
from capgraph.core.tools import Json
from capgraph.hosts.settings import HostSettings, LaunchCommand, SettingsPaths


class _EditorSettings(HostSettings):
    def gateway_entry(self, launch: LaunchCommand) -> Json:
        env = {"env": {name: f"${{env:{name}}}" for name in launch.variables}} if launch.variables else {}
        return {"type": "stdio", "command": launch.program, "args": ["-C", "${workspaceFolder}", "serve"], **env}

    def obstacles(self) -> Iterator[Diagnostic]:
        message = "only its MCP calls are judged, and not its own tools. capgraph has not been tested in this editor"
        yield Diagnostic("note", message)


class _CursorSettings(_EditorSettings):
    def locate(self) -> SettingsPaths:
        project, user = (os.path.join(folder, ".cursor", "mcp.json") for folder in (self.root, self.home))
        return SettingsPaths([project], [user])


class _VsCodeSettings(_EditorSettings):
    servers_key = "servers"

    def locate(self) -> SettingsPaths:
        return SettingsPaths([os.path.join(self.root, ".vscode", "mcp.json")])


EDITORS: dict[str, tuple[str, type[HostSettings]]] = {
    "cursor": ("Cursor", _CursorSettings),
    "vscode": ("VS Code", _VsCodeSettings),
}
