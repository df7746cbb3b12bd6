"""Command hooks, from settings and from agents."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec.structs import replace

from capgraph.config import kinds
from capgraph.config.fields import Field, Schema, Setting
from capgraph.config.files import ConfigFile
from capgraph.config.rules import read_rule
from capgraph.config.slips import report_misspelt
from capgraph.config.spelling import fold, near_miss
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.trust import TrustGate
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
        if re.fullmatch(r"\*|[\w|, -]*", matcher):
            report_misspelt(re.findall(r"[\w-]+", matcher), node.line, file)
        else:
            re.compile(matcher)
    except (re.error, RecursionError, OverflowError) as error:
        raise Malformed(f"not a regular expression: {error}", node.line, "write `.*` for any text") from None
    if re.fullmatch(r"\w+\(.*[ :].*\)", matcher):
        remedy = f'write "matcher": "{matcher.partition("(")[0]}", and "if": "{matcher}" in the hook'
        file.report("warning", "a matcher sees only the tool's name, so this one never matches", node.line, remedy)
    return matcher


def _condition(node: Node, file: ConfigFile) -> Rule:
    rule = read_rule(kinds.text(node, file), node.line, file)
    report_misspelt([rule.tool], node.line, file)
    return rule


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


def read_hooks(settings: Iterable[Setting], gate: TrustGate, subject: str = "") -> tuple[Hook, ...]:
    """The hooks that may run, from settings named after their events. One that several files give runs once."""
    hooks: dict[tuple[str, ...], Hook] = {}
    other_events: dict[str, list[Setting]] = {}
    for setting in settings:
        file = setting.file
        if event := _EVENTS.get(fold(setting.name)):
            for hook in (hook for group in setting.node.items for hook in _read_group(event, group, file, "")):
                if not file.needs_trust or _admitted(hook, gate, subject, file):
                    hooks.setdefault((event, hook.matcher, hook.command, str(hook.condition)), hook)
        elif meant := near_miss(setting.name, _EVENTS.values()):
            file.report("error", f"unknown hook event `{setting.name}`", setting.node.line, f"did you mean `{meant}`?")
        else:
            other_events.setdefault(file.path, []).append(setting)
    for ignored in other_events.values():
        message = f"hooks for these events are not run: {', '.join(setting.name for setting in ignored)}"
        ignored[0].file.report("note", message, ignored[0].node.line, f"only {', '.join(_EVENTS.values())} hooks are")
    return tuple(hooks.values())


def _admitted(hook: Hook, gate: TrustGate, subject: str, file: ConfigFile) -> bool:
    parts = {"matcher": hook.matcher, "if": hook.condition and hook.condition.text, "command": hook.command}
    content = {key: value for key, value in parts.items() if value}
    return gate.admits(f"{subject}hooks.{hook.event}", content, hook.source or file.at(None), [hook.command])


def _read_group(event: Event, node: Node, file: ConfigFile, matcher: str) -> Iterator[Hook]:
    """A matcher with a list of hooks, or one hook that may have a matcher of its own."""
    level: Level = "warning" if event == "PostToolUse" else "error"
    if not node.value:
        return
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
