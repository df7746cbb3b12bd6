"""Codex CLI. It honours deny, and allow with a rewritten command. It treats an ask as an allow, so we never ask."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct, convert

from capgraph.config.dialects import codex as dialect
from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.mcp_files import ServerDraft
from capgraph.config.syntax.nodes import Node
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.paths import within
from capgraph.core.tools import Json
from capgraph.hosts.host import HookAnswer, Host, HostEvent, Moment, TranslatedCall, as_tool, program
from capgraph.hosts.settings import Exemption, HookEntry, LaunchCommand, ListedHookSettings, SettingsPaths

_NAMESPACE = "^(multi_agent_v1|collaboration|goals|clock)"
"""An event joins a tool's namespace to its name with nothing between."""
_PATCH_IN_SHELL = r"(?s)apply_patch <<'(\w+)'\n(\*\*\* Begin Patch\n.*\n\*\*\* End Patch)\n\1\s*"
_PATCH_HEADER = r"(?s)\*\*\* (Add File|Update File|Delete File|Move to):(.*)"
_FOLDER_VARIABLES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "CLAUDE_CONFIG_DIR")
"""Without these variables, the gateway and the hook would look for the user's policy in different places."""
_EXEMPTION = """\
# Written by `capgraph install`. The hook rewrites each command to run in capgraph's sandbox, which cannot start inside
# Codex's. Every other command stays in Codex's sandbox.
prefix_rule(pattern={pattern}, decision="allow")
"""


class _CodexEvent(Struct):
    session_id: str = ""
    cwd: str = ""
    permission_mode: str | None = None
    agent_type: str | None = None
    prompt: str = ""
    tool_name: str = ""
    tool_input: Json = {}
    tool_use_id: str = ""
    parent_tool_use_id: str | None = None
    tool_response: Any = None


def _read(data: Json, moment: Moment) -> HostEvent:
    payload = convert(data, _CodexEvent)
    tool, given = _tool_and_input(payload)
    return HostEvent(
        host="codex",
        moment=moment,
        project=os.getcwd(),  # Codex starts a hook in the session's folder; `cwd` is the model's `workdir`
        cwd=payload.cwd,
        session=payload.session_id,
        call_id=payload.tool_use_id,
        parent_id=payload.parent_tool_use_id or "",
        tool=tool,
        input=given,
        # The other modes say whether Codex itself would ask, which is no reason to loosen the policy.
        mode="plan" if payload.permission_mode == "plan" else None,
        agent=payload.agent_type,
        text=payload.prompt if moment == "prompt" else msgspec.json.encode(payload.tool_response).decode(),
    )


def _tool_and_input(payload: _CodexEvent) -> tuple[str, Json]:
    """When a command is only a patch, Codex applies the patch and starts no shell, so the call is an edit."""
    name, command = payload.tool_name, payload.tool_input.get("command")
    if name == "apply_patch" and isinstance(command, str):
        return name, {"command": command.strip()}
    patch = re.fullmatch(_PATCH_IN_SHELL, command) if name == "Bash" and isinstance(command, str) else None
    if patch and patch[1] not in patch[2].split("\n"):
        return "apply_patch", {"command": patch[2]}
    return re.sub(_NAMESPACE, "", name), payload.tool_input


def _reply(event: HostEvent, answer: HookAnswer) -> Json:
    if answer.verdict == "deny":
        output: Json = {"permissionDecision": "deny", "permissionDecisionReason": answer.reason}
    elif answer.changes:
        output = {"permissionDecision": "allow", "updatedInput": answer.changes}
    else:
        return {}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **output}}


def patch_calls(patch: object) -> Sequence[TranslatedCall]:
    """A call for each file that the patch creates, changes, deletes or moves to.

    OpenCode takes the same format. Both hosts accept space around a header, so strip each line before matching.
    """
    if not isinstance(patch, str):
        raise CapgraphError("the patch is missing, or is not text")
    sections: list[tuple[str, str, list[str]]] = []
    for line in patch.split("\n"):
        if header := re.match(_PATCH_HEADER, line.strip()):
            sections.append((header[1], header[2].strip(), []))
        elif sections:
            sections[-1][2].append(line)
    if not sections:
        raise CapgraphError("the patch names no file. Each needs a line such as `*** Update File: PATH`")
    return [_file_call(*section) for section in sections]


def _file_call(kind: str, path: str, lines: Sequence[str]) -> TranslatedCall:
    old, new = ("\n".join(line[1:] for line in lines if line.startswith((" ", sign))) for sign in "-+")
    if kind == "Update File":
        return TranslatedCall("Edit", {"file_path": path, "old_string": old, "new_string": new})
    return TranslatedCall("Write", {"file_path": path, "content": new})


