"""OpenCode, whose hook is a plugin."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence

from capgraph.config.dialects import opencode as dialect
from capgraph.config.dialects.translation import Translation
from capgraph.config.mcp_files import GATEWAY, ServerDraft
from capgraph.config.syntax.nodes import Node
from capgraph.core.diagnostics import Source
from capgraph.core.tools import Json
from capgraph.hosts import opencode
from capgraph.hosts.install.wiring import LaunchCommand, WiredHook, Wiring, not_on_path

_NAMES = ("opencode.json", "opencode.jsonc")


class OpenCode(Wiring):
    name, title, host = opencode.HOST.name, opencode.HOST.title, opencode.HOST
    servers_key = "mcp"

    @property
    def project_files(self) -> Sequence[str]:
        paths = [self.in_project(folder, name) for folder in ("", ".opencode") for name in _NAMES]
        return [path for path in paths if os.path.lexists(path)] or paths[:1]

    @property
    def user_files(self) -> Sequence[str]:
        folder = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.join(self.home, ".config"), "opencode")
        named = [os.path.abspath(path)] if (path := os.environ.get("OPENCODE_CONFIG")) else []
        return [*(os.path.join(folder, name) for name in ("config.json", *_NAMES)), *named]

    @property
    def hook_files(self) -> Sequence[str]:
        return [self.in_project(".opencode", "plugins", "capgraph.js")]

    def translate(self, table: Node, others: Collection[str]) -> Translation:
        return dialect.translate(table, others)

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        return {"type": "local", "command": [launch.program, "serve"], "timeout": 600_000}

    def switch_off(self, server: ServerDraft) -> bool:
        self.plan.set(self.project_files[-1], (self.servers_key, server.name), {"enabled": False})
        return True

    def hooks(self, event: str) -> Iterator[WiredHook]:
        return iter(())

    @property
    def has_hook(self) -> bool:
        return self.plan[self.hook_files[0]].text is not None

    def hook_faults(self) -> Iterator[tuple[str, Source | None]]:
        plugin = self.plan[self.hook_files[0]]
        written = re.search(r'= \[("(?:[^"\\]|\\.)*")', plugin.text or "")
        if plugin.text is None:
            yield "the hook is missing", None
        elif not written or plugin.text != _plugin(json.loads(written[1])):
            yield "the hook's plugin was edited, or is of another release", plugin.file.at(None)
        elif fault := not_on_path(json.loads(written[1])):
            yield f"the hook cannot work: {fault}", plugin.file.at(None)

    def wire_hook(self, launch: LaunchCommand) -> None:
        if any(self.hook_faults()):
            self.plan.put(self.hook_files[0], _plugin(launch.program))

    def wire(self, launch: LaunchCommand) -> None:
        """The gateway asks for approvals itself, so a catch-all must not ask about its tools too, or hide them."""
        super().wire(launch)
        path, documents = self.project_files[-1], [self.plan[path] for path in (*self.user_files, *self.project_files)]
        permissions = [document.get("permission", "*") or document.get("permission") for document in documents]
        if any(each in ("ask", "deny") for each in permissions):
            if isinstance(for_all := self.plan[path].get("permission"), str):
                self.plan.set(path, ("permission",), {"*": for_all})
            self.plan.set(path, ("permission", f"{GATEWAY}_*"), "allow")

    def unwire(self) -> None:
        super().unwire()
        self.plan.put(self.hook_files[0], None)


def _plugin(program: str) -> str:
    return opencode.plugin([program, "hook", "--host", "opencode"])
