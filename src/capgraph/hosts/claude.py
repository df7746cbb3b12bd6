"""Claude Code. It honours allow, deny and ask, but turns an ask into a refusal when nobody attends the session.

capgraph reads Claude Code's settings as they are, so `install` has no rules to translate.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Struct, ValidationError, convert, json

from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.load import Config
from capgraph.config.mcp_files import GATEWAY, ServerDraft, read_claude_state, read_mcp_file
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.encoding import decode_document
from capgraph.core.rules import MODES, Mode
from capgraph.core.tools import Json
from capgraph.hosts.host import (
    HookAnswer,
    Host,
    HostEvent,
    Moment,
    OwnSandbox,
    SearchMatches,
    TranslatedCall,
    as_tool,
    program,
    unchanged,
)
from capgraph.hosts.settings import Fault, LaunchCommand, ListedHookSettings, SettingsPaths

_MOST_SKIPPED = 1000
_ENABLED_SERVERS, _EXCLUDED_COMMANDS = ("enabledMcpjsonServers",), ("sandbox", "excludedCommands")
_MODES: Mapping[str, Mode] = {**{mode: mode for mode in MODES}, "manual": "default", "auto": "default"}


class _McpServer(Struct):
    name: str | None = None


class _ClaudeEvent(Struct):
    hook_event_name: str = "PreToolUse"
    session_id: str = ""
    transcript_path: str | None = None
    cwd: str | None = None
    permission_mode: str | None = None
    agent_type: str | None = None
    prompt: str = ""
    tool_name: str = ""
    tool_input: Json = {}
    tool_use_id: str = ""
    tool_response: Any = None
    mcp_server: _McpServer | None = None


def _read(data: Json, moment: Moment) -> HostEvent:
    payload = convert(data, _ClaudeEvent)
    if payload.permission_mode is not None and payload.permission_mode not in _MODES:
        raise CapgraphError(f"unknown permission_mode {payload.permission_mode!r}; the modes are {', '.join(_MODES)}")
    return HostEvent(
        host="claude",
        moment=moment,
        project=os.environ.get("CLAUDE_PROJECT_DIR") or payload.cwd or ".",
        cwd=payload.cwd or "",
        session=payload.session_id,
        call_id=payload.tool_use_id,
        tool=payload.tool_name,
        input=payload.tool_input,
        server=payload.mcp_server.name if payload.mcp_server else None,
        mode=_MODES.get(payload.permission_mode or ""),
        agent=payload.agent_type,
        can_ask=os.environ.get("CLAUDE_CODE_SESSION_ATTENDED") != "0",
        scratch=_scratch(payload),
        text=payload.prompt if moment == "prompt" else json.encode(payload.tool_response).decode(),
        failed=payload.hook_event_name == "PostToolUseFailure",
    )


def _scratch(payload: _ClaudeEvent) -> tuple[str, ...]:
    """Where plans, memory, long results and background output go. The transcript is in `~/.claude/projects/X`."""
    if not payload.transcript_path or not payload.session_id or not hasattr(os, "getuid"):
        return ()
    stored = os.path.dirname(payload.transcript_path)
    temporary = os.environ.get("CLAUDE_CODE_TMPDIR") or "/tmp"
    return (
        os.path.join(stored, "../../plans"),
        os.path.join(stored, "memory"),
        os.path.join(stored, payload.session_id),
        os.path.join(temporary, f"claude-{os.getuid()}", os.path.basename(stored), payload.session_id),
    )


def _reply(event: HostEvent, answer: HookAnswer) -> Json:
    if answer.found is not None:
        listing = json.decode(event.text) | {"filenames": answer.found, "numFiles": len(answer.found)}
        return {"hookSpecificOutput": {"hookEventName": "PostToolUse", "updatedToolOutput": listing}}
    if answer.verdict is None:
        return {}
    output: Json = {
        "hookEventName": "PreToolUse",
        "permissionDecision": answer.verdict,
        "permissionDecisionReason": answer.reason,
    }
    if answer.changes:
        output["updatedInput"] = event.input | answer.changes
    return {"hookSpecificOutput": output}


class _SandboxKeys(Struct):
    enabled: bool | None = None
    excludedCommands: tuple[str, ...] = ()


class _SettingsKeys(Struct):
    sandbox: _SandboxKeys | None = None


def _settings_files(project: str, user_folder: str) -> list[str]:
    """The project's shared and local settings, and the user's."""
    own = (os.path.join(project, ".claude", name) for name in ("settings.json", "settings.local.json"))
    return [*own, os.path.join(user_folder, "settings.json")]


def _own_sandbox(event: HostEvent) -> OwnSandbox:
    user_folder = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
    shared, local, user = _settings_files(event.project, user_folder)
    is_on, excluded = False, list[str]()
    for path in (user, shared, local):  # lowest precedence first
        with suppress(OSError, ValueError), open(path, "rb") as file:
            if sandbox := json.decode(decode_document(file.read()), type=_SettingsKeys).sandbox:
                is_on = is_on if sandbox.enabled is None else sandbox.enabled
                excluded += sandbox.excludedCommands
    if not is_on:
        return "off"
    return "exempts exec" if any(pattern.startswith(f"{program()} exec") for pattern in excluded) else "confines exec"


def _skip_paths(given: Json, paths: Sequence[str]) -> Json:
    """Grep's `glob` is a list for ripgrep, split at spaces and commas, in which the last match decides."""
    if len(paths) > _MOST_SKIPPED:
        raise CapgraphError(
            f"this folder holds over {_MOST_SKIPPED} files that the policy withholds. Search a smaller one"
        )
    globs = ("!**/" + re.sub(rb"[^\w./-]", b"?", os.fsencode(path)).decode() for path in paths)
    return {"glob": " ".join([given.get("glob") or "", *globs]).strip()} if paths else {}


