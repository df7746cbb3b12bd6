"""Command hooks, as Claude Code defines them: running them around a call, and acting on what they say."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Collection, Sequence
from typing import Any

from msgspec import DecodeError, Struct, field, json
from msgspec.structs import replace

from capgraph.core.encoding import decode
from capgraph.core.messages import ToolResult
from capgraph.core.ports import ToolError
from capgraph.core.rules import Reason, Rule, Verdict
from capgraph.core.settings import Hook
from capgraph.core.tools import Json, ToolInfo
from capgraph.core.workspace import Workspace
from capgraph.executor.context import CallContext
from capgraph.executor.hook_matching import hooks_of, is_guard, is_held, may_allow, triggers
from capgraph.executor.hook_results import as_response, with_output
from capgraph.executor.prepare import prepare_input
from capgraph.system.processes import spawn
from capgraph.system.programs import find_program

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
    """Replaces the tool's result."""
    stop: str | None = None
    """Why the agent must stop altogether."""
    fault: str | None = None
    """The hook crashed, timed out or printed nonsense. PreToolUse then denies, and PostToolUse may withhold."""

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


async def before_call(context: CallContext) -> None:
    """Run the PreToolUse hooks, and add their verdicts and rewrites to `context.prepared`.

    After a rewrite, every other hook sees the new input. Each hook may rewrite only once, so the loop ends.
    """
    rewriters: list[Hook] = []
    while True:
        replies = await _run_hooks("PreToolUse", context, skip=rewriters[-1:])
        rewriter = next((reply for reply in replies if _rewrites(reply, context) and reply.hook not in rewriters), None)
        if rewriter is None or any(reply.fault or reply.verdict == "deny" for reply in replies):
            break
        rewriters.append(rewriter.hook)
        _rewrite(rewriter, context)
    for reply in replies:
        # Ignore a hook's allow if we discarded its rewrite: it approved different arguments.
        if reply.verdict != "allow" or not _rewrites(reply, context):
            _add_verdict(reply, context)


async def before_asking(context: CallContext, suggested: Sequence[Rule]) -> None:
    """Run the PermissionRequest hooks, which may answer in the user's place. If none does, the question stands."""
    rules = [{"toolName": rule.tool, "ruleContent": rule.argument} for rule in suggested]
    update = {"type": "addRules", "behavior": "allow", "destination": "localSettings", "rules": rules}
    replies = await _run_hooks("PermissionRequest", context, {"permission_suggestions": [update] if rules else []})
    answers = [reply for reply in replies if reply.verdict in ("allow", "deny")]
    for reply in answers:
        _add_verdict(reply, context)
    rewriter = next((reply for reply in answers if _rewrites(reply, context)), None)
    if rewriter and all(reply.verdict == "allow" for reply in answers):
        _rewrite(rewriter, context)
        await before_call(context)


async def after_call(context: CallContext, result: ToolResult, seconds: float) -> ToolResult:
    """Run the PostToolUse hooks. The call has happened, so a hook that blocks only adds a note.

    A guard that fails may have meant to redact the result, which is therefore withheld.
    """
    tool = context.tool.info
    report = {"tool_response": as_response(result, tool, context.arguments), "duration_ms": int(seconds * 1e3)}
    replies = await _run_hooks("PostToolUse", context, report)
    for reply in replies:
        if reply.output is not None:
            result = with_output(result, tool, reply.output)
        if reply.verdict == "deny":
            context.notes.append(f"Feedback from {reply.name}: {reply.reason}")
        elif reply.fault:
            context.notes.append(f"This result was not checked: {reply.name} {reply.fault.partition(':')[0]}.")
    if any(reply.fault and is_guard(reply.hook, tool) for reply in replies):
        return with_output(result, tool, "The call ran, but its output is withheld until the user mends the hook.")
    return result


def _rewrites(reply: HookReply, context: CallContext) -> bool:
    return reply.rewrite is not None and reply.rewrite != context.arguments


def _rewrite(rewriter: HookReply, context: CallContext) -> None:
    """Objections to the old input still stand, but an allow of the old input does not."""
    try:
        rewritten = prepare_input(context.tool, rewriter.rewrite or {}, context.caller.view(context.graph))
    except ToolError as error:
        raise ToolError(f"The input was rewritten by {rewriter.name}. {error}") from None
    context.prepared = replace(rewritten, objections=(*context.prepared.objections, *rewritten.objections))
    _add_verdict(rewriter, context)


