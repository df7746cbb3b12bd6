"""Command hooks, from settings and from agents."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config import readers
from capgraph.config.commands import files_reached, repeats_policy
from capgraph.config.files import ConfigFile
from capgraph.config.rules import read_rule, report_misspelt
from capgraph.config.schema import Schema, Setting, build, by_key
from capgraph.config.spelling import builtin_meant, fold, near_miss
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.trust import TrustGate
from capgraph.core.keys import Key
from capgraph.core.rules import Rule
from capgraph.core.settings import Hook

Event = Literal["PreToolUse", "PermissionRequest", "PostToolUse"]

EVENTS: dict[str, Event] = {fold(event): event for event in get_args(Event)}
"""The events whose hooks run, by their folded names."""
_NAMES = r"\*|[\w|, -]*"
"""A matcher that lists tool names, and is not a regular expression."""


def _matcher(node: Node, file: ConfigFile) -> str:
    matcher = "|".join(readers.texts(node, file)).strip()
    try:
        if re.fullmatch(_NAMES, matcher):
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
    rule = read_rule(readers.text(node, file), node.line, file)
    report_misspelt([rule.tool], node.line, file)
    return rule


class HookTable(Struct, frozen=True, kw_only=True):
    matcher: Annotated[
        str, Key("Tool names joined by `|`, or a regular expression. By default, all.", read=_matcher, strict=True)
    ] = ""
    command: Annotated[str | None, Key("A shell command, run in the project root.", strict=True)] = None
    args: Annotated[
        tuple[str, ...] | None,
        Key(
            "With these, `command` is a program, and no shell splits it.", read=readers.text, replaces=True, strict=True
        ),
    ] = None
    condition: Annotated[
        Rule | None, Key("One rule, which the call must match.", name="if", also="condition", read=_condition)
    ] = None
    timeout: Annotated[float, Key("In seconds.")] = 600
    type: Annotated[str, Key("Only `command` hooks are run.")] = "command"
    is_async: Annotated[bool, Key("Such a hook runs only after a call, and is waited for.", name="async")] = False
    hooks: Annotated[tuple[Node, ...], Key("Several hooks under one `matcher`.", strict=True)] = ()


HOOK = Schema(HookTable, foreign="description name id once shell statusMessage prompt model url headers allowedEnvVars")


def read_hooks(settings: Iterable[Setting], gate: TrustGate, subject: str = "") -> tuple[Hook, ...]:
    """The hooks in the entries of `hooks` tables. A hook that several files give runs once."""
    hooks: dict[tuple[str, ...], Hook] = {}
    other_events: dict[str, list[Setting]] = {}
    for setting in settings:
        file = setting.file
        if event := EVENTS.get(fold(setting.name)):
            for written in (hook for group in setting.node.items for hook in _read_group(event, group, file, "")):
                hook = _with_trust(_with_typos_read(written, file), gate, subject, file)
                key = event, hook.matcher, hook.command, str(hook.condition)
                if (key not in hooks or hooks[key].held) and not (hook.held and event == "PermissionRequest"):
                    hooks[key] = hook
        elif meant := near_miss(setting.name, EVENTS.values()):
            file.report("error", f"unknown hook event `{setting.name}`", setting.node.line, f"did you mean `{meant}`?")
        elif {*map(repeats_policy, _commands(setting.node))} != {True}:
            other_events.setdefault(file.path, []).append(setting)
    for ignored in other_events.values():
        message = f"hooks for these events are not run: {', '.join(setting.name for setting in ignored)}"
        ignored[0].file.report("note", message, ignored[0].node.line, f"only {', '.join(EVENTS.values())} hooks are")
    return tuple(hooks.values())


def _commands(event: Node) -> Iterator[str]:
    for group in event.items:
        for hook in (group.get("hooks") or group).items:
            yield str((hook.get("command") or hook).value)


def _with_trust(hook: Hook, gate: TrustGate, subject: str, file: ConfigFile) -> Hook:
    """A project's hook needs trust, and so does a user's hook that would run one of the project's files."""
    if hook.held:
        return hook
    parts = {"matcher": hook.matcher, "if": hook.condition and hook.condition.text, "command": hook.command}
    content: dict[str, object] = {key: value for key, value in parts.items() if value}
    what, words = f"{subject}hooks.{hook.event}", [hook.command]
    if not file.needs_trust:
        if file.names_project(hook.command):
            return hook
        content["project files"] = files_reached(file.place.root, words, "", {})
    is_claim = file.needs_trust or content["project files"]
    if is_claim and not gate.admits(what, content, hook.source or file.at(None), words):
        return replace(hook, held="untrusted")
    return replace(hook, scripts=gate.pins(words))


def _with_typos_read(hook: Hook, file: ConfigFile) -> Hook:
    """Attach the hook's reading with misspelt built-ins corrected, so that a guard on `bash` guards Bash."""
    meant, rule = hook, hook.condition
    if re.fullmatch(_NAMES, hook.matcher):
        meant = replace(meant, matcher=re.sub(r"[\w-]+", lambda name: builtin_meant(name[0]) or name[0], hook.matcher))
    if rule and (tool := builtin_meant(rule.tool)):
        with suppress(Malformed):
            meant = replace(meant, condition=read_rule(tool + rule.text.removeprefix(rule.tool), None, file))
    return hook if meant == hook else replace(hook, meant=meant)


def _read_group(event: Event, node: Node, file: ConfigFile, matcher: str) -> Iterator[Hook]:
    """A matcher with a list of hooks, or one hook that may have a matcher of its own."""
    if not node.value:
        return
    table = Node((("command", node),), node.line) if isinstance(node.value, str) else node
    own = file.buffered()
    settings = list(HOOK.read(table, own))
    file.diagnostics.extend(own.diagnostics)
    if own.errors:
        return
    entry = build(HookTable, settings, matcher=matcher)
    hook = Hook(event=event, command="", matcher=entry.matcher, condition=entry.condition, timeout=entry.timeout)
    if table.get("hooks") is not None or entry.hooks:
        for inner in entry.hooks:
            yield from _read_group(event, inner, file, entry.matcher)
    elif entry.type != "command":
        guards = not entry.is_async and (event == "PreToolUse" or (event, entry.type) == ("PostToolUse", "http"))
        message = f"a `{entry.type}` hook is not run" + (", so the calls that it guards ask" if guards else "")
        file.report("warning", message, node.line, "use a command hook, or a deny or ask rule")
        if guards:
            yield replace(hook, command=f"a {entry.type} hook", source=file.at(node.line), held="unsupported")
    elif entry.command is None:
        file.report("error", f"a {event} hook has no command", node.line, 'add "command", or remove the hook')
    elif entry.is_async and event != "PostToolUse":
        message = f"an async {event} hook cannot decide anything, and is not run"
        file.report("note", message, node.line, "remove `async` to have it run before the call")
    elif not repeats_policy(command := _command_line(entry.command, entry.args)):
        yield replace(hook, command=command, is_async=entry.is_async, source=by_key(settings)["command"][-1].source)


def _command_line(command: str, arguments: tuple[str, ...] | None) -> str:
    """With `args`, quote each word so that the shell expands nothing in it but `${NAME}`."""
    if arguments is None:
        return command
    return " ".join('"' + re.sub(r'[\\"`]|\$(?!\{\w+\})', r"\\\g<0>", word) + '"' for word in (command, *arguments))