class _GlobResult(Struct):
    filenames: list[str]


def _split_glob(result: str) -> SearchMatches:
    """Glob's paths are relative to Claude Code's working folder, and not to the folder that was searched."""
    try:
        return [(os.path.abspath(path), path) for path in json.decode(result, type=_GlobResult).filenames]
    except ValidationError as error:
        raise CapgraphError(f"Glob's result cannot be checked for files that the policy withholds: {error}") from None


def _monitor(given: Json) -> Sequence[TranslatedCall]:
    """Monitor watches a command or a WebSocket. We have no WebSocket tool, so that form translates to nothing."""
    return [TranslatedCall("Bash", {"command": given["command"]})] if "command" in given and not given.get("ws") else []


class ClaudeSettings(ListedHookSettings):
    def locate(self) -> SettingsPaths:
        hooks = _settings_files(self.root, self.plan.place.claude_folder)
        return SettingsPaths([os.path.join(self.root, ".mcp.json")], [self.plan.place.claude_state], hooks)

    @cached_property
    def translations(self) -> list[tuple[ConfigFile, Translation]]:
        return []

    @cached_property
    def entries(self) -> list[ServerDraft]:
        state, project = self.plan.documents(*self.paths.user, *self.paths.project)
        state.get(), project.get()  # raises for a broken file, of which the readers below would only warn
        user, local, _ = read_claude_state(state.file)
        return [*user, *read_mcp_file(project.file, "warning"), *local]

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        return {"command": launch.program, "args": ["serve"]}

    def switch_off(self, server: ServerDraft) -> bool:
        self.plan.add(self.paths.user[0], ("projects", self.root, "disabledMcpServers"), server.name)
        return True

    def switched_off(self) -> Collection[str]:
        state = self.plan[self.paths.user[0]]
        lists = [state.items("projects", self.root, key) for key in ("disabledMcpServers", "disabledMcpjsonServers")]
        lists += (document.items("disabledMcpjsonServers") for document in self.plan.documents(*self.paths.hooks))
        return [name for names in lists for name in names]

    def references_to(self, server: str, config: Config) -> Iterator[Fault]:
        """Only agents' tool lists are affected: the gateway itself applies Claude Code's rules and hooks."""
        for agent in config.agents.values():
            if any(rule.tool.split("__")[:2] == ["mcp", server] for rule in (*(agent.tools or ()), *agent.disallowed)):
                yield f"agent `{agent.name}`", agent.source

    def obstacles(self) -> Iterator[Diagnostic]:
        for document in self.plan.documents(*self.paths.hooks):
            if document.get("disableAllHooks") is True:
                yield Diagnostic("error", "it runs no hooks", document.file.at(None), "remove `disableAllHooks`")
        if GATEWAY in self.switched_off():
            yield Diagnostic("error", "the gateway is switched off", None, "enable it under /mcp in Claude Code")

    def hook_faults(self) -> Iterator[Fault]:
        yield from super().hook_faults()
        if self._missing_exemption():
            yield "its own sandbox is on, and capgraph's cannot start inside it", None

    def install(self, launch: LaunchCommand) -> None:
        super().install(launch)
        shared, local, _ = self.paths.hooks
        if self.plan[self.paths.project[0]].get(
            self.servers_key, GATEWAY, "command"
        ):  # a remote gateway needs approval
            self.plan.add(shared, _ENABLED_SERVERS, GATEWAY)
        if pattern := self._missing_exemption():
            self.plan.add(local, _EXCLUDED_COMMANDS, pattern)

    def uninstall(self) -> None:
        super().uninstall()
        self.plan.discard(self.paths.hooks[0], _ENABLED_SERVERS, GATEWAY)

    def _missing_exemption(self) -> str | None:
        """Our sandbox cannot start inside Claude Code's, so its `excludedCommands` must list `capgraph exec`."""
        documents, pattern = self.plan.documents(*self.paths.hooks), f"{program()} exec *"
        is_on = any(document.get("sandbox", "enabled") for document in documents)
        return pattern if is_on and all(pattern not in each.items(*_EXCLUDED_COMMANDS) for each in documents) else None


