"""Moving a host's servers and restrictions into the policy, for one project.

What the project's files define moves to its `capgraph.toml`. Secrets must not be committed, so each goes to the user's
private settings for the project, and a variable takes its place. What the user's own files define is copied to
the private settings, and switched off in the host for this project.
"""

import os
import re
from collections.abc import Callable, Iterable
from itertools import chain, count, pairwise
from typing import Any

from capgraph.config.commands import is_own_gateway
from capgraph.config.dialects.translation import Translation
from capgraph.config.files import ConfigFile
from capgraph.config.load import Config
from capgraph.config.mcp_files import ENTRY, GATEWAY, ServerDraft
from capgraph.config.rules import read_rule
from capgraph.config.scopes import PROJECT_FILE, private_settings
from capgraph.config.syntax.nodes import Malformed
from capgraph.config.variables import REFERENCE, referenced
from capgraph.core.redaction import Redactor
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json
from capgraph.hosts.edits import EditPlan
from capgraph.hosts.settings import HostSettings
from capgraph.system.folders import user_folder

_TARGET = ("command", "args", "url", "env", "env_vars", "headers", "cwd", "bearer_token_env_var", "env_http_headers")
"""The keys that say which server an entry starts. Entries that agree in these are the same server."""
_TOOL_LISTS = ("enabled_tools", "disabled_tools")
_CREDENTIALS = {"headers", "bearer_token_env_var", "env_http_headers", "headers_helper"}
_PLAIN_URL = r"https?://[\w.:-]+(?:/[a-z/._-]*\d?)*"
"""A URL with no query, and with no part that could be a key."""
_PACKAGE = r"(?=.*[g-z])[a-z][a-z0-9]{,11}(?:-[a-z0-9]{1,12})+"
"""A package's name, such as mcp-server-sqlite3. It must have a letter that is no hex digit, unlike a UUID."""


