"""From the drafts of `mcp_files` to one `ServerConfig` for each name.

A server that must not start is still built, and is `held`: `blocked` by a switch or a list, `untrusted`, or `failed`.
"""

import os
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.commands import files_reached
from capgraph.config.files import ConfigFile
from capgraph.config.mcp_files import ENTRY, ServerDraft, ServerEntry
from capgraph.config.merge import Merged
from capgraph.config.schema import Setting
from capgraph.config.spelling import fold
from capgraph.config.syntax.nodes import Malformed, Node, check_length
from capgraph.config.trust import REMEDY, TrustGate
from capgraph.config.variables import Variables, read_env_file
from capgraph.core.settings import ServerConfig
from capgraph.core.text import printable, some

_AS_GIVEN = (set(ServerEntry.__struct_fields__) & set(ServerConfig.__struct_fields__)) - {
    *("transport", "command", "env", "cwd", "url", "headers"),
    *("connect_timeout", "call_timeout", "enabled_tools", "disabled_tools"),
}
"""The fields that `ServerConfig` copies from an entry: all that they share, less those that `_connection` converts."""

Kind = Literal["name", "command", "url"]
_KINDS: dict[str, Kind] = {kind: kind for kind in get_args(Kind)}


class Ban(Struct, frozen=True):
    """Why a server may not start, whatever its entry says."""

    reason: str
    remedy: str


class ServerBuilder:
    """Builds servers under the settings that apply to them all: variables, timeouts, switches and lists."""

    def __init__(self, settings: Merged, gate: TrustGate, environment: Mapping[str, str]) -> None:
        self._gate = gate
        self._environment = {**environment, **env} if (env := settings.get("env")) else environment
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
            if reason := _refusal(server, self._allowed, self._denied):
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
        # A switch in Claude Code's state file is for Claude Code's own entry, and not for ours of the same name.
        is_ours, state = entry.file.is_toml, entry.file.place.claude_state
        return next((each for each in switches if not (is_ours and each.file.path == state)), None)

    def _why_untrusted(self, entry: ServerDraft, server: ServerConfig, subject: str) -> str | None:
        """Claim trust for the entry. Variables stay unexpanded, so the claim shows no secret and survives rotation."""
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
            if not reached or file.names_project(entry.node.plain()):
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
        """The last steps, taken only for a server that may start: read its `env_file`, and check its variables."""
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


def session_servers(
    entries: Sequence[ServerDraft], builder: ServerBuilder, barred: Ban | None
) -> tuple[ServerConfig, ...]:
    """One server for each name, from entries given lowest precedence first. `barred` spares managed servers."""
    by_name: dict[str, list[ServerDraft]] = {}
    for entry in (entry for entry in entries if not entry.is_own_gateway):
        same = by_name.setdefault(entry.name, [])
        if same and same[-1].file.at(None) == entry.file.at(None):
            message = f"server `{entry.name}` is given twice; the last one counts"
            entry.file.report("warning", message, entry.node.line, "remove or rename one")
        same.append(entry)
    return tuple(_chosen(same, builder, barred) for same in by_name.values())


def _chosen(entries: list[ServerDraft], builder: ServerBuilder, barred: Ban | None) -> ServerConfig:
    """Build the entry of highest precedence. While a project's entry waits for trust, fall back to the user's."""
    whole = [entry for entry in entries if not entry.amends] or entries[-1:]
    amendments = [entry for entry in entries if entry.amends and entry is not whole[-1]]
    if whole[-1].file.scope == "managed":
        return builder.build(whole[-1])
    server = builder.build(whole[-1], amendments, barred=barred)
    own = [entry for entry in whole if not entry.file.needs_trust]
    return builder.build(own[-1], amendments) if server.held == "untrusted" and own and server.from_project else server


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


class ServerPattern(Struct, frozen=True):
    """One entry of `allowedMcpServers` or `deniedMcpServers`."""

    kind: Kind
    words: tuple[str, ...]

    def matches(self, server: ServerConfig) -> bool:
        if self.kind == "url":
            return server.url is not None and _url_matches(self.words[0], server.url)
        return self.words == ((server.name,) if self.kind == "name" else server.command)


def server_patterns(node: Node, file: ConfigFile) -> frozenset[ServerPattern]:
    return frozenset(server_pattern(item, file) for item in node.items)


def server_pattern(node: Node, file: ConfigFile) -> ServerPattern:
    entries = node.entries if node.is_table else (("name", node),)
    kind = _KINDS.get(fold(entries[0][0]).removeprefix("server")) if len(entries) == 1 else None
    if kind is None:
        raise node.mismatch("exactly one of serverName, serverCommand and serverUrl")
    value = entries[0][1]
    return ServerPattern(kind, readers.texts(value, file) if kind == "command" else (readers.text(value, file),))


def _refusal(server: ServerConfig, allowed: Sequence[Setting], denied: Sequence[Setting]) -> str | None:
    """Why the lists refuse the server, if they do. With no allow list, every server that is not denied is admitted."""
    for setting in denied:
        if setting.value.matches(server):
            return f"deniedMcpServers names it ({setting.source})"
    patterns: list[ServerPattern] = [pattern for setting in allowed for pattern in setting.value]
    # Anyone can choose a server's name, so names count only if no pattern matches by command or URL.
    by_target = [pattern for pattern in patterns if pattern.kind == ("command" if server.command else "url")]
    if allowed and not any(pattern.matches(server) for pattern in by_target or patterns):
        return f"it is not in allowedMcpServers ({allowed[-1].source})"
    return None


def _url_matches(pattern: str, url: str) -> bool:
    """Match part by part, so that a `*` in the host cannot reach into the path. No path means any path."""
    wanted, actual = _url_parts(pattern, default_path="*"), _url_parts(url, default_path="/")
    globs = (part.replace("[", "[[]").replace("?", "[?]") for part in wanted)  # only `*` is special
    return all(map(fnmatchcase, actual, globs))


def _url_parts(url: str, default_path: str) -> tuple[str, str, str, str]:
    """The scheme, the host, the port unless it is the usual one, and the rest."""
    scheme, _, rest = url.partition("://") if "://" in url else ("*", "", url)
    end = min((rest.index(mark) for mark in "/?#\\" if mark in rest), default=len(rest))
    authority = rest[:end].rpartition("@")[2].lower()
    host, colon, port = authority.rpartition(":")
    if not colon or "]" in port:
        host, port = authority, "*" if authority == "*" else ""
    usual = {"http": "80", "https": "443"}.get(scheme.lower())
    return scheme.lower(), host.rstrip("."), "" if port == usual else port, rest[end:] or default_path
