"""Claude Code. It honours allow, deny and ask, but turns an ask into a refusal when nobody attends the session."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, ValidationError, convert, json

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.encoding import decode_document
from capgraph.core.rules import MODES, Mode
from capgraph.core.tools import Json
from capgraph.hosts.host import (
    HookAnswer,
    Host,
    HostEvent,
    Matches,
    Moment,
    OwnSandbox,
    TranslatedCall,
    as_tool,
    program,
    unchanged,
)

_MOST_SKIPPED = 1000
_MODES: Mapping[str, Mode] = {**{mode: mode for mode in MODES}, "manual": "default", "auto": "default"}


class _Server(Struct):
    name: str | None = None


class _Payload(Struct):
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
    mcp_server: _Server | None = None


def _read(data: Json, moment: Moment) -> HostEvent:
    payload = convert(data, _Payload)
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


def _scratch(payload: _Payload) -> tuple[str, ...]:
    """Plans, memory, long results and background output. The transcript is in `~/.claude/projects/X`."""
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


class _Sandbox(Struct):
    enabled: bool | None = None
    excludedCommands: tuple[str, ...] = ()


class _Settings(Struct):
    sandbox: _Sandbox | None = None


def _own_sandbox(event: HostEvent) -> OwnSandbox:
    user = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
    own = os.path.join(event.project, ".claude")
    is_on, excluded = False, list[str]()
    for path in (f"{user}/settings.json", f"{own}/settings.json", f"{own}/settings.local.json"):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            if sandbox := json.decode(decode_document(file.read()), type=_Settings).sandbox:
                is_on = is_on if sandbox.enabled is None else sandbox.enabled
                excluded += sandbox.excludedCommands
    if not is_on:
        return "off"
    return "exempts exec" if any(pattern.startswith(f"{program()} exec") for pattern in excluded) else "holds exec"


def _skipping(given: Json, paths: Sequence[str]) -> Json:
    """Its `glob` is a list for ripgrep, split at spaces and commas, in which the last that matches decides."""
    if len(paths) > _MOST_SKIPPED:
        raise CapgraphError(
            f"this folder holds over {_MOST_SKIPPED} files that the policy withholds. Search a smaller one"
        )
    globs = ("!**/" + re.sub(rb"[^\w./-]", b"?", os.fsencode(path)).decode() for path in paths)
    return {"glob": " ".join([given.get("glob") or "", *globs]).strip()} if paths else {}


class _Listing(Struct):
    filenames: list[str]


def _listed(result: str) -> Matches:
    """Glob's paths start at the host's own folder, whichever was searched."""
    try:
        return [(os.path.abspath(path), path) for path in json.decode(result, type=_Listing).filenames]
    except ValidationError as error:
        raise CapgraphError(f"Glob's result cannot be checked for files that the policy withholds: {error}") from None


def _monitor(given: Json) -> Sequence[TranslatedCall]:
    """It watches either a command or a WebSocket."""
    return [TranslatedCall("Bash", {"command": given["command"]})] if "command" in given and not given.get("ws") else []


HOST = Host(
    name="claude",
    title="Claude Code",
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
    matches={"Glob": _listed},
    skipping=_skipping,
    takes_paths=True,
    own_sandbox=_own_sandbox,
)
