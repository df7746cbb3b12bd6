"""One MCP server's entry, in any client's spelling, made into a `ServerConfig`."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from capgraph.config import kinds
from capgraph.config.commands import files_reached, is_own_gateway
from capgraph.config.files import ConfigFile
from capgraph.config.kinds import text
from capgraph.config.merge import Merged
from capgraph.config.schema import Schema, Setting, by_key, combined
from capgraph.config.server_lists import refusal
from capgraph.config.syntax.nodes import Malformed, Node, check_length
from capgraph.config.trust import REMEDY, TrustGate
from capgraph.config.variables import Variables, read_env_file
from capgraph.core.diagnostics import Source, Topic
from capgraph.core.keys import Key
from capgraph.core.settings import OAuthSettings, ServerConfig
from capgraph.core.text import printable, some

GATEWAY = "capgraph"
"""The name of the gateway among a host's servers."""


def _timeout(node: Node, file: ConfigFile) -> float:
    """Claude Code counts milliseconds and some other clients seconds. Nobody means less than a second."""
    number = kinds.number(node, file)
    return number if number < 1000 else number / 1000


_transport = kinds.one_of("stdio", "http", "sse", also={"streamable-http": "http", "local": "stdio", "remote": "http"})


def _target(help: str, also: str = "", **more: Any) -> Key:
    """A key that says what runs, or where: with a fault in it, the server must not start."""
    return Key(help, "changed", also=also, strict=True, **more)


class ServerEntry(Struct, frozen=True, kw_only=True):
    transport: Annotated[
        Literal["stdio", "http", "sse"] | None,
        _target("Implied by `command` or `url`.", "type transportType", read=_transport),
    ] = None
    command: Annotated[tuple[str, ...], _target("The program of a local server.", read=text, replaces=True)] = ()
    args: Annotated[tuple[str, ...], _target("Its arguments.", read=text, replaces=True)] = ()
    env: Annotated[Mapping[str, str], _target("A variable to set for it.", "environment", read=text, secret=True)] = (
        field(default_factory=dict)
    )
    env_vars: Annotated[tuple[str, ...], Key("Variables to pass on to it.", "more")] = ()
    env_file: Annotated[str | None, Key("A file of `NAME=value` lines for it.", "changed")] = None
    cwd: Annotated[str, _target("Where it starts, from the project root.")] = "."
    sandbox: Annotated[bool, Key("Run it in the sandbox.", "off", also="sandboxEnabled")] = False

    url: Annotated[str | None, _target("The address of a remote server.", "serverUrl httpUrl")] = None
    headers: Annotated[
        Mapping[str, str], Key("A header to send.", "changed", also="http_headers", read=text, secret=True)
    ] = field(default_factory=dict)
    env_http_headers: Annotated[Mapping[str, str], Key("A header to take from a variable.", "changed")] = field(
        default_factory=dict
    )
    bearer_token_env_var: Annotated[str | None, Key("The variable that holds its bearer token.", "changed")] = None
    headers_helper: Annotated[str | None, Key("A command that prints more headers, as JSON.", "changed")] = None
    oauth: Annotated[OAuthSettings, Key("For `capgraph login`.")] = OAuthSettings()

    enabled: Annotated[bool, Key("A server that is off is listed as `blocked`.", "on")] = True
    disabled: Annotated[bool, Key("The reverse of `enabled`.", "off")] = False
    connect_timeout: Annotated[float | None, Key("In seconds; 30 by default.", also="startup_timeout_sec")] = None
    call_timeout: Annotated[float | None, Key("In seconds.", also="tool_timeout_sec")] = None
    timeout: Annotated[
        float | None, Key("`call_timeout` in milliseconds, or in seconds if it is under 1,000.", read=_timeout)
    ] = None
    always_load: Annotated[bool | None, Key("True never defers its tools, and false always does.")] = None
    enabled_tools: Annotated[
        Sequence[str] | None,
        Key("Its only tools, by its own names.", "more", also="includeTools allowedTools tools", read=kinds.names),
    ] = None
    disabled_tools: Annotated[
        tuple[tuple[str, ...], ...],
        Key(
            "Tools to leave out, by either name or a glob.",
            "fewer",
            also="excludeTools disallowedTools",
            read=kinds.names,
        ),
    ] = ()
    trust_hints: Annotated[
        bool, Key("Tools that it marks `readOnlyHint` count as read-only, and run unasked.", "on", strict=False)
    ] = False
    required: Annotated[bool, Key("An interactive run waits for it.")] = False
    lazy: Annotated[bool, Key("List its tools from the snapshot, and start it at its first call.")] = False
    pinned: Annotated[bool, Key("Withhold its tools that differ from the snapshot.", "off")] = False