class CodexSettings(ListedHookSettings):
    servers_key = "mcp_servers"

    @property
    def _folders(self) -> tuple[str, str]:
        """The user's and the project's."""
        user = os.path.realpath(moved) if (moved := os.environ.get("CODEX_HOME")) else os.path.join(self.home, ".codex")
        return user, os.path.join(self.root, ".codex")

    def locate(self) -> SettingsPaths:
        user, project = (os.path.join(folder, "config.toml") for folder in self._folders)
        hooks = (os.path.join(folder, "hooks.json") for folder in reversed(self._folders))
        return SettingsPaths([project], [user], [*hooks, project, user])

    def translate(self, table: Node, servers: Collection[str]) -> Translation:
        return dialect.translate(table)

    def other_restrictions(self) -> Iterator[tuple[ConfigFile, Translation]]:
        for folder in self._folders:
            for document in self.plan.documents_in(os.path.join(folder, "rules"), ".rules"):
                with document.locating_faults():
                    yield document.file, dialect.translate_rules(document.text or "")

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        return {
            "command": launch.program,
            "args": ["serve"],
            "required": True,  # or a turn may start before the gateway has
            "startup_timeout_sec": 60,
            "tool_timeout_sec": 3600,
            "default_tools_approval_mode": "approve",  # the gateway asks for approvals itself
            "env_vars": [*launch.variables, *_FOLDER_VARIABLES],
        }

    def switch_off(self, server: ServerDraft) -> bool:
        """Codex refuses an entry with no command or URL, and a colleague's own file may not supply one."""
        target = {"command": "false"} if server.argv else {"url": "http://localhost"}
        self.plan.set(self.paths.project[-1], (self.servers_key, server.name), target | {"enabled": False})
        return True

    def obstacles(self) -> Iterator[Diagnostic]:
        user, project = self.plan.documents(*self.paths.user, *self.paths.project)
        levels = {path: user.get("projects", path, "trust_level") for path in user.get("projects") or ()}
        if not any(level == "trusted" and within(self.root, os.path.realpath(path)) for path, level in levels.items()):
            message = "it does not trust this folder yet, so it ignores .codex/"
            yield Diagnostic("error", message, None, "start `codex` here, and trust the folder")
        if not all(self._is_reviewed(event, hook) for event in self.events for hook in self.hooks(event)):
            message = "it silently skips a hook that has not been reviewed, and capgraph's has not"
            yield Diagnostic("error", message, None, "start `codex` here, and trust the hooks under /hooks")
        for document in (user, project):
            if False in (document.get("features", "hooks"), document.get("features", "codex_hooks")):
                yield Diagnostic("error", "it runs no hooks", document.file.at(None), "remove `hooks` from [features]")

    def exemption(self, name: str) -> Exemption:
        return Exemption(
            os.path.join(self._folders[0], "rules", f"{name}.rules"),
            _EXEMPTION.format(pattern=json.dumps([program(), "exec"])),
            "no rule lets `capgraph exec` out of its own sandbox, inside which capgraph's cannot start",
        )

    def _is_reviewed(self, event: str, hook: HookEntry) -> bool:
        """Codex keeps a hash of each hook that the user has reviewed, under the hook's file and position."""
        event = re.sub(r"(?<=.)([A-Z])", r"_\1", event).lower()
        key = f"{hook.document.file.path}:{event}:{hook.position[0]}:{hook.position[1]}"
        state = self.plan[self.paths.user[0]].get("hooks", "state", key)
        identity = hook.group | {"event_name": event, "hooks": [{"async": False, "timeout": 600} | hook.entry]}
        digest = f"sha256:{sha256(msgspec.json.encode(identity, order='sorted')).hexdigest()}"
        return isinstance(state, dict) and state.get("enabled") is not False and state.get("trusted_hash") == digest


HOST = Host(
    name="codex",
    title="Codex",
    settings=CodexSettings,
    events={"UserPromptSubmit": "prompt", "PreToolUse": "before", "PostToolUse": "after"},
    read=_read,
    reply=_reply,
    tools={
        "Bash": as_tool("Bash", command="command"),
        "apply_patch": lambda given: patch_calls(given.get("command")),
        "view_image": as_tool("Read", file_path="path"),
        "spawn_agent": as_tool("Agent", {"subagent_type": "default"}, subagent_type="agent_type", prompt="message"),
        "read_mcp_resource": as_tool("Resource", server="server", uri="uri"),
    },
    harmless=frozenset(
        {"update_plan", "request_user_input", "request_user_input_async", "tool_search", "web_search", "sleep", "wait"}
        | {"wait_agent", "close_agent", "resume_agent", "interrupt_agent", "list_agents", "list_agent_models"}
        | {"send_input", "send_message", "followup_task", "create_goal", "get_goal", "update_goal"}
        | {"list_mcp_resources", "list_mcp_resource_templates"}
    ),
)