class Migration:
    """`known` are the servers that capgraph reads already, and that are not about to be moved."""

    def __init__(self, plan: EditPlan, config: Config, known: Iterable[ServerDraft]) -> None:
        self._plan = plan
        self._config = config
        self._shared = os.path.join(plan.place.root, PROJECT_FILE)
        self._private = private_settings(plan.place.root)
        self._known = {
            entry.name: (entry.plain(), entry.file.needs_trust)
            for entry in known
            if not entry.amends and entry.name != GATEWAY
        }
        """Each server's entry, and whether a project's file defines it."""

    @property
    def variables(self) -> list[str]:
        """The variables that the servers take from the environment."""
        names: set[str] = set()
        for entry, _ in self._known.values():
            names |= {*referenced(str(entry)), *entry.get("env_vars", ()), *entry.get("env_http_headers", {}).values()}
            names |= {entry["bearer_token_env_var"]} if "bearer_token_env_var" in entry else set()
        return sorted(names - {"HOME", "PATH", "PWD", "USER", *(self._plan[self._private].get("env") or ())})

    def add(self, host: HostSettings) -> None:
        entries, names = host.direct_entries(), {}
        for name in dict.fromkeys(entry.name for entry in entries):
            same = [entry for entry in entries if entry.name == name]
            if why := next(filter(None, map(why_unmovable, same)), None):
                message = f"server `{name}` stays in {host.title}, beside the gateway: {why}"
                self._plan.note("warning", message, same[-1].source, "write it under [mcp] in capgraph.toml by hand")
            else:
                names[name] = self._move(same, host)
                for what, source in host.references_to(name, self._config):
                    message = f"{what} names tools of `{name}`, and {host.title} now has them as the gateway's"
                    self._plan.note("warning", message, source, "add the gateway's names for them there")
        for file, translation in (*host.translations, *host.other_restrictions()):
            self._move_rules(file, translation, names)

    def _move(self, entries: list[ServerDraft], host: HostSettings) -> str:
        """Move one server: the complete entry of highest precedence, and any amendments. Returns its new name."""
        plan, name = self._plan, entries[0].name
        plan.host = None
        whole = [entry for entry in entries if not entry.amends]
        ours = self._define(whole[-1], host) if whole else name
        for entry in (entry for entry in entries if entry.amends):
            self._amend(ours, entry.file, self._storable(ours, entry))
        plan.host = host.name
        for entry in (entry for entry in entries if entry.file.needs_trust):
            path, places = entry.file.path, ((host.servers_key, name), ("servers", name))
            plan.set(path, next((keys for keys in places if plan[path].get(*keys)), (name,)), None)
        users = [entry for entry in whole if not entry.file.needs_trust]
        if users and not host.switch_off(users[-1]):
            message = f"server `{name}` is now behind the gateway, but {host.title} still starts it directly too"
            plan.note("warning", message, users[-1].source, f"switch it off in {host.title}'s settings")
        return ours

    def _define(self, entry: ServerDraft, host: HostSettings) -> str:
        """Hosts that define the same server under the same name share one entry. A different server gets a suffix."""
        given, path = entry.plain(), self._destination(entry.file)
        suffixed = (f"{entry.name}-{host.name}{number if number > 1 else ''}" for number in count(1))
        names = chain([entry.name], suffixed)
        name = next(each for each in names if each not in self._known or self._is_same(self._known[each][0], given))
        known, is_projects = self._known.get(name, (None, False))
        if known is not None and (is_projects or not entry.file.needs_trust):
            self._amend(name, entry.file, {key: given[key] for key in _TOOL_LISTS if key in given})
            return name
        stored = self._storable(name, entry)
        self._known[name] = stored, entry.file.needs_trust
        if amendment := self._plan[path].get("mcp", name):  # the policy amended the host's entry, and still wins
            overridden = {field.key for key in amendment if (field := ENTRY.field(key))} - {"disabled_tools"}
            self._known[name] = dict(amendment), entry.file.needs_trust
            self._amend(name, entry.file, {key: value for key, value in stored.items() if key not in overridden})
        else:
            self._plan.set(path, ("mcp", name), stored)
        if name != entry.name:
            self._rename_rules(entry, name)
        self._note_losses(entry, name)
        return name

    def _rename_rules(self, entry: ServerDraft, name: str) -> None:
        """Copy the rules and quotas on a server's old name to its new name, so that renaming loosens nothing."""
        self._plan.note("note", f"server `{entry.name}` is now `{name}`, since another has its name", entry.source)
        for verdict, rules in (("deny", self._config.policy.deny), ("ask", self._config.policy.ask)):
            for rule in rules:
                if (renamed := _with_server_names(rule.text, {entry.name: name})) != rule.text:
                    self._plan.add(self._destination(entry.file), ("permissions", verdict), renamed)
        for origin in (user_folder("config", PROJECT_FILE), self._shared, self._private):
            path = self._destination(entry.file) if origin == self._shared else self._private
            for table, key in (("rules", "deny"), ("rules", "ask"), ("quotas", "tool")):
                for item in self._plan[origin].items(table):
                    text = item.get(key) if isinstance(item, dict) else None
                    if isinstance(text, str) and (renamed := _with_server_names(text, {entry.name: name})) != text:
                        self._plan.add(path, (table,), item | {key: renamed})

    def _note_losses(self, entry: ServerDraft, name: str) -> None:
        given = entry.plain()
        if "url" in given and not _CREDENTIALS & given.keys():
            remedy = f"if it needs a sign-in, run `capgraph login {name}`"
            self._plan.note("note", f"server `{name}` is remote", entry.source, remedy)
        for key, node in entry.node.entries:
            if not ENTRY.field(key) and key not in ("oauth", "description") and node.value:
                self._plan.note("note", f"server `{name}`: `{key}` is not carried over", entry.file.at(node.line))

    def _amend(self, name: str, file: ConfigFile, given: Json) -> None:
        """Apply these keys to a known server. Where both limit its tools, both limits hold."""
        known, path = self._known.get(name, ({}, False))[0], self._destination(file)
        for key, value in given.items():
            if key == "disabled_tools":
                for tool in (tool for tool in value if tool not in known.get(key, ())):
                    self._plan.add(path, ("mcp", name, key), tool)
                continue
            if key == "enabled_tools" and key in known:
                value = [tool for tool in known[key] if tool in value]
            if known.get(key) != value:
                known[key] = value
                self._plan.set(path, ("mcp", name, key), value)

    def _storable(self, name: str, entry: ServerDraft) -> Json:
        """The entry for its new file: a project's has its secrets taken out, and a user's has absolute file paths."""
        folder = os.path.dirname(entry.file.path)

        def anchored(label: str, text: str) -> str:
            return re.sub(r"(?<=\$\{file:)(?![/~])", lambda _: folder + os.sep, text)

        def hidden(label: str, text: str) -> str:
            start, end = _secret_span(entry.name, label, text)
            if start == end:
                return text
            stem = re.sub(r"\W+", "_", f"MCP_{name}_{label.lstrip('-') or 'SECRET'}").upper()
            variables, secret = (stem if n == 1 else f"{stem}_{n}" for n in count(1)), text[start:end]
            variable = next(each for each in variables if self._plan[self._private].get("env", each) in (None, secret))
            self._plan.set(self._private, ("env", variable), secret)
            message = f"server `{name}` takes ${{{variable}}} from your private settings"
            self._plan.note("note", message, entry.source, "others set that variable themselves")
            return f"{text[:start]}${{{variable}}}{text[end:]}"

        return _with_values(entry.plain(), hidden if entry.file.needs_trust else anchored)

    def _is_same(self, known: Json, given: Json) -> bool:
        secrets = self._plan[self._private].get("env") or {}

        def spelt_out(label: str, text: str) -> str:
            return re.sub(r"\$\{(?:env:)?(\w+)(?::-)?\}", lambda name: secrets.get(name[1], f"${{{name[1]}}}"), text)

        def target(entry: Json) -> Json:
            entry = _with_values({key: entry[key] for key in _TARGET if entry.get(key)}, spelt_out)
            env = {name: f"${{{name}}}" for name in entry.pop("env_vars", ())} | entry.get("env", {})
            return entry | {"env": env, "args": entry.get("args", [])}

        return target(known) == target(given)

    def _move_rules(self, file: ConfigFile, translation: Translation, names: dict[str, str]) -> None:
        plan, path = self._plan, self._destination(file)
        plan.host = None
        for verdict, node in translation.rules:
            rule = _with_server_names(str(node.value), names)
            if verdict == "ask" and "(" not in rule and not rule.startswith("mcp__"):
                message = f"asking about every {rule} call is left to this host, since a rule would make it ask twice"
                plan.note("note", message, file.at(node.line), f'add "{rule}" to `ask` to have it in every host')
                continue
            try:
                read_rule(rule, node.line, file)
            except Malformed as fault:
                plan.note("warning", f"{rule} is not carried over: {fault}", file.at(node.line), fault.remedy)
                continue
            is_about_gateway = rule.split("__")[:2] == ["mcp", GATEWAY]
            if not is_about_gateway and rule not in plan[self._shared].items("permissions", verdict):
                plan.add(path, ("permissions", verdict), rule)
        for gap in translation.gaps:
            plan.note("warning", str(gap.value), file.at(gap.line), "add a rule to capgraph.toml if it matters")

    def _destination(self, origin: ConfigFile) -> str:
        return self._shared if origin.needs_trust else self._private