ENTRY = Schema.of(
    ServerEntry,
    foreign="description name title category complexity version gallery dev targets tags autoApprove alwaysAllow trust",
)

_AS_GIVEN = ("sandbox", "headers_helper", "oauth", "always_load", "trust_hints", "required", "lazy", "pinned")


class Ban(Struct, frozen=True):
    """Why a server may not start, whatever its entry says."""

    reason: str
    remedy: str


class ServerDraft(Struct, frozen=True):
    """A server as one file describes it. With neither a command nor a URL, it amends one described elsewhere."""

    name: str
    node: Node
    file: ConfigFile
    settings: list[Setting]
    fault: Malformed | None
    inputs: Mapping[str, str] = field(default_factory=dict)

    @property
    def source(self) -> Source:
        return self.file.at(self.node.line)

    @property
    def argv(self) -> list[str]:
        """Its command as written."""
        values = {setting.field.key: setting.value for setting in self.settings}
        return [*values["command"], *values.get("args", ())] if values.get("command") else []

    @property
    def is_own_gateway(self) -> bool:
        """The entry by which a host reaches this project's gateway."""
        return self.name == GATEWAY and is_own_gateway(self.argv, self.file.place.root)

    def plain(self) -> dict[str, Any]:
        """The entry under our own keys."""
        entry: dict[str, Any] = {}
        for key, settings in by_key(self.settings).items():
            section, _, name = key.rpartition(".")
            value = combined(settings)
            value = [tool for tools in value for tool in tools] if key == "disabled_tools" else value
            (entry.setdefault(section, {}) if section else entry)[name] = (
                list(value) if isinstance(value, tuple) else value
            )
        if argv := self.argv:
            entry |= {"command": argv[0], "args": argv[1:]}
        return {
            key: value for key, value in entry.items() if (key, value) not in (("args", []), ("transport", "stdio"))
        }

    @property
    def amends(self) -> bool:
        return self.node.is_table and not any(_is_target(key) for key, _ in self.node.entries)


def _is_target(key: str) -> bool:
    return (known := ENTRY.field(key)) is not None and known.key in ("command", "url")


def read_entry(name: str, node: Node, file: ConfigFile, inputs: Mapping[str, str] | None = None) -> ServerDraft:
    """A fault here costs only this server, so none is an error."""
    file = replace(file, about=Topic("server", name))
    own = replace(file, diagnostics=[])
    settings = list(ENTRY.read(node, own))
    if not node.is_table:
        own.report("error", "its entry must be a table", node.line, "give it a `command` or a `url`")
    fault = None
    for found in own.diagnostics:
        line = found.source.line if found.source else None
        if found.level == "error" and fault is None:
            fault = Malformed(found.message, line, found.remedy)
        else:
            level = "warning" if found.level == "error" else found.level
            file.report(level, f"server `{name}`: {found.message}", line, found.remedy)
    return ServerDraft(name, node, file, settings, fault, inputs or {})


