"""Running command hooks, and reading what they say."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import Collection
from typing import Any

from msgspec import DecodeError, Struct, field, json
from msgspec.structs import replace

from capgraph.core.encoding import decode
from capgraph.core.rules import Verdict
from capgraph.core.settings import Hook
from capgraph.core.tools import Json, ToolInfo
from capgraph.executor.context import CallContext
from capgraph.executor.hook_matching import is_held, may_allow, triggers
from capgraph.system.processes import spawn

_MOST_OUTPUT = 16 * 2**20
_LONGEST_REASON = 4_000
_VERDICTS: dict[str, Verdict] = {
    "allow": "allow",
    "approve": "allow",
    "ask": "ask",
    "defer": "ask",
    "deny": "deny",
    "block": "deny",
}


class HookReply(Struct, frozen=True):
    """What one hook had to say."""

    hook: Hook
    verdict: Verdict | None = None
    reason: str = ""
    rewrite: Json | None = None
    context: str = ""
    """For the model."""
    notice: str = ""
    """For the user."""
    output: Any = None
    """In place of the tool's."""
    stop: str | None = None
    """Why the agent must stop altogether."""
    fault: str | None = None
    """The hook crashed, timed out or printed nonsense. What follows depends on the event."""

    @property
    def name(self) -> str:
        return f"a {self.hook.event} hook" + (f" ({self.hook.source})" if self.hook.source else "")


class _Permission(Struct, rename="camel"):
    behavior: str | None = None
    updated_input: Json | None = None
    message: str | None = None
    interrupt: bool = False


class _Specific(Struct, rename="camel"):
    permission_decision: str | None = None
    permission_decision_reason: str | None = None
    updated_input: Json | None = None
    additional_context: str | None = None
    updated_tool_output: Any = None
    updated_mcp_tool_output: Any = field(default=None, name="updatedMCPToolOutput")
    decision: _Permission | None = None


class _Output(Struct, rename="camel"):
    goes_on: bool | None = field(default=None, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    decision: str | None = None
    reason: str | None = None
    hook_specific_output: _Specific | None = None


async def run_hooks(
    event: str, context: CallContext, session_id: str, extra: Json | None = None, *, skip: Collection[Hook] = ()
) -> list[HookReply]:
    """Run the event's hooks side by side. One that several files list runs once."""
    caller, tool, call = context.caller, context.tool.info, context.prepared
    fired = [each for each in caller.hooks if each.event == event and triggers(each, call, caller.context)]
    hooks = {hook.command: hook for hook in fired if not is_held(hook)}
    for hook in skip:
        hooks.pop(hook.command, None)
    if not hooks:
        return []
    payload = {
        "host": "capgraph",
        "session_id": session_id,
        "transcript_path": caller.transcript_path or "",
        "cwd": context.cwd,
        "permission_mode": context.launch.mode,
        "hook_event_name": event,
        "tool_name": tool.name,
        "tool_input": context.arguments,
        **({} if event == "PermissionRequest" else {"tool_use_id": context.call_id}),
        **(
            {}
            if context.launch.role == "main"
            else {"agent_id": caller.id, "agent_type": caller.context.definition.name}
        ),
        **(extra or {}),
    }
    async with asyncio.TaskGroup() as group:
        stdin = json.encode(payload)
        runs = [group.create_task(_run(hook, stdin, context.workspace.root, tool)) for hook in hooks.values()]

    def counted(reply: HookReply) -> HookReply:
        same = (hook for hook in fired if hook.command == reply.hook.command)
        is_beyond = reply.verdict == "allow" and not any(may_allow(hook, call, caller.context) for hook in same)
        return replace(reply, verdict=None) if is_beyond else reply

    return [counted(run.result()) for run in runs]


async def _run(hook: Hook, payload: bytes, root: str, tool: ToolInfo) -> HookReply:
    shell = ["cmd", "/c"] if sys.platform == "win32" else [shutil.which("bash") or "/bin/sh", "-c"]
    env = {**os.environ, "CLAUDE_PROJECT_DIR": root, "CAPGRAPH_PROJECT_DIR": root}
    try:
        # Files, not pipes: a hook need not read its input, and a child that it leaves behind holds nothing up.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            stdin.write(payload)
            stdin.seek(0)
            async with (
                spawn([*shell, hook.command], cwd=root, env=env, stdin=stdin, stdout=out, stderr=err) as process,
                asyncio.timeout(hook.timeout),
            ):
                status = await process.wait()
            out.seek(0)
            err.seek(0)
            stdout, stderr = out.read(_MOST_OUTPUT), err.read(_LONGEST_REASON)
    except TimeoutError:
        return HookReply(hook, fault=f"timed out after {hook.timeout:g} s")
    except (OSError, ValueError) as error:
        return HookReply(hook, fault=f"could not start: {error}")
    return _read(hook, tool, status, decode(stdout).strip(), decode(stderr).strip())


def _read(hook: Hook, tool: ToolInfo, status: int, stdout: str, stderr: str) -> HookReply:
    if status == 2 and hook.event != "PermissionRequest":
        return HookReply(hook, "deny", stderr)
    reply = _parse(hook, tool, stdout) if stdout.startswith("{") else _after_chatter(hook, tool, stdout)
    if status and reply.verdict != "deny":
        return HookReply(hook, fault=f"exited with status {status}" + (f": {stderr}" if stderr else ""))
    return reply


def _after_chatter(hook: Hook, tool: ToolInfo, stdout: str) -> HookReply:
    """A line of logging ahead of the answer must not undo an objection or a redaction. Nothing else counts."""
    reply = _parse(hook, tool, stdout[stdout.rfind("\n{") + 1 :])
    objects = reply.verdict in ("deny", "ask")
    kept = HookReply(hook, reply.verdict, reply.reason, stop=reply.stop) if objects else HookReply(hook)
    return replace(kept, output=reply.output)


def _parse(hook: Hook, tool: ToolInfo, stdout: str) -> HookReply:
    try:
        output = json.decode(stdout, type=_Output)
    except (DecodeError, RecursionError) as error:
        return HookReply(hook, fault=f"printed an answer that cannot be read: {error}")
    specific = output.hook_specific_output or _Specific()
    permission = specific.decision or _Permission()
    word = specific.permission_decision or permission.behavior or output.decision
    if word and word not in _VERDICTS:
        return HookReply(hook, fault=f"gave the unknown decision {word!r}")
    reason = specific.permission_decision_reason or permission.message or output.reason or output.stop_reason or ""
    stops = output.goes_on is False or (permission.interrupt and word == "deny")
    older = specific.updated_mcp_tool_output if tool.server else None
    return HookReply(
        hook,
        "deny" if stops or output.decision == "block" else _VERDICTS.get(word or ""),
        reason,
        permission.updated_input if specific.updated_input is None else specific.updated_input,
        specific.additional_context or "",
        output.system_message or "",
        older if specific.updated_tool_output is None else specific.updated_tool_output,
        (output.stop_reason or reason or "it gave no reason") if stops else None,
    )
