"""Gemini CLI. It honours deny and a rewritten command.

An ask hangs a headless run, and an event does not say whether the run is headless, so the hook never asks there.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import Struct, convert, json

from capgraph.config.dialects import gemini as dialect
from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.mcp_files import GATEWAY, ServerDraft
from capgraph.config.syntax.nodes import Node
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.core.paths import within
from capgraph.core.tools import Json
from capgraph.hosts.host import (
    HookAnswer,
    Host,
    HostEvent,
    Moment,
    SearchMatches,
    TranslatedCall,
    as_tool,
    path_lines,
    program,
    working_folder,
)
from capgraph.hosts.settings import Exemption, Fault, LaunchCommand, ListedHookSettings, SettingsPaths

_SHELL, _RESOURCE = "run_shell_command", "read_mcp_resource"
_SEARCH = as_tool("Grep", pattern="pattern", path="dir_path")
_EXEMPTION = """\
# Written by `capgraph install`. Such a command runs only what the hook has allowed, and runs it confined.
[[rule]]
toolName = "run_shell_command"
commandPrefix = {prefix}
decision = "allow"
priority = 100
"""


class _McpContext(Struct):
    server_name: str
    tool_name: str


class _ToolResponse(Struct):
    llmContent: Any = ""
    error: Any = None


class _GeminiEvent(Struct):
    session_id: str = ""
    transcript_path: str | None = None
    cwd: str = "."
    prompt: str = ""
    tool_name: str = ""
    tool_input: Json = {}
    tool_response: _ToolResponse | None = None
    mcp_context: _McpContext | None = None


def _read(data: Json, moment: Moment) -> HostEvent:
    payload = convert(data, _GeminiEvent)
    mcp, response = payload.mcp_context, payload.tool_response or _ToolResponse(payload.prompt)
    content = response.llmContent
    if moment == "before" and payload.tool_name in HOST.tools:
        _require_literal_path(payload)
    return HostEvent(
        host="gemini",
        moment=moment,
        project=os.environ.get("GEMINI_PROJECT_DIR") or payload.cwd,
        cwd=working_folder(payload.cwd, payload.tool_input.get("dir_path") if payload.tool_name == _SHELL else None),
        session=payload.session_id,
        tool=f"mcp__{mcp.server_name}__{mcp.tool_name}" if mcp else payload.tool_name,
        input=_resource(payload.tool_input) if payload.tool_name == _RESOURCE else payload.tool_input,
        server=mcp.server_name if mcp else None,
        scratch=_scratch(payload),
        text=content if isinstance(content, str) else json.encode(content).decode(),
        failed=bool(response.error),
    )


def _require_literal_path(payload: _GeminiEvent) -> None:
    """Gemini CLI decodes `%2E`, drops a leading `@`, and searches the project for a file to edit that is not there.

    In each case it would open a different file from the file that was judged, so refuse such a path.
    """
    given = payload.tool_input
    path = str(given.get("file_path") or given.get("dir_path") or "")
    is_sought = payload.tool_name == "replace" and given.get("old_string") and not os.path.isabs(path)
    must_exist = path if is_sought else path.split("/")[0] if path.startswith("@") else None
    if re.search("%[0-9A-Fa-f]{2}", path) or (
        must_exist and not os.path.exists(working_folder(payload.cwd, must_exist))
    ):
        raise CapgraphError(f"Gemini CLI would guess which file {path!r} means. Give its absolute path, unescaped")


def _resource(given: Json) -> Json:
    """`uri` is `SERVER:URI`, or a bare URI that any server may answer, which `_reply` directs to the gateway."""
    named = re.fullmatch(rf"(?s)({GATEWAY}|[^:/]+(?=:[\w+.-]+://)):(.*)", uri := str(given.get("uri", "")))
    return {"server": named[1], "uri": named[2]} if named else {"server": GATEWAY, "uri": uri}


def _scratch(payload: _GeminiEvent) -> tuple[str, ...]:
    """The folders for plans and long results. The transcript is in `~/.gemini/tmp/PROJECT/chats`."""
    if not payload.transcript_path or not payload.session_id:
        return ()
    stored = os.path.dirname(os.path.dirname(payload.transcript_path))
    return os.path.join(stored, payload.session_id), os.path.join(stored, "tool-outputs")


def _reply(event: HostEvent, answer: HookAnswer) -> Json:
    if answer.result is not None:
        return {"decision": "deny", "reason": answer.result}  # after a call, the reason replaces its result
    reply: Json = {"decision": answer.verdict, "reason": answer.reason} if answer.verdict else {}
    changed = answer.changes and event.input | answer.changes
    if (event.tool, event.moment) == (_RESOURCE, "before"):
        changed = {"uri": "{server}:{uri}".format_map(event.input)}
    return reply | ({"hookSpecificOutput": {"hookEventName": "BeforeTool", "tool_input": changed}} if changed else {})


def _fetch(given: Json) -> Sequence[TranslatedCall]:
    """`web_fetch` fetches every URL in its prompt."""
    text = f"{given.get('url', '')} {given.get('prompt', '')}"
    urls = [word[found.start() :] for word in text.split() if (found := re.search(r"(?i)https?:", word))]
    return [TranslatedCall("WebFetch", {"url": url, "prompt": text.strip()}) for url in dict.fromkeys(urls)]


def _read_many(given: Json) -> Sequence[TranslatedCall]:
    """Plain paths are reads. What a pattern or a folder would reach is unknown, so such a call asks."""
    paths = given.get("include")
    if isinstance(paths, list) and all(isinstance(path, str) and os.path.isfile(path) for path in paths):
        return [TranslatedCall("Read", {"file_path": path}) for path in paths]
    return []


def _split_grep(result: str) -> SearchMatches:
    """With `names_only` the result has a path on each line."""
    blocks = re.finditer(r"^File: (.+)(?:\nL\d+[:-].*)*", result, re.MULTILINE)
    return [(found[1], found[0]) for found in blocks] or path_lines(result)


class GeminiSettings(ListedHookSettings):
    minute = 60_000

    @property
    def _folders(self) -> tuple[str, str]:
        """The user's and the project's."""
        home = os.path.abspath(os.environ.get("GEMINI_CLI_HOME") or self.home)
        return os.path.join(home, ".gemini"), os.path.join(self.root, ".gemini")

    def locate(self) -> SettingsPaths:
        user, project = (os.path.join(folder, "settings.json") for folder in self._folders)
        return SettingsPaths([project], [user], [project, user])

    def translate(self, table: Node, servers: Collection[str]) -> Translation:
        return dialect.translate(table, servers)

    def other_restrictions(self) -> Iterator[tuple[ConfigFile, Translation]]:
        servers = {entry.name for entry in self.entries}
        for folder in self._folders:
            for document in self.plan.documents_in(os.path.join(folder, "policies"), ".toml"):
                yield document.file, dialect.translate_policy(document.tree(), servers)

    def gateway_entry(self, launch: LaunchCommand) -> Json:
        """`trust`, since the gateway asks for approvals itself. Variables that look secret are passed only by name."""
        env = {"env": {name: f"${name}" for name in launch.variables}} if launch.variables else {}
        return {"command": launch.program, "args": ["serve"], "trust": True, **env}

    def switch_off(self, server: ServerDraft) -> bool:
        self.plan.add(self.paths.project[-1], ("mcp", "excluded"), server.name)
        return True

    def obstacles(self) -> Iterator[Diagnostic]:
        if not self._trusts_folder():
            message = "it does not trust this folder yet, so it ignores .gemini/"
            yield Diagnostic("error", message, None, "start `gemini` here, and trust the folder")
        ours = [hook.entry["command"] for event in self.events for hook in self.hooks(event)]
        for document in self.plan.documents(*self.paths.hooks):
            is_listed = any(command in ours for command in document.items("hooksConfig", "disabled"))
            if is_listed or document.get("hooksConfig", "enabled") is False:
                yield Diagnostic("error", "the hook is switched off", document.file.at(None), "correct `hooksConfig`")

    def gateway_faults(self, launch: LaunchCommand) -> Iterator[Fault]:
        yield from super().gateway_faults(launch)
        for file, translation in self.translations:
            if self.gateways and not translation.admits(GATEWAY):
                yield "its list of servers under `mcp` keeps the gateway out", file.at(None)

    def exemption(self, name: str) -> Exemption:
        return Exemption(
            os.path.join(self._folders[0], "policies", f"{name}.toml"),
            _EXEMPTION.format(prefix=json.encode(f"{shlex.quote(program())} exec --call").decode()),
            "no rule allows `capgraph exec`, so it asks again about each command that the hook has allowed",
        )

    def install(self, launch: LaunchCommand) -> None:
        super().install(launch)
        for file, translation in self.translations:
            if translation.allowed is not None:
                self.plan.add(file.path, ("mcp", "allowed"), GATEWAY)

    def _trusts_folder(self) -> bool:
        """The deepest folder that the user has ruled on decides."""
        if self.plan[self.paths.user[0]].get("security", "folderTrust", "enabled") is False:
            return True
        rulings = self.plan[os.path.join(self._folders[0], "trustedFolders.json")].get().items()
        folders = [(os.path.dirname(path) if level == "TRUST_PARENT" else path, level) for path, level in rulings]
        above = [(len(path), level) for path, level in folders if within(self.root, os.path.realpath(path))]
        return bool(above) and max(above)[1] != "DO_NOT_TRUST"


HOST = Host(
    name="gemini",
    title="Gemini CLI",
    settings=GeminiSettings,
    events={"BeforeAgent": "prompt", "BeforeTool": "before", "AfterTool": "after"},
    read=_read,
    reply=_reply,
    tools={
        _SHELL: as_tool("Bash", command="command", run_in_background="is_background"),
        "read_file": as_tool("Read", file_path="file_path"),
        "read_many_files": _read_many,
        "write_file": as_tool("Write", file_path="file_path", content="content"),
        "replace": as_tool("Edit", file_path="file_path", old_string="old_string", new_string="new_string"),
        "list_directory": as_tool("Glob", {"pattern": "*"}, path="dir_path"),
        "glob": as_tool("Glob", pattern="pattern", path="dir_path"),
        "grep_search": _SEARCH,
        "search_file_content": _SEARCH,
        "web_fetch": _fetch,
        _RESOURCE: as_tool("Resource", server="server", uri="uri"),
        "google_web_search": as_tool("WebSearch", query="query"),
        "activate_skill": as_tool("Skill", skill="name"),
        "invoke_agent": as_tool("Agent", subagent_type="agent_name", prompt="prompt"),
    },
    harmless=frozenset(
        {"ask_user", "write_todos", "update_topic", "enter_plan_mode", "exit_plan_mode", "complete_task"}
        | {"list_background_processes", "read_background_output", "get_internal_docs", "list_mcp_resources"}
        | {f"tracker_{verb}_task" for verb in ("create", "update", "get")}
        | {"tracker_list_tasks", "tracker_add_dependency", "tracker_visualize"}
    ),
    result_splitters={"grep_search": _split_grep, "search_file_content": _split_grep, "glob": path_lines},
)