class ServerBuilder:
    """Holds what the settings say about all servers."""

    def __init__(self, settings: Merged, gate: TrustGate, environment: Mapping[str, str]) -> None:
        self._gate = gate
        self._environment = {**environment, **settings.get("env")}
        self._defaults = {
            key: setting.value for key in ("connect_timeout", "call_timeout") for setting in settings.all(key)
        }
        managed_only = settings.get("managed_servers_only")
        self._allowed = [
            s for s in settings.all("allowed_mcp_servers") if s.file.scope == "managed" or not managed_only
        ]
        self._denied = settings.all("denied_mcp_servers")
        self._disabled = settings.all("disabled_mcp_servers")

    def build(
        self,
        entry: ServerDraft,
        amendments: Sequence[ServerDraft] = (),
        *,
        subject: str = "",
        barred: Ban | None = None,
    ) -> ServerConfig:
        """The server, held if it must not start."""
        merged = Merged(self._gate, ENTRY, f"{subject}mcp.{entry.name}.")
        merged.add(entry.settings, trusted=True)  # the entry is trusted, or not, as a whole
        for amendment in amendments:
            merged.add(amendment.settings)
        server = ServerConfig(
            name=entry.name,
            source=entry.source,
            project=entry.file.place.root,
            from_project=entry.file.needs_trust,
        )
        if barred:
            return _held(server, "blocked", barred.reason, barred.remedy)
        if switch := self._switched_off(entry, merged):
            return _held(server, "blocked", f"it is switched off ({switch.source})", "remove that setting to use it")
        variables = Variables(self._environment, entry.file, entry.inputs)
        culprit = next((part for part in (entry, *amendments) if part.fault), entry)
        try:
            if culprit.fault:
                raise culprit.fault
            server = self._connection(server, merged.build(ServerEntry), variables, entry)
            if reason := refusal(server, self._allowed, self._denied):
                return _held(server, "blocked", reason, "change that list, or ask whoever keeps it")
            if reason := self._why_untrusted(entry, server, subject):
                return _held(server, "untrusted", reason, REMEDY)
            return self._completed(server, merged.get("env_file"), variables, entry)
        except Malformed as fault:
            line = fault.line or culprit.node.line
            culprit.file.report("warning", f"server `{entry.name}` is not started: {fault}", line, fault.remedy)
            return _held(server, "failed", str(fault), fault.remedy)

    def _switched_off(self, entry: ServerDraft, merged: Merged) -> Setting | None:
        if merged.get("disabled") or not merged.get("enabled"):
            return merged.all("disabled" if merged.get("disabled") else "enabled")[-1]
        switches = (each for each in self._disabled if each.value == entry.name and entry.file.scope != "managed")
        # What the user switches off in Claude Code is Claude Code's own entry, and not ours of the same name.
        is_ours, state = entry.file.is_toml, entry.file.place.claude_state
        return next((each for each in switches if not (is_ours and each.file.path == state)), None)

    def _why_untrusted(self, entry: ServerDraft, server: ServerConfig, subject: str) -> str | None:
        """Variables stay unexpanded in the claim, so it shows no secret and outlives a new token."""
        content: dict[str, Any] = {}
        for setting in entry.settings:
            key, value = setting.field.key, setting.node.plain()
            if setting.field.each == "entry":
                content.setdefault(key, {})[setting.name] = value
            elif setting.field.each == "item":
                content.setdefault(key, []).append(value)
            elif setting.field.declared.looser != "never":
                content[key] = value
        if entry.inputs:
            content["inputs"] = dict(entry.inputs)
        file, words, cwd = entry.file, [*server.command, server.headers_helper or ""], server.cwd or ""
        reason = "this project's entry for it is not trusted yet"
        if not file.needs_trust:
            env_file = [str(content["env_file"])] if "env_file" in content else []
            reached = files_reached(file.place.root, words, cwd, server.env, *env_file)
            if not reached or file.speaks_for_project(entry.node.plain()):
                return None
            content["project files"], reason = reached, f"it would use this project's {some(reached)}, not trusted yet"
        admitted = self._gate.admits(f"{subject}mcp.{entry.name}", content, entry.source, words, cwd)
        return None if admitted else reason

    def _connection(
        self, bare: ServerConfig, given: ServerEntry, variables: Variables, entry: ServerDraft
    ) -> ServerConfig:
        timeouts = {"connect_timeout": given.connect_timeout, "call_timeout": given.call_timeout or given.timeout}
        options = self._defaults | {key: seconds for key, seconds in timeouts.items() if seconds}
        options |= {key: getattr(given, key) for key in _AS_GIVEN}
        options["disabled_tools"] = tuple(name for names in given.disabled_tools for name in names)
        if given.enabled_tools is not None and "*" not in given.enabled_tools:
            options["enabled_tools"] = given.enabled_tools
        transport = given.transport or _implied_transport(given)
        details = _local(given, variables, entry) if transport == "stdio" else _remote(given, variables, entry.file)
        return replace(bare, transport=transport, **options, **details)

    def _completed(
        self, server: ServerConfig, env_file: str | None, variables: Variables, entry: ServerDraft
    ) -> ServerConfig:
        """What is worth reading, or worth saying, only about a server that may start."""
        file, line = entry.file, entry.node.line
        if env_file:
            from_file = read_env_file(file.place.absolute(variables.local(env_file)), line)
            server = replace(server, env=from_file | dict(server.env))
        if needed := [name for name, is_needed in variables.unset.items() if is_needed]:
            raise Malformed(f"it needs a value for {', '.join(needed)}", line, "set that in the environment")
        if server.url is not None and not server.url.lower().startswith(("http://", "https://")):
            raise Malformed("its `url` is not an HTTP address", line, "start it with http:// or https://")
        if os.sep == "/" and (windows := [word for word in server.command if word.startswith((".\\", "..\\"))]):
            message = f"server `{entry.name}`: {windows[0]} is a Windows path"
            file.report("warning", message, line, "write it with /, which works everywhere")
        for name in variables.unset:
            message = f"server `{entry.name}`: {name} is not set, so ${{{name}}} is passed on as written"
            file.report("warning", message, line, f"set it, or write ${{{name}:-default}}")
        for name in sorted(variables.withheld):
            message = f"server `{entry.name}`: {name} is a model provider's key, and is not sent to it"
            file.report("warning", message, line, "put the server's token in a variable of its own")
        return server


