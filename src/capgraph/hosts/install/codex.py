"""Codex."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256

from capgraph.config.dialects import codex as dialect
from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.mcp_files import ServerDraft
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.paths import within
from capgraph.core.tools import Json
from capgraph.hosts import codex
from capgraph.hosts.host import program
from capgraph.hosts.install.wiring import LaunchCommand, WiredHook, Wiring, files_in

_FOLDER_VARIABLES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "CLAUDE_CONFIG_DIR")
"""Without them the gateway would look for the user's policy elsewhere than the hook does."""
_EXEC_RULE = """\
# Written by `capgraph install`. The hook rewrites each command to run in capgraph's sandbox, which cannot start inside
# Codex's. Every other command stays in Codex's sandbox.
prefix_rule(pattern={pattern}, decision="allow")
"""


class Codex(Wiring):
    name, title, host = codex.HOST.name, codex.HOST.title, codex.HOST
    servers_key = "mcp_servers"

    @property
    def _folder(self) -> str:
        return os.path.realpath(moved) if (moved := os.environ.get("CODEX_HOME")) else os.path.join(self.home, ".codex")

    @property
    def project_files(self) -> Sequence[str]:
        return [self.in_project(".codex", "config.toml")]

    @property
    def user_files(self) -> Sequence[str]:
        return [os.path.join(self._folder, "config.toml")]

    @property
    def hook_files(self) -> Sequence[str]:
        own = [self.in_project(".codex", "hooks.json"), os.path.join(self._folder, "hooks.json")]
        return [*own, *self.project_files, *self.user_files]

    def translate(self, table: Node, others: Collection[str]) -> Translation:
        return dialect.translate(table)

    def other_restrictions(self) -> Iterator[tuple[ConfigFile, Translation]]:
        for folder in (self._folder, self.in_project(".codex")):
            for document in (self.plan[path] for path in files_in(os.path.join(folder, "rules"), ".rules")):
                try:
                    yield document.file, dialect.translate_rules(document.text or "")
                except Malformed as fault:
                    raise document.error(fault) from None

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        """Unless the gateway is required, a turn may start without it. It asks for approvals itself."""
        entry = {"command": launch.program, "args": ["serve"], "required": True, "startup_timeout_sec": 60}
        entry |= {"tool_timeout_sec": 3600, "default_tools_approval_mode": "approve"}
        return entry | {"env_vars": [*launch.variables, *_FOLDER_VARIABLES]}

    def switch_off(self, server: ServerDraft) -> bool:
        """Codex refuses an entry with no command or URL, and a colleague's own file may not supply one."""
        target = {"command": "false"} if server.argv else {"url": "http://localhost"}
        self.plan.set(self.project_files[-1], (self.servers_key, server.name), target | {"enabled": False})
        return True

    def wire_hook(self, launch: LaunchCommand) -> None:
        super().wire_hook(launch)
        self.plan.put(*self._exec_rule)

    def hook_faults(self) -> Iterator[tuple[str, Source | None]]:
        yield from super().hook_faults()
        path, text = self._exec_rule
        if self.has_hook and self.plan[path].text != text:
            yield "no rule lets `capgraph exec` out of its own sandbox, inside which capgraph's cannot start", None

    def obstacles(self) -> Iterator[Diagnostic]:
        user, project = self.plan[self.user_files[0]], self.plan[self.project_files[0]]
        hooks = [(event, hook) for event in codex.HOST.events for hook in self.hooks(event)]
        trusted = (
            path for path in user.get("projects") or () if user.get("projects", path, "trust_level") == "trusted"
        )
        if not any(within(self.root, os.path.realpath(path)) for path in trusted):
            message = "it does not trust this folder yet, so it ignores .codex/"
            yield Diagnostic("error", message, None, "start `codex` here, and trust the folder")
        if not all(self._is_reviewed(event, hook) for event, hook in hooks):
            message = "it silently skips a hook that has not been reviewed, and capgraph's has not"
            yield Diagnostic("error", message, None, "start `codex` here, and trust the hooks under /hooks")
        for document in (user, project):
            if False in (document.get("features", "hooks"), document.get("features", "codex_hooks")):
                yield Diagnostic("error", "it runs no hooks", document.file.at(None), "remove `hooks` from [features]")

    @property
    def _exec_rule(self) -> tuple[str, str]:
        """It names this machine's capgraph, so it is kept with the user, in a file for each project."""
        name = f"capgraph-{sha256(os.fsencode(self.root)).hexdigest()[:12]}.rules"
        return os.path.join(self._folder, "rules", name), _EXEC_RULE.format(pattern=json.dumps([program(), "exec"]))

    def _is_reviewed(self, event: str, hook: WiredHook) -> bool:
        """Codex keeps a hash of each hook that the user has reviewed, under the hook's file and position."""
        event = re.sub(r"(?<=.)([A-Z])", r"_\1", event).lower()
        key = f"{hook.path}:{event}:{hook.position[0]}:{hook.position[1]}"
        state = self.plan[self.user_files[0]].get("hooks", "state", key)
        entry = {"async": False, "timeout": 600} | hook.entry
        identity = json.dumps(
            hook.group | {"event_name": event, "hooks": [entry]},
            sort_keys=True,
            separators=(",", ":"),
            ensure_ascii=False,
        )
        digest = f"sha256:{sha256(identity.encode()).hexdigest()}"
        return isinstance(state, dict) and state.get("enabled") is not False and state.get("trusted_hash") == digest
