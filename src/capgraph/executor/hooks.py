"""Command hooks: which ones a call sets off, running them, and reading what they say."""

import asyncio
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from msgspec import DecodeError, Struct, field, json
from msgspec.structs import replace

from capgraph.core.actions import Sandboxed
from capgraph.core.calls import PreparedCall
from capgraph.core.encoding import decode
from capgraph.core.messages import Text, ToolResult
from capgraph.core.rules import Rule, Verdict
from capgraph.core.settings import Hook
from capgraph.core.tools import Json, ToolInfo
from capgraph.executor.context import CallContext
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.policy import Policy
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
    server_output: Any = None
    """The same under its older name, which counts only for a server's tool."""
    fault: str | None = None
    """It crashed, timed out or made no sense. Each event has its own answer to that."""

    @property
    def name(self) -> str:
        return f"a {self.hook.event} hook" + (f" ({self.hook.source})" if self.hook.source else "")

    def applied_to(self, result: ToolResult, tool: ToolInfo) -> ToolResult:
        """The result with this hook's output in place of all that the tool gave, if the hook has one."""
        output = self.server_output if self.output is None and tool.server else self.output
        if output is None:
            return result
        match {"content": output} if isinstance(output, list) else output:
            case {"content": [{"type": str()}, *_]} as given if tool.server:
                from capgraph.mcp.definitions import read_result

                read = read_result(given)
                return replace(result, content=read.content, structured=read.structured)
        text = output if isinstance(output, str) else json.encode(output).decode()
        # The hook was shown the structured result, so an object is its edit of that.
        edited = isinstance(output, dict) and result.structured is not None
        return replace(result, content=(Text(text),), structured=output if edited else None)


class _Permission(Struct, rename="camel"):
    behavior: str | None = None
    updated_input: Json | None = None
    message: str | None = None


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
    caller, tool = context.caller, context.tool.info
    hooks = {hook.command: hook for hook in caller.hooks if hook.event == event and _applies(hook, context)}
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
        runs = [group.create_task(_run(hook, stdin, context.workspace.root)) for hook in hooks.values()]
    return [run.result() for run in runs]


def _applies(hook: Hook, context: CallContext) -> bool:
    tool = context.tool.info
    if not any(_matches(hook.matcher.strip(), name) for name in _names(tool)):
        return False
    if hook.condition is None:
        return True
    # Read as an ask rule is, so that `git -C lib push` sets off a guard on `Bash(git push *)`.
    policy, workspace = _asking(hook.condition), context.workspace
    actions = [action for action in context.actions if not isinstance(action, Sandboxed)]
    verdict = decide(PreparedCall(tool, context.arguments, actions), AgentContext(policy=policy, workspace=workspace))
    return verdict.verdict == "deny" or any(reason.rule for reason in verdict.reasons)


@lru_cache(maxsize=256)
def _asking(rule: Rule) -> Policy:
    return Policy(ask=[rule])


def _names(tool: ToolInfo) -> list[str]:
    if tool.server:
        return [tool.name, f"mcp__{tool.server}__{tool.raw_name or tool.name}"]
    return [tool.name, "Task"] if tool.name == "Agent" else [tool.name]


def _matches(matcher: str, name: str) -> bool:
    if matcher in ("", "*"):
        return True
    if re.fullmatch(r"[\w|,\s-]+", matcher):
        return name in re.split(r"\s*[|,]\s*", matcher)
    try:
        return re.search(matcher, name) is not None
    except re.error:
        return True  # a guard with a broken matcher must not be a guard that never runs


async def _run(hook: Hook, payload: bytes, root: str) -> HookReply:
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
    return _read(hook, status, decode(stdout).strip(), decode(stderr).strip())


def _read(hook: Hook, status: int, stdout: str, stderr: str) -> HookReply:
    if status == 2 and hook.event != "PermissionRequest":
        return HookReply(hook, "deny", stderr)
    reply = _parse(hook, stdout) if stdout.startswith("{") else _after_chatter(hook, stdout)
    if status and reply.verdict != "deny":
        return HookReply(hook, fault=f"exited with status {status}" + (f": {stderr}" if stderr else ""))
    return reply


def _after_chatter(hook: Hook, stdout: str) -> HookReply:
    """A line of logging ahead of a guard's answer must not silence its objection. Nothing else there counts."""
    reply = _parse(hook, stdout[stdout.rfind("\n{") + 1 :])
    return HookReply(hook, reply.verdict, reply.reason) if reply.verdict in ("deny", "ask") else HookReply(hook)


def _parse(hook: Hook, stdout: str) -> HookReply:
    try:
        output = json.decode(stdout, type=_Output)
    except (DecodeError, RecursionError) as error:
        return HookReply(hook, fault=f"printed an answer that cannot be read: {error}")
    specific = output.hook_specific_output or _Specific()
    permission = specific.decision or _Permission()
    word = specific.permission_decision or permission.behavior or output.decision
    if word and word not in _VERDICTS:
        return HookReply(hook, fault=f"gave the unknown decision {word!r}")
    stops = output.goes_on is False or output.decision == "block"
    return HookReply(
        hook,
        "deny" if stops else _VERDICTS.get(word or ""),
        specific.permission_decision_reason or permission.message or output.reason or output.stop_reason or "",
        permission.updated_input if specific.updated_input is None else specific.updated_input,
        specific.additional_context or "",
        output.system_message or "",
        specific.updated_tool_output,
        specific.updated_mcp_tool_output,
    )