def _held(
    server: ServerConfig, state: Literal["untrusted", "blocked", "failed"], reason: str, remedy: str | None
) -> ServerConfig:
    return replace(server, held=state, held_reason=printable(reason), held_remedy=remedy)


def _implied_transport(given: ServerEntry) -> Literal["stdio", "http", "sse"]:
    if given.url is None:
        return "stdio"
    if given.command:
        raise Malformed("it has both a `command` and a `url`", remedy="remove one, or say which with `type`")
    return "sse" if given.url.partition("?")[0].rstrip("/").endswith("/sse") else "http"


def _local(given: ServerEntry, variables: Variables, entry: ServerDraft) -> dict[str, Any]:
    place = entry.file.place
    words: Sequence[str] = (*given.command, *given.args)
    if not given.command or not words[0].strip():
        raise Malformed("it has no `command`", remedy="give it a `command`, or a `url`")
    if len(words) == 1 and " " in words[0].strip() and not os.path.exists(place.absolute(variables.local(words[0]))):
        words = _split(words[0])
    program, *arguments = map(variables.local, words)
    env = {name: f"${{{name}:-}}" for name in given.env_vars} | dict(given.env)
    return {
        "command": (place.absolute(program) if program.startswith("~/") else program.strip(), *arguments),
        "env": {name: variables.local(value) for name, value in env.items()},
        "cwd": place.absolute(variables.local(given.cwd)),
    }


def _split(command: str) -> list[str]:
    """A whole command line given as `command`, which Cursor accepts."""
    import shlex

    check_length(command, None)
    try:
        return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError:
        raise Malformed("its `command` has an unclosed quote", remedy="put the arguments in `args`") from None


def _remote(given: ServerEntry, variables: Variables, file: ConfigFile) -> dict[str, Any]:
    if given.url is None:
        raise Malformed("it has no `url`", remedy='give it one, or set `type` to "stdio"')
    headers = dict(given.headers) | {name: f"${{{v}}}" for name, v in given.env_http_headers.items()}
    if variable := given.bearer_token_env_var:
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    return {
        "url": variables.url(given.url),
        "headers": {name: variables.remote(value) for name, value in headers.items()},
        "cwd": given.headers_helper and _helper_folder(file),
    }


def _helper_folder(file: ConfigFile) -> str:
    """A helper that the user or an administrator set up starts among the user's settings, as in Claude Code."""
    if file.scope not in ("user", "managed"):
        return file.place.root
    return next(filter(os.path.isdir, (file.base or file.place.claude_folder, file.place.home)), os.sep)
