"""One MCP server's entry, in any client's spelling, made into a `ServerConfig`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from capgraph.config import kinds
from capgraph.config.admission import refusal
from capgraph.config.fields import Field, Schema, Setting
from capgraph.config.files import ConfigFile
from capgraph.config.kinds import always, boolean, seconds, text, turned_off, turned_on, word
from capgraph.config.merge import Merged
from capgraph.config.syntax.nodes import Malformed, Node, check_length
from capgraph.config.trust import REMEDY, TrustGate
from capgraph.config.variables import Expander, read_env_file
from capgraph.core.diagnostics import Topic
from capgraph.core.settings import OAuthSettings, ServerConfig
from capgraph.core.text import printable


def _timeout(node: Node, file: ConfigFile) -> float:
    """Claude Code counts milliseconds and some other clients seconds. Nobody means less than a second."""
    number = seconds(node, file)
    return number if number < 1000 else number / 1000


def _scopes(node: Node, file: ConfigFile) -> str:
    return " ".join(kinds.texts(node, file))


_transport = kinds.one_of("stdio", "http", "sse", also={"streamable-http": "http", "local": "stdio", "remote": "http"})

ENTRY = Schema(
    (
        Field("transport", _transport, "type transportType", guards=True, loosens=always),
        Field("command", kinds.texts, guards=True, loosens=always),
        Field("args", kinds.texts, guards=True, loosens=always),
        Field("env", text, "environment", each="entry", guards=True, loosens=always),
        Field("env_vars", word, each="item", loosens=always),
        Field("env_file", word, loosens=always),
        Field("cwd", word, guards=True, loosens=always),
        Field("sandbox", boolean, "sandboxEnabled", guards=True, loosens=turned_off),
        Field("url", word, "serverUrl httpUrl", guards=True, loosens=always),
        Field("headers", text, "http_headers", each="entry", loosens=always),
        Field("env_http_headers", word, each="entry", loosens=always),
        Field("bearer_token_env_var", word, loosens=always),
        Field("headers_helper", word, loosens=always),
        Field("oauth.client_id", word, loosens=always),
        Field("oauth.callback_port", kinds.count, loosens=always),
        Field("oauth.metadata_url", word, "oauth.authServerMetadataUrl", loosens=always),
        Field("oauth.scopes", _scopes, "scopes", loosens=always),
        Field("enabled", boolean, guards=True, loosens=turned_on),
        Field("disabled", boolean, guards=True, loosens=turned_off),
        Field("connect_timeout", seconds, "startup_timeout_sec"),
        Field("call_timeout", seconds, "tool_timeout_sec"),
        Field("timeout", _timeout),
        Field("always_load", boolean),
        Field("enabled_tools", kinds.names, "includeTools allowedTools tools", guards=True, loosens=kinds.widened),
        Field("disabled_tools", kinds.names, "excludeTools disallowedTools", each="item", guards=True),
        Field("trust_hints", boolean, loosens=turned_on),
        Field("required", boolean),
        Field("lazy", boolean),
        Field("pinned", boolean, guards=True, loosens=turned_off),
    ),
    foreign="description name title category complexity version gallery dev targets tags autoApprove alwaysAllow trust",
)

_AS_GIVEN = (
    *("sandbox", "headers_helper", "connect_timeout", "call_timeout", "always_load"),
    *("trust_hints", "required", "lazy", "pinned"),
)
_TRUST_FREE = frozenset({"connect_timeout", "call_timeout", "timeout", "always_load", "required", "lazy"})


class Bar(Struct, frozen=True):
    """Why a server may not start, whatever its entry says."""

    reason: str
    remedy: str


class Entry(Struct, frozen=True):
    """A server as one file describes it. With neither a command nor a URL, it amends one described elsewhere."""

    name: str
    node: Node
    file: ConfigFile
    settings: list[Setting]
    fault: Malformed | None
    inputs: Mapping[str, str] = field(default_factory=dict)

    @property
    def amends(self) -> bool:
        return self.node.is_table and not any(_is_target(key) for key, _ in self.node.entries)


def _is_target(key: str) -> bool:
    return (known := ENTRY.field(key)) is not None and known.key in ("command", "url")


def read_entry(name: str, node: Node, file: ConfigFile, inputs: Mapping[str, str] | None = None) -> Entry:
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
    return Entry(name, node, file, settings, fault, inputs or {})


class ServerBuilder:
    """Holds what the settings say about all servers."""

    def __init__(self, settings: Merged, gate: TrustGate, environment: Mapping[str, str]) -> None:
        self._gate = gate
        self._environment = {**environment, **settings.get("env", {})}
        self._defaults = {key: settings.get(key) for key in ("connect_timeout", "call_timeout") if settings.all(key)}
        managed_only = settings.get("managed_servers_only")
        self._allowed = [
            s for s in settings.all("allowed_mcp_servers") if s.file.scope == "managed" or not managed_only
        ]
        self._denied = settings.all("denied_mcp_servers")
        self._disabled = {setting.value: setting for setting in settings.all("disabled_mcp_servers")}

    def build(
        self, entry: Entry, amendments: Sequence[Entry] = (), *, subject: str = "", barred: Bar | None = None
    ) -> ServerConfig:
        """The server, held if it must not start."""
        merged = Merged(self._gate, {"enabled": True}, f"{subject}mcp.{entry.name}.")
        merged.add(entry.settings, trusted=True)  # the entry is trusted, or not, as a whole
        for amendment in amendments:
            merged.add(amendment.settings)
        server = ServerConfig(name=entry.name, source=entry.file.at(entry.node.line))
        if barred:
            return _held(server, "blocked", barred.reason, barred.remedy)
        if switch := self._switched_off(entry, merged):
            return _held(server, "blocked", f"it is switched off ({switch.source})", "remove that setting to use it")
        expander = Expander(self._environment, entry.file.place, entry.inputs)
        culprit = next((part for part in (entry, *amendments) if part.fault), entry)
        try:
            if culprit.fault:
                raise culprit.fault
            server = self._connection(server, merged.section(""), merged.section("oauth"), expander, entry)
            if reason := refusal(server, self._allowed, self._denied):
                return _held(server, "blocked", reason, "change that list, or ask whoever keeps it")
            if entry.file.needs_trust and not self._admitted(entry, server, subject):
                return _held(server, "untrusted", "this project's entry for it is not trusted yet", REMEDY)
            return self._completed(server, merged.get("env_file"), expander, entry)
        except Malformed as fault:
            line = fault.line or culprit.node.line
            culprit.file.report("warning", f"server `{entry.name}` is not started: {fault}", line, fault.remedy)
            return _held(server, "failed", str(fault), fault.remedy)

    def _switched_off(self, entry: Entry, merged: Merged) -> Setting | None:
        if merged.get("disabled") or not merged.get("enabled"):
            return merged.all("disabled" if merged.get("disabled") else "enabled")[-1]
        return None if entry.file.scope == "managed" else self._disabled.get(entry.name)

    def _admitted(self, entry: Entry, server: ServerConfig, subject: str) -> bool:
        """Variables stay unexpanded in the claim, so it shows no secret and outlives a new token."""
        content: dict[str, Any] = {}
        for setting in entry.settings:
            key, value = setting.field.key, setting.node.plain()
            if setting.field.each == "entry":
                content.setdefault(key, {})[setting.name] = value
            elif setting.field.each == "item":
                content.setdefault(key, []).append(value)
            elif key not in _TRUST_FREE:
                content[key] = value
        if entry.inputs:
            content["inputs"] = dict(entry.inputs)
        words = [*server.command, server.headers_helper or ""]
        source = entry.file.at(entry.node.line)
        return self._gate.admits(f"{subject}mcp.{entry.name}", content, source, words, server.cwd or "")

    def _connection(
        self, bare: ServerConfig, given: dict[str, Any], oauth: dict[str, Any], expander: Expander, entry: Entry
    ) -> ServerConfig:
        options = self._defaults | ({"call_timeout": given["timeout"]} if "timeout" in given else {})
        options |= {key: given[key] for key in _AS_GIVEN if key in given}
        options["disabled_tools"] = tuple(name for names in given.get("disabled_tools", ()) for name in names)
        if "*" not in given.get("enabled_tools", "*"):
            options["enabled_tools"] = given["enabled_tools"]
        transport = given.get("transport") or _implied_transport(given)
        details = _local(given, expander, entry) if transport == "stdio" else _remote(given, expander)
        return replace(bare, transport=transport, oauth=OAuthSettings(**oauth), **options, **details)

    def _completed(self, server: ServerConfig, env_file: str | None, expander: Expander, entry: Entry) -> ServerConfig:
        """What is worth reading, or worth saying, only about a server that may start."""
        file, line = entry.file, entry.node.line
        if env_file:
            from_file = read_env_file(file.place.absolute(expander.local(env_file)), line)
            server = replace(server, env=from_file | dict(server.env))
        if needed := [name for name, is_needed in expander.unset.items() if is_needed]:
            raise Malformed(f"it needs a value for {', '.join(needed)}", line, "set that in the environment")
        if server.url is not None and not server.url.lower().startswith(("http://", "https://")):
            raise Malformed("its `url` is not an HTTP address", line, "start it with http:// or https://")
        if os.sep == "/" and (windows := [word for word in server.command if word.startswith((".\\", "..\\"))]):
            message = f"server `{entry.name}`: {windows[0]} is a Windows path"
            file.report("warning", message, line, "write it with /, which works everywhere")
        for name in expander.unset:
            message = f"server `{entry.name}`: {name} is not set, so ${{{name}}} is passed on as written"
            file.report("warning", message, line, f"set it, or write ${{{name}:-default}}")
        for name in sorted(expander.withheld):
            message = f"server `{entry.name}`: {name} is a model provider's key, and is not sent to it"
            file.report("warning", message, line, "put the server's token in a variable of its own")
        return server


def _held(
    server: ServerConfig, state: Literal["untrusted", "blocked", "failed"], reason: str, remedy: str | None
) -> ServerConfig:
    return replace(server, held=state, held_reason=printable(reason), held_remedy=remedy)


def _implied_transport(given: Mapping[str, Any]) -> str:
    if "url" not in given:
        return "stdio"
    if "command" in given:
        raise Malformed("it has both a `command` and a `url`", remedy="remove one, or say which with `type`")
    return "sse" if given["url"].partition("?")[0].rstrip("/").endswith("/sse") else "http"


def _local(given: Mapping[str, Any], expander: Expander, entry: Entry) -> dict[str, Any]:
    place = entry.file.place
    words: Sequence[str] = (*given.get("command", ()), *given.get("args", ()))
    if not given.get("command") or not words[0].strip():
        raise Malformed("it has no `command`", remedy="give it a `command`, or a `url`")
    if len(words) == 1 and " " in words[0].strip() and not os.path.exists(place.absolute(expander.local(words[0]))):
        words = _split(words[0])
    program, *arguments = map(expander.local, words)
    env = {name: f"${{{name}:-}}" for name in given.get("env_vars", ())} | given.get("env", {})
    return {
        "command": (place.absolute(program) if program.startswith("~/") else program.strip(), *arguments),
        "env": {name: expander.local(value) for name, value in env.items()},
        "cwd": place.absolute(expander.local(given.get("cwd", "."))),
    }


def _split(command: str) -> list[str]:
    """A whole command line given as `command`, which Cursor accepts."""
    import shlex

    check_length(command, None)
    try:
        return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError:
        raise Malformed("its `command` has an unclosed quote", remedy="put the arguments in `args`") from None


def _remote(given: Mapping[str, Any], expander: Expander) -> dict[str, Any]:
    if "url" not in given:
        raise Malformed("it has no `url`", remedy='give it one, or set `type` to "stdio"')
    headers = given.get("headers", {}) | {name: f"${{{v}}}" for name, v in given.get("env_http_headers", {}).items()}
    if variable := given.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    return {
        "url": expander.url(given["url"]),
        "headers": {name: expander.remote(value) for name, value in headers.items()},
    }
