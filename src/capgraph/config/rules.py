"""Permission rules in files. One that restricts and has a typo is read both ways, so that a typo loses no deny."""

import re
from collections.abc import Collection, Iterable, Iterator

from capgraph.config.files import ConfigFile
from capgraph.config.spelling import builtin_meant, fold, is_known
from capgraph.config.syntax.nodes import Malformed
from capgraph.config.variables import spelt_as_place
from capgraph.core.diagnostics import did_you_mean
from capgraph.core.paths import posix
from capgraph.core.rules import Rule
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.parse import kind_of, parse_rule, pattern_of

_PASTED = str.maketrans({"\xa0": " ", "\u200b": "", "\u2060": "", "\ufeff": ""})
"""What comes along, unseen, with text copied from a web page."""


def read_rule(text: str, line: int | None, file: ConfigFile) -> Rule:
    visible = (text if text.isascii() else text.translate(_PASTED)).strip()
    try:
        rule = parse_rule(visible, file.at(line), file.base)
        if visible == text.strip():
            return rule
        file.report("warning", f"rule {text!r} holds an invisible character", line, f"type it again as {visible}")
        is_path = kind_of(rule) in ("read", "edit") and visible.partition("(")[0] == text.partition("(")[0]
        return parse_rule(text, file.at(line), file.base) if is_path else rule  # a file's name may really have one
    except RuleError as error:
        raise Malformed(str(error), line, error.remedy) from None


_BARE_PATH = re.compile(r"\.[\w/]|\*\.\w|/|[\w*-]+/(?:\*\*|\*\.|$)")
"""Such as `.env`, `*.pem` or `secrets/**`, but not `github/*`, which is how VS Code names a server's tools."""
_WINDOWS_SEPARATOR = re.compile(r"\\++(?=[\w.]|\*\*|\*\.)")
"""A backslash that cannot be meant as an escape: one before a letter, a dot, `**` or `*.`."""


def misspelt(rule: Rule) -> str | None:
    """The built-in that its name is a typo for."""
    return builtin_meant(rule.tool)


def report_misspelt(names: Iterable[str], line: int | None, file: ConfigFile) -> list[str]:
    """Warn of each name that is a typo for a built-in's, and give those built-ins."""
    typos = {name: meant for name in names if (meant := builtin_meant(name))}
    for name, meant in typos.items():
        file.report("warning", f"`{name}` is not a built-in tool", line, f"did you mean {meant}?")
    return list(typos.values())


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