def _with_server_names(rule: str, names: dict[str, str]) -> str:
    return re.sub(r"^mcp__(.+?)(?=__|\(|$)", lambda match: f"mcp__{names.get(match[1], match[1])}", rule)


def why_unmovable(entry: ServerDraft) -> str | None:
    given = entry.plain()
    keys = {key for key, _ in entry.node.entries} | {key for key, _ in (entry.node.get("oauth") or entry.node).entries}
    if entry.fault:
        return str(entry.fault)
    if own := keys & {"authProviderType", "clientSecret", "auth", "bearer_token", "experimental_environment"}:
        return f"capgraph has no equivalent of `{min(own)}`"
    if "${input:" in str(given):
        return "the editor prompts for one of its values"
    if entry.file.needs_trust and "${file:" in str(given):
        return "a project's entry cannot take a value from a file"
    if entry.file.needs_trust and any(_has_tangled_secret(label, text) for label, text in _values(given)):
        return "it has a secret that cannot be told apart from its variables"
    return "it is another gateway" if is_own_gateway(entry.argv, entry.file.place.root) else None


def _values(entry: Json) -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []

    def collect(label: str, text: str) -> str:
        found.append((label, text))
        return text

    _with_values(entry, collect)
    return found


def _with_values(entry: Json, change: Callable[[str, str], str]) -> Json:
    """Apply `change(label, text)` to each text that could hold a secret. A label is a key, or the option before."""

    def changed(key: str, value: Any) -> Any:
        if key in ("env", "headers"):
            return {name: change(name, text) for name, text in value.items()}
        if key == "args":
            pairs = pairwise(["", *value])
            return [change(before if re.fullmatch(r"-[\w-]+", before) else "", word) for before, word in pairs]
        return change("", value) if key in ("url", "command", "headers_helper") else value

    return {key: changed(key, value) for key, value in entry.items()}


def _secret_span(server: str, label: str, text: str) -> tuple[int, int]:
    """The start and end of a secret in the text, recognised by its label or its shape, or else by looking random.

    A text that only looks random is no secret if it could be a command, a path or a package, which `trust` must show.
    """
    if REFERENCE.search(text):
        return 0, 0
    masked = Redactor(os.environ).value(text, label.lstrip("-"))
    is_argument = not label or label.startswith("-")
    if masked == text and not re.fullmatch(_PACKAGE if is_argument else _PLAIN_URL, text):
        config = ServerConfig(name=server, command=(text,), env={} if is_argument else {label: text})
        masked = Redactor(servers=[config], for_review=True).text(text)
    if masked == text:
        return 0, 0
    head, tail = masked.partition("***")[0], masked.rpartition("***")[2]
    if not (text.startswith(head) and text.endswith(tail)):
        head = tail = ""
    scheme = re.match(r"(?i)(?:bearer|basic) ", text)
    return max(len(head), scheme.end() if scheme else 0), len(text) - len(tail)


def _has_tangled_secret(label: str, text: str) -> bool:
    """A secret cannot be cut out of a text that has variables, so a server with such a text is not moved."""
    matches = list(REFERENCE.finditer(text))
    defaults = [(match[2], match[3]) for match in matches if match[3]]
    bare, redactor = REFERENCE.sub("${X}", text), Redactor()
    is_in_default = any(redactor.value(value, label.lstrip("-") or name) != value for name, value in defaults)
    return is_in_default or (bool(matches) and redactor.text(bare) != bare)
