"""Codex CLI. It honours deny, and allow with a rewritten command. It runs a call that a hook asks about."""

import os
import re
from typing import Any

from msgspec import Struct, convert, json

from capgraph.core.tools import Json
from capgraph.hosts.host import HookAnswer, Host, HostEvent, Moment, as_tool
from capgraph.hosts.patches import patch_calls

_NAMESPACE = "^(multi_agent_v1|collaboration|goals|clock)"
"""An event joins a tool's namespace to its name with nothing between."""
_PATCH_IN_SHELL = r"(?s)apply_patch <<'(\w+)'\n(\*\*\* Begin Patch\n.*\n\*\*\* End Patch)\n\1\s*"


class _Payload(Struct):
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
    payload = convert(data, _Payload)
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
        # Its other modes say whether Codex itself would ask, which is no reason to loosen the policy.
        mode="plan" if payload.permission_mode == "plan" else None,
        agent=payload.agent_type,
        text=payload.prompt if moment == "prompt" else json.encode(payload.tool_response).decode(),
    )


def _tool_and_input(payload: _Payload) -> tuple[str, Json]:
    """Codex applies a patch that is sent as a command itself, and starts no shell, so that is an edit too."""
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


HOST = Host(
    name="codex",
    title="Codex",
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
