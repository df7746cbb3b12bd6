"""Command hooks, from settings and from agents."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from capgraph.config import kinds
from capgraph.config.fields import Field, Schema
from capgraph.config.files import ConfigFile
from capgraph.config.rules import read_rule
from capgraph.config.spelling import fold, near_miss
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.trust import Gate
from capgraph.core.diagnostics import Level
from capgraph.core.rules import Rule
from capgraph.core.settings import Hook

Event = Literal["PreToolUse", "PermissionRequest", "PostToolUse"]

_EVENTS: dict[str, Event] = {
    "pretooluse": "PreToolUse",
    "permissionrequest": "PermissionRequest",
    "posttooluse": "PostToolUse",
}


def _matcher(node: Node, file: ConfigFile) -> str:
    matcher = "|".join(kinds.texts(node, file)).strip()
    try:
        if not re.fullmatch(r"\*|[\w|, -]*", matcher):
            re.compile(matcher)
    except (re.error, RecursionError, OverflowError) as error:
        raise Malformed(f"not a regular expression: {error}", node.line, "write `.*` for any text") from None
    return matcher


def _condition(node: Node, file: ConfigFile) -> Rule:
    return read_rule(kinds.text(node, file), node.line, file)


_HOOK = Schema(
    (
        Field("matcher", _matcher, guards=True),
        Field("hooks", kinds.subtree, each="item", guards=True),
        Field("type", kinds.word),
        Field("command", kinds.word, guards=True),
        Field("args", kinds.texts, guards=True),
        Field("timeout", kinds.seconds),
        Field("if", _condition, "condition"),
        Field("async", kinds.boolean),
    ),
    foreign="description name id once shell statusMessage prompt model url headers allowedEnvVars",
)


def read_hooks(name: str, groups: Node, file: ConfigFile, gate: Gate, subject: str = "") -> Iterator[Hook]:
    """The hooks of the event `name` that may run."""
    event = _EVENTS.get(fold(name))
    if event is None:
        if meant := near_miss(name, _EVENTS.values()):
            file.report("error", f"unknown hook event `{name}`", groups.line, f"did you mean `{meant}`?")
        else:
            remedy = f"only {', '.join(_EVENTS.values())} hooks run; keep it if another tool reads it"
            file.report("note", f"`{name}` hooks are not run", groups.line, remedy)
        return
    for group in groups.items:
        for hook in _read_group(event, group, file, ""):
            content = {"matcher": hook.matcher, "if": hook.condition and hook.condition.text, "command": hook.command}
            content = {key: value for key, value in content.items() if value}
            source = hook.source or file.at(None)
            if not file.needs_trust or gate.admits(f"{subject}hooks.{event}", content, source, [hook.command]):
                yield hook


def _read_group(event: Event, node: Node, file: ConfigFile, matcher: str) -> Iterator[Hook]:
    """A matcher with a list of hooks, or one hook that may have a matcher of its own."""
    level: Level = "warning" if event == "PostToolUse" else "error"
    table = Node((("command", node),), node.line) if isinstance(node.value, str) else node
    own = replace(file, diagnostics=[])
    settings = list(_HOOK.read(table, own))
    file.diagnostics.extend(
        replace(found, level=level) if found.level == "error" else found for found in own.diagnostics
    )
    if any(found.level == "error" for found in own.diagnostics):
        return
    values = {setting.field.key: setting.value for setting in settings}
    matcher = values.get("matcher", matcher)
    if table.get("hooks") is not None or "hooks" in values:
        for inner in (setting.value for setting in settings if setting.field.key == "hooks"):
            yield from _read_group(event, inner, file, matcher)
    elif values.get("type", "command") != "command":
        message = f"a `{values['type']}` hook is not run"
        file.report("warning", message, node.line, "use a command hook, or a deny or ask rule")
    elif "command" not in values:
        file.report(level, f"a {event} hook has no command", node.line, 'add "command", or remove the hook')
    elif values.get("async") and event != "PostToolUse":
        message = f"an async {event} hook cannot decide anything, and is not run"
        file.report("note", message, node.line, "remove `async` to have it run before the call")
    else:
        yield Hook(
            event=event,
            command=_command_line(values["command"], values.get("args", ())),
            matcher=matcher,
            condition=values.get("if"),
            timeout=values.get("timeout", 600),
            source=file.at(next(setting.node.line for setting in settings if setting.field.key == "command")),
        )


def _command_line(command: str, arguments: tuple[str, ...]) -> str:
    """With `args` each word stands as it is, but for `${NAME}`, which the shell is left to fill in."""
    if not arguments:
        return command
    return " ".join('"' + re.sub(r'[\\"`]|\$(?!\{\w+\})', r"\\\g<0>", word) + '"' for word in (command, *arguments))
