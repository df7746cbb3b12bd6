"""OpenCode. It has plugins in place of hooks, so `install` writes one that sends OpenCode's events to the hook.

A plugin can refuse a call, or change its input or its result. It cannot ask.
"""

import os
import re
from collections.abc import Collection, Iterator

from msgspec import Struct, convert, json

from capgraph.config.dialects import opencode as dialect
from capgraph.config.dialects.translation import Translation
from capgraph.config.mcp_files import GATEWAY, ServerDraft
from capgraph.config.syntax.nodes import Node
from capgraph.core.tools import Json
from capgraph.hosts.codex import patch_calls
from capgraph.hosts.host import HookAnswer, Host, HostEvent, Moment, SearchMatches, as_tool, path_lines, working_folder
from capgraph.hosts.settings import Fault, HostSettings, LaunchCommand, SettingsPaths

_PLUGIN = """\
// Written by `capgraph install`. It puts every tool call to capgraph's policy; if that fails, the call is refused.
import { execFile } from "node:child_process"

const [program, ...options] = COMMAND

export const Capgraph = async ({ directory, client }) => {
  const agents = new Map(), parents = new Map()
  let servers = []
  const root = (session) => (parents.has(session) ? root(parents.get(session)) : session)

  const send = (hook_event_name, { sessionID, callID, tool }, fields) =>
    new Promise((resolve, reject) => {
      const done = (error, stdout, stderr) =>
        error ? reject(new Error(`capgraph: ${stderr.trim() || error.message}`)) : resolve(stdout)
      const hook = execFile(program, options, { cwd: directory, maxBuffer: Infinity, timeout: 60000 }, done)
      const about = { directory, servers, session_id: root(sessionID), agent: agents.get(sessionID), call_id: callID }
      hook.stdin.on("error", () => {}) // `done` reports a hook that ended early
      hook.stdin.end(JSON.stringify({ hook_event_name, tool_name: tool, ...about, ...fields }))
    }).then(JSON.parse)

  return {
    config: async (config) => {
      servers = Object.keys(config.mcp ?? {})
    },
    event: async ({ event: { properties } }) => {
      if (properties?.info?.id?.startsWith("ses") && properties.info.parentID)
        parents.set(properties.info.id, properties.info.parentID)
    },
    "chat.message": async (input, { message, parts }) => {
      agents.set(input.sessionID, message.agent)
      const typed = parts.filter((part) => part.type === "text" && !part.synthetic).map((part) => part.text)
      if (!parents.has(input.sessionID)) await send("chat.message", input, { text: typed.join("\\n") })
    },
    "tool.execute.before": async (input, output) => {
      const { decision, reason, changes } = await send("tool.execute.before", input, { tool_input: output.args })
      if (decision === "deny") {
        // The screen shows a refused call without its reason, and so without the id of its approval.
        client.tui.showToast({ body: { message: reason, variant: "warning", duration: 20000 } }).catch(() => {})
        throw new Error(reason)
      }
      Object.assign(output.args, changes)
    },
    "tool.execute.after": async (input, output) => {
      const text = output?.output ?? JSON.stringify(output?.content ?? "")
      const { result } = await send("tool.execute.after", input, { tool_input: input.args, text })
      if (result) output.output = result
    },
  }
}
"""


class _OpenCodeEvent(Struct):
    directory: str = "."
    servers: tuple[str, ...] = ()
    session_id: str = ""
    agent: str | None = None
    call_id: str = ""
    tool_name: str = ""
    tool_input: Json = {}
    text: str = ""


def _read(data: Json, moment: Moment) -> HostEvent:
    payload = convert(data, _OpenCodeEvent)
    server, tool = _server_and_tool(payload)
    stored = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return HostEvent(
        host="opencode",
        moment=moment,
        project=payload.directory,
        cwd=working_folder(payload.directory, payload.tool_input.get("workdir") if tool == "bash" else None),
        session=payload.session_id,
        call_id=payload.call_id,
        tool=tool,
        input=payload.tool_input,
        server=server,
        agent=payload.agent,
        scratch=(os.path.join(stored, "opencode/tool-output"),),
        text=payload.text,
    )


def _server_and_tool(payload: _OpenCodeEvent) -> tuple[str | None, str]:
    """An MCP tool is named `SERVER_TOOL`, and either part may hold a `_`, so the longest server that fits is taken."""
    name = payload.tool_name
    fitting = [server for server in payload.servers if name.startswith(re.sub(r"[^\w-]", "_", server) + "_")]
    if not fitting or name in HOST.tools:
        return None, name
    server = max(fitting, key=len)
    return server, f"mcp__{server}__{name[len(server) + 1 :]}"


