"""Cursor and VS Code. They get the gateway and no hook, and have not been run with it: this follows their manuals."""

import os
from collections.abc import Iterator, Sequence

from capgraph.core.diagnostics import Diagnostic
from capgraph.core.tools import Json
from capgraph.hosts.install.wiring import LaunchCommand, Wiring


class _Editor(Wiring):
    @property
    def project_files(self) -> Sequence[str]:
        return [self.in_project(f".{self.name}", "mcp.json")]

    @property
    def user_files(self) -> Sequence[str]:
        return ()

    @property
    def is_found(self) -> bool:
        return bool(self.files)

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        env = {"env": {name: f"${{env:{name}}}" for name in launch.variables}} if launch.variables else {}
        return {"type": "stdio", "command": launch.program, "args": ["-C", "${workspaceFolder}", "serve"], **env}

    def obstacles(self) -> Iterator[Diagnostic]:
        message = "only its MCP calls are judged, and not its own tools. capgraph has not been tested in this editor"
        yield Diagnostic("note", message)


class Cursor(_Editor):
    name, title = "cursor", "Cursor"

    @property
    def user_files(self) -> Sequence[str]:
        return [os.path.join(self.home, ".cursor", "mcp.json")]


class VsCode(_Editor):
    name, title = "vscode", "VS Code"
    servers_key = "servers"
