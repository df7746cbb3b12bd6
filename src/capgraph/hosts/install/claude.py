"""Claude Code. Its rules need no translating, since capgraph reads its settings as they are."""

import os
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.load import Config
from capgraph.config.mcp_files import GATEWAY, ServerDraft, read_claude_state, read_mcp_file
from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.tools import Json
from capgraph.hosts import claude
from capgraph.hosts.host import program
from capgraph.hosts.install.wiring import LaunchCommand, Wiring

_EXCLUDED = ("sandbox", "excludedCommands")


class ClaudeCode(Wiring):
    name, title, host = claude.HOST.name, claude.HOST.title, claude.HOST

    @property
    def project_files(self) -> Sequence[str]:
        return [self.in_project(".mcp.json")]

    @property
    def user_files(self) -> Sequence[str]:
        return [self.plan.place.claude_state]

    @property
    def hook_files(self) -> Sequence[str]:
        shared, local = (self.in_project(".claude", name) for name in ("settings.json", "settings.local.json"))
        return [shared, local, os.path.join(self.plan.place.claude_folder, "settings.json")]

    @cached_property
    def translations(self) -> list[tuple[ConfigFile, Translation]]:
        return []

    @cached_property
    def entries(self) -> list[ServerDraft]:
        state, project = self.plan[self.user_files[0]], self.plan[self.project_files[0]]
        state.get(), project.get()  # a broken file stops here
        user, local, _ = read_claude_state(state.file)
        return [*user, *read_mcp_file(project.file, "warning"), *local]

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        return {"command": launch.program, "args": ["serve"]}

    def switch_off(self, server: ServerDraft) -> bool:
        self.plan.add(self.user_files[0], ("projects", self.root, "disabledMcpServers"), server.name)
        return True

    def switched_off(self) -> Collection[str]:
        state = self.plan[self.user_files[0]]
        lists = [state.items("projects", self.root, key) for key in ("disabledMcpServers", "disabledMcpjsonServers")]
        lists += (self.plan[path].items("disabledMcpjsonServers") for path in self.hook_files)
        return [name for names in lists for name in names]

    def unmatched(self, server: str, config: Config) -> Iterator[tuple[str, Source | None]]:
        """Its rules and hooks are no concern, since the gateway applies those."""
        for agent in config.agents.values():
            if any(rule.tool.split("__")[:2] == ["mcp", server] for rule in (*(agent.tools or ()), *agent.disallowed)):
                yield f"agent `{agent.name}`", agent.source

    def wire(self, launch: LaunchCommand) -> None:
        super().wire(launch)
        if self.plan[self.project_files[0]].get(
            self.servers_key, GATEWAY, "command"
        ):  # a remote one is for you to approve
            self.plan.add(self.hook_files[0], ("enabledMcpjsonServers",), GATEWAY)
        for pattern in self._not_excluded():
            self.plan.add(self.hook_files[1], _EXCLUDED, pattern)

    def unwire(self) -> None:
        super().unwire()
        self.plan.discard(self.hook_files[0], ("enabledMcpjsonServers",), GATEWAY)

    def hook_faults(self) -> Iterator[tuple[str, Source | None]]:
        yield from super().hook_faults()
        if self._not_excluded():
            yield "its own sandbox is on, and capgraph's cannot start inside it", None

    def obstacles(self) -> Iterator[Diagnostic]:
        for document in (self.plan[path] for path in self.hook_files):
            if document.get("disableAllHooks") is True:
                yield Diagnostic("error", "it runs no hooks", document.file.at(None), "remove `disableAllHooks`")
        if GATEWAY in self.switched_off():
            yield Diagnostic("error", "the gateway is switched off", None, "enable it under /mcp in Claude Code")

    def _not_excluded(self) -> list[str]:
        """One sandbox cannot nest in the other, so a command that the hook rewrites must be let out of the host's."""
        documents = [self.plan[path] for path in self.hook_files]
        if not any(document.get("sandbox", "enabled") for document in documents):
            return []
        excluded = [pattern for document in documents for pattern in document.items(*_EXCLUDED)]
        return [] if (pattern := f"{program()} exec *") in excluded else [pattern]