HOST = Host(
    name="claude",
    title="Claude Code",
    settings=ClaudeSettings,
    events={
        "UserPromptSubmit": "prompt",
        "PreToolUse": "before",
        "PostToolUse": "after",
        "PostToolUseFailure": "after",
    },
    read=_read,
    reply=_reply,
    tools={
        **{name: unchanged(name) for name in ("Bash", "PowerShell", "Read", "Write", "Edit", "NotebookEdit")},
        **{name: unchanged(name) for name in ("Glob", "Grep", "WebFetch", "Agent")},
        "Task": unchanged("Agent"),
        "Monitor": _monitor,
        "MultiEdit": as_tool("Edit", file_path="file_path", edits="edits"),
        "NotebookRead": as_tool("Read", file_path="notebook_path"),
        "LSP": as_tool("Read", file_path="filePath"),
        "LS": as_tool("Glob", {"pattern": "*"}, path="path"),
        "ReadMcpResourceTool": as_tool("Resource", server="server", uri="uri"),
    },
    harmless=frozenset(
        {"AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "TodoWrite", "ToolSearch", "Skill", "WebSearch"}
        | {"TaskCreate", "TaskGet", "TaskList", "TaskUpdate", "TaskOutput", "TaskStop", "BashOutput", "KillShell"}
        | {"SendMessage", "ListAgents", "ReportFindings", "ScheduleWakeup", "CronList", "StructuredOutput"}
        | {"ListMcpResourcesTool", "RefreshMcpTools", "WaitForMcpServers", "ReadNotifications"}
    ),
    keeps_cwd=True,
    result_splitters={"Glob": _split_glob},
    skip_paths=_skip_paths,
    redirects_paths=True,
    own_sandbox=_own_sandbox,
)
