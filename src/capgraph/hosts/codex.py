"""Codex CLI. It honours deny, and allow with a rewritten command. It runs a call that a hook asks about."""

import os
from typing import Any

from msgspec import Struct, convert, json

from capgraph.core.tools import Json
from capgraph.hosts.host import Answer, Event, Host, Moment, as_tool
from capgraph.hosts.patches import patch_calls


class _Payload(Struct):
    session_id: str = ""
    cwd: str = ""
    permission_mode: str | None = None
    agent_type: str | None = None
    prompt: str = ""
    tool_name: str = ""
    tool_input: Json = {}
    tool_use_id: str = ""
    tool_response: Any = None


def _read(data: Json, moment: Moment) -> Event:
    payload = convert(data, _Payload)
    return Event(
        host="codex",
        moment=moment,
        project=os.getcwd(),  # Codex starts a hook in the session's folder; `cwd` is the model's `workdir`
        cwd=payload.cwd,
        session=payload.session_id,
        call_id=payload.tool_use_id,
        tool=payload.tool_name,
        input=payload.tool_input,
        # Its other modes say whether Codex itself would ask, which is no reason to loosen the policy.
        mode="plan" if payload.permission_mode == "plan" else None,
        agent=payload.agent_type,
        text=payload.prompt if moment == "prompt" else json.encode(payload.tool_response).decode(),
    )


def _reply(event: Event, answer: Answer) -> Json:
    if answer.verdict == "deny":
        output: Json = {"permissionDecision": "deny", "permissionDecisionReason": answer.reason}
    elif answer.command is not None:
        output = {"permissionDecision": "allow", "updatedInput": {"command": answer.command}}
    else:
        return {}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **output}}


_AGENT_TOOLS = ("wait_agent", "close_agent", "resume_agent", "send_input", "send_message", "list_agents")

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
        {"update_plan", "request_user_input", "tool_search", "web_search", "list_agent_models"}
        | {"list_mcp_resources", "list_mcp_resource_templates"}
        # An event joins a tool's namespace to its name with nothing between.
        | {namespace + name for namespace in ("", "multi_agent_v1") for name in _AGENT_TOOLS}
        | {namespace + name for namespace in ("", "goals") for name in ("create_goal", "get_goal", "update_goal")}
    ),
)
