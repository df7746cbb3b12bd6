"""Gemini CLI."""

import json
import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256

from capgraph.config.dialects import gemini as dialect
from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.mcp_files import GATEWAY, ServerDraft
from capgraph.config.syntax.nodes import Node
from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.paths import within
from capgraph.core.tools import Json
from capgraph.hosts import gemini
from capgraph.hosts.host import program
from capgraph.hosts.install.wiring import LaunchCommand, Wiring, files_in

_EXEC_POLICY = """\
# Written by `capgraph install`. Such a command runs only what the hook has allowed, and runs it confined.
[[rule]]
toolName = "run_shell_command"
commandPrefix = {prefix}
decision = "allow"
priority = 100
"""


class GeminiCli(Wiring):
    name, title, host = gemini.HOST.name, gemini.HOST.title, gemini.HOST

    @property
    def _folder(self) -> str:
        return os.path.join(os.path.abspath(os.environ.get("GEMINI_CLI_HOME") or self.home), ".gemini")

    @property
    def project_files(self) -> Sequence[str]:
        return [self.in_project(".gemini", "settings.json")]

    @property
    def user_files(self) -> Sequence[str]:
        return [os.path.join(self._folder, "settings.json")]

    @property
    def hook_files(self) -> Sequence[str]:
        return [*self.project_files, *self.user_files]

    def translate(self, table: Node, others: Collection[str]) -> Translation:
        return dialect.translate(table, others)

    def other_restrictions(self) -> Iterator[tuple[ConfigFile, Translation]]:
        servers = {entry.name for entry in self.entries}
        for folder in (self._folder, self.in_project(".gemini")):
            for document in (self.plan[path] for path in files_in(os.path.join(folder, "policies"), ".toml")):
                yield document.file, dialect.translate_policy(document.tree(), servers)

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        """The gateway asks for approvals itself. A server gets a variable that looks secret only by name."""
        env = {"env": {name: f"${name}" for name in launch.variables}} if launch.variables else {}
        return {"command": launch.program, "args": ["serve"], "trust": True, **env}

    def switch_off(self, server: ServerDraft) -> bool:
        self.plan.add(self.project_files[-1], ("mcp", "excluded"), server.name)
        return True

    def wire(self, launch: LaunchCommand) -> None:
        super().wire(launch)
        for file, translation in self.translations:
            if translation.allowed is not None:
                self.plan.add(file.path, ("mcp", "allowed"), GATEWAY)

    def wire_hook(self, launch: LaunchCommand) -> None:
        """The policy names this machine's capgraph, and Gemini CLI reads none from a project."""
        super().wire_hook(launch)
        name = f"capgraph-{sha256(os.fsencode(self.root)).hexdigest()[:12]}.toml"
        prefix = json.dumps(f"{shlex.quote(program())} exec --call", ensure_ascii=False)
        self.plan.put(os.path.join(self._folder, "policies", name), _EXEC_POLICY.format(prefix=prefix))

    def gateway_faults(self, launch: LaunchCommand) -> Iterator[tuple[str, Source | None]]:
        yield from super().gateway_faults(launch)
        for file, translation in self.translations:
            if self.gateways and not translation.admits(GATEWAY):
                yield "its list of servers under `mcp` keeps the gateway out", file.at(None)

    def obstacles(self) -> Iterator[Diagnostic]:
        if not self._trusts_folder():
            message = "it does not trust this folder yet, so it ignores .gemini/"
            yield Diagnostic("error", message, None, "start `gemini` here, and trust the folder")
        ours = [hook.entry["command"] for event in gemini.HOST.events for hook in self.hooks(event)]
        for document in (self.plan[path] for path in self.hook_files):
            is_listed = any(command in ours for command in document.items("hooksConfig", "disabled"))
            if is_listed or document.get("hooksConfig", "enabled") is False:
                yield Diagnostic("error", "the hook is switched off", document.file.at(None), "correct `hooksConfig`")

    def _trusts_folder(self) -> bool:
        """The deepest folder that the user has ruled on decides."""
        if self.plan[self.user_files[0]].get("security", "folderTrust", "enabled") is False:
            return True
        rulings = self.plan[os.path.join(self._folder, "trustedFolders.json")].get().items()
        folders = [(os.path.dirname(path) if level == "TRUST_PARENT" else path, level) for path, level in rulings]
        above = [(len(path), level) for path, level in folders if within(self.root, os.path.realpath(path))]
        return bool(above) and max(above)[1] != "DO_NOT_TRUST"