def _add_verdict(reply: HookReply, context: CallContext) -> None:
    prepared = context.prepared
    name, because = prepared.tool.name, f": {reply.reason}" if reply.reason else ""
    if reply.fault:
        objection = Reason(name, "deny", f"{reply.name} {reply.fault}")
    elif reply.verdict == "deny":
        objection = Reason(name, "deny", f"blocked by {reply.name}{because}")
    elif reply.verdict == "ask":
        objection = Reason(name, "ask", f"{reply.name} asks first{because}", mandatory=True)
    else:
        context.prepared = replace(prepared, allowed_by=reply.name if reply.verdict else prepared.allowed_by)
        return
    context.prepared = replace(prepared, objections=(*prepared.objections, objection))


async def _run_hooks(
    event: str, context: CallContext, extra: Json | None = None, *, skip: Collection[Hook] = ()
) -> list[HookReply]:
    """Run the event's hooks side by side, and pass on their messages. A command that several files list runs once."""
    agent, call = context.caller.context, context.prepared
    triggered = [hook for hook in hooks_of(agent) if hook.event == event and triggers(hook, call, agent)]
    skipped = {hook.command for hook in skip}
    hooks = {hook.command: hook for hook in triggered if hook.command not in skipped and not is_held(hook)}
    if not hooks:
        return []
    stdin = json.encode(_payload(event, context) | (extra or {}))
    async with asyncio.TaskGroup() as group:
        runs = [group.create_task(_run(hook, stdin, agent.workspace, call.tool)) for hook in hooks.values()]
    replies = []
    for reply in (run.result() for run in runs):
        entries = (hook for hook in triggered if hook.command == reply.hook.command)
        oversteps = reply.verdict == "allow" and not any(may_allow(hook, call, agent) for hook in entries)
        replies.append(replace(reply, verdict=None) if oversteps else reply)
        if reply.context and reply.context not in context.notes:
            context.notes.append(reply.context)
        if reply.notice:
            context.warn(reply.notice)
        if reply.fault:
            context.warn(f"{reply.name} {reply.fault}")
        if reply.stop:
            context.stop = f"Stopped by {reply.name}: {reply.stop}"
    return replies


def _payload(event: str, context: CallContext) -> Json:
    caller, agent = context.caller, context.caller.context
    payload = {
        "host": "capgraph",
        "session_id": caller.runtime.id,
        "transcript_path": caller.transcript_path or "",
        "cwd": agent.cwd,
        "permission_mode": agent.mode,
        "hook_event_name": event,
        "tool_name": context.tool.info.name,
        "tool_input": context.arguments,
    }
    if event != "PermissionRequest":
        payload["tool_use_id"] = context.call_id
    if agent.role != "main":
        payload |= {"agent_id": caller.id, "agent_type": agent.definition.name}
    return payload


async def _run(hook: Hook, payload: bytes, workspace: Workspace, tool: ToolInfo) -> HookReply:
    # A hook runs outside the sandbox, so its shell must not be one that a sandboxed command could have written.
    bash, root = find_program("bash", outside=workspace.folders), workspace.root
    shell = ["cmd", "/c"] if sys.platform == "win32" else [bash or "/bin/sh", "-c"]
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
    return _reply_of(hook, tool, status, decode(stdout).strip(), decode(stderr).strip())


def _reply_of(hook: Hook, tool: ToolInfo, status: int, stdout: str, stderr: str) -> HookReply:
    if status == 2 and hook.event != "PermissionRequest":
        return HookReply(hook, "deny", stderr)
    reply = _parse(hook, tool, stdout) if stdout.startswith("{") else _parse_last_answer(hook, tool, stdout)
    if status and reply.verdict != "deny":
        return HookReply(hook, fault=f"exited with status {status}" + (f": {stderr}" if stderr else ""))
    return reply


def _parse_last_answer(hook: Hook, tool: ToolInfo, stdout: str) -> HookReply:
    """Parse the JSON that follows stray logging. Keep only an objection or a redaction, which must never be lost."""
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
    mcp_output = specific.updated_mcp_tool_output if tool.server else None
    return HookReply(
        hook,
        "deny" if stops or output.decision == "block" else _VERDICTS.get(word or ""),
        reason,
        permission.updated_input if specific.updated_input is None else specific.updated_input,
        specific.additional_context or "",
        output.system_message or "",
        mcp_output if specific.updated_tool_output is None else specific.updated_tool_output,
        (output.stop_reason or reason or "it gave no reason") if stops else None,
    )