def _reply(event: HostEvent, answer: HookAnswer) -> Json:
    fields = {"decision": answer.verdict, "reason": answer.reason, "changes": answer.changes, "result": answer.result}
    return {name: value for name, value in fields.items() if value}


def _split_grep(result: str) -> SearchMatches:
    return [(found[1], found[0]) for found in re.finditer(r"^(\S.*):(?:\n+  Line \d+: .*)+", result, re.MULTILINE)]


class OpenCodeSettings(HostSettings):
    servers_key = "mcp"

    def locate(self) -> SettingsPaths:
        names = ("opencode.json", "opencode.jsonc")
        project = [os.path.join(self.root, folder, name) for folder in ("", ".opencode") for name in names]
        user = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.join(self.home, ".config"), "opencode")
        named = [os.path.abspath(path)] if (path := os.environ.get("OPENCODE_CONFIG")) else []
        return SettingsPaths(
            project=list(filter(os.path.lexists, project)) or project[:1],
            user=[*(os.path.join(user, name) for name in ("config.json", *names)), *named],
            hooks=[os.path.join(self.root, ".opencode", "plugins", "capgraph.js")],
        )

    def translate(self, table: Node, servers: Collection[str]) -> Translation:
        return dialect.translate(table, servers)

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        return {"type": "local", "command": [launch.program, "serve"], "timeout": 600_000}

    def switch_off(self, server: ServerDraft) -> bool:
        self.plan.set(self.paths.project[-1], (self.servers_key, server.name), {"enabled": False})
        return True

    @property
    def has_hook(self) -> bool:
        return self.plan[self.paths.hooks[0]].text is not None

    def hook_faults(self) -> Iterator[Fault]:
        plugin = self.plan[self.paths.hooks[0]]
        written = re.search(r'= \[("(?:[^"\\]|\\.)*")', plugin.text or "")
        if plugin.text is None:
            yield "the hook is missing", None
        elif not written or plugin.text != _plugin(program := json.decode(written[1])):
            yield "the hook's plugin was edited, or is of another release", plugin.file.at(None)
        elif fault := self.not_on_path(program):
            yield f"the hook cannot work: {fault}", plugin.file.at(None)

    def install(self, launch: LaunchCommand) -> None:
        if any(self.hook_faults()):
            self.plan.put(self.paths.hooks[0], _plugin(launch.program))
        super().install(launch)
        # The gateway asks for approvals itself, so a catch-all must not ask about its tools too, or hide them.
        path, documents = self.paths.project[-1], self.plan.documents(*self.paths.user, *self.paths.project)
        if any((each.get("permission", "*") or each.get("permission")) in ("ask", "deny") for each in documents):
            if isinstance(for_all := self.plan[path].get("permission"), str):
                self.plan.set(path, ("permission",), {"*": for_all})
            self.plan.set(path, ("permission", f"{GATEWAY}_*"), "allow")

    def uninstall(self) -> None:
        super().uninstall()
        self.plan.put(self.paths.hooks[0], None)


def _plugin(program: str) -> str:
    return _PLUGIN.replace("COMMAND", json.encode([program, "hook", "--host", "opencode"]).decode())


HOST = Host(
    name="opencode",
    title="OpenCode",
    settings=OpenCodeSettings,
    events={"chat.message": "prompt", "tool.execute.before": "before", "tool.execute.after": "after"},
    read=_read,
    reply=_reply,
    tools={
        "bash": as_tool("Bash", command="command"),
        "read": as_tool("Read", file_path="filePath"),
        "lsp": as_tool("Read", file_path="filePath"),
        "write": as_tool("Write", file_path="filePath", content="content"),
        "edit": as_tool("Edit", file_path="filePath", old_string="oldString", new_string="newString"),
        "apply_patch": lambda given: patch_calls(given.get("patchText")),
        "list": as_tool("Glob", {"pattern": "*"}, path="path"),
        "glob": as_tool("Glob", pattern="pattern", path="path"),
        "grep": as_tool("Grep", pattern="pattern", path="path"),
        "webfetch": as_tool("WebFetch", url="url"),
        "websearch": as_tool("WebSearch", query="query"),
        "skill": as_tool("Skill", skill="name"),
        "task": as_tool("Agent", subagent_type="subagent_type", prompt="prompt", description="description"),
        "read_mcp_resource": as_tool("Resource", server="server", uri="uri"),
    },
    harmless=frozenset(
        {"todowrite", "todoread", "question", "plan_enter", "plan_exit", "invalid"}
        | {"list_mcp_resources", "list_mcp_resource_templates"}
    ),
    result_splitters={"grep": _split_grep, "glob": path_lines},
)
