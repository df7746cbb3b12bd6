"""Rules that do not say what was meant. One that restricts is read both ways, so that a slip costs no deny."""

import re
from collections.abc import Collection, Iterable, Iterator

from capgraph.config.files import ConfigFile
from capgraph.config.rules import read_rule
from capgraph.config.spelling import fold, near_miss
from capgraph.config.variables import spelt_as_place
from capgraph.core.diagnostics import did_you_mean
from capgraph.core.paths import posix
from capgraph.core.rules import Rule
from capgraph.core.tools import BUILTIN_NAMES
from capgraph.policy.rules import kind_of, pattern_of

_BUILTINS = sorted(BUILTIN_NAMES)
_OTHER_PRODUCTS = frozenset(
    """
    Artifact BashOutput EndConversation EnterWorktree ExitWorktree KillBash KillShell LS LSP ListMcpResourcesTool
    Monitor MultiEdit NotebookRead ReadMcpResourceTool ScheduleWakeup Skill SlashCommand TaskGet TodoRead WebSearch
    Workflow
    """.split()  # noqa: SIM905
)
_BARE_PATH = re.compile(r"\.[\w/]|\*\.\w|/|[\w*-]+/(?:\*\*|\*\.|$)")
"""Such as `.env`, `*.pem` or `secrets/**`, but not `github/*`, which is how VS Code names a server's tools."""
_WINDOWS_SEPARATOR = re.compile(r"\\++(?=[\w.]|\*\*|\*\.)")
"""A backslash that cannot be meant as an escape: one before a letter, a dot, `**` or `*.`."""


def is_known(word: str) -> bool:
    name = word.partition("(")[0].strip()
    return name in BUILTIN_NAMES or name in _OTHER_PRODUCTS or name == "Task" or name.startswith("mcp__")


def misspelt(rule: Rule) -> str | None:
    """The built-in that its name is a slip for."""
    return _builtin_meant(rule.tool)


def report_misspelt(names: Iterable[str], line: int | None, file: ConfigFile) -> list[str]:
    """Warn of each name that is a slip for a built-in's, and give those built-ins."""
    slips = {name: meant for name in names if (meant := _builtin_meant(name))}
    for name, meant in slips.items():
        file.report("warning", f"`{name}` is not a built-in tool", line, f"did you mean {meant}?")
    return list(slips.values())


def _builtin_meant(name: str) -> str | None:
    return None if is_known(name) or "*" in name else near_miss(name, _BUILTINS)


def also_meant(rule: Rule, file: ConfigFile, *, sparing: bool = False) -> Iterator[Rule]:
    """Further readings of a rule that restricts, each reported. Raises `Malformed`.

    `sparing` takes no whole built-in away on a guess: in a session's deny list, `Cash` may be a tool from code.
    """
    line = rule.source.line if rule.source else None
    if rule.argument and rule.argument.startswith("!"):  # an exemption, whose second reading would allow more
        return
    if rule.argument is None and _BARE_PATH.match(rule.tool):
        meant = read_rule(f"Read({rule.tool})", line, file)
        file.report("warning", f"{rule} names no tool, and is read as {meant}", line, f"write {meant}")
        yield meant
        return
    if tool := misspelt(rule):
        if sparing and rule.argument is None and fold(tool) != fold(rule.tool):
            file.report("warning", f"{rule} matches no tool", line, f"did you mean {tool}?")
            return
        file.report("warning", f"{rule} names no built-in tool, and is read as {tool}", line, f"write {tool}")
        rule = read_rule(tool + rule.text.removeprefix(rule.tool), line, file)
        yield rule
    if pattern := _meant_path(rule):
        meant = read_rule(f"{rule.tool}({pattern})", line, file)
        message = f"{rule} is also read as {meant}: a path in a rule has no variables, and `/` between its names"
        file.report("warning", message, line, f"write {meant}")
        yield meant


def also_meant_in_code(rules: Iterable[Rule], tools: Collection[str], file: ConfigFile) -> Iterator[Rule]:
    """The same for the rules that a program gives, beside these tools of its own."""
    for rule in (rule for rule in rules if rule.tool not in tools):
        is_accounted_for = is_known(rule.tool) or "*" in rule.tool or misspelt(rule)
        if not is_accounted_for and (near := did_you_mean(rule.tool, tools)):
            file.report("warning", f"{rule} matches no tool", None, f"did you mean {near}?")
        with file.reporting("error"):
            yield from also_meant(rule, file, sparing=True)


def _meant_path(rule: Rule) -> str | None:
    if kind_of(rule) not in ("read", "edit"):
        return None
    written = pattern_of(rule)
    if posix(written) != written:  # a path from a drive is understood as it is
        return None
    meant = spelt_as_place(written if "/" in written else _WINDOWS_SEPARATOR.sub("/", written))
    return meant if meant != written else None
