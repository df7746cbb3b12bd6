"""Rules that do not mean what they seem to, and rules that have no effect because another rule covers them."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from capgraph.config.load import Config
from capgraph.core.actions import Action, Runs
from capgraph.core.diagnostics import Diagnostic, Source
from capgraph.core.rules import Rule
from capgraph.core.text import some
from capgraph.core.tools import SHELL_TOOLS
from capgraph.core.workspace import Workspace
from capgraph.policy.comparison import Covering, listed
from capgraph.policy.globs import is_glob
from capgraph.policy.policy import Policy
from capgraph.policy.rules.commands import CommandMatcher, is_everything
from capgraph.policy.rules.index import RuleList
from capgraph.policy.rules.matcher import Entry
from capgraph.policy.rules.parse import kind_of, pattern_of
from capgraph.policy.rules.paths import shown
from capgraph.shell.analysis import analyse
from capgraph.shell.powershell import analyse_powershell

FILLER = "zq7any0qz"
"""Stands for a wildcard in a sample command. No real rule spells it out."""

Fault = tuple[str, str]
"""The problem, worded to follow the rule's text, and its remedy."""

_KEYWORD = r"(if|then|elif|else|fi|for|while|until|do|done|case|esac)(\s|:\*|$)"
_NOT_ONE_COMMAND = (
    (f"^{_KEYWORD}|^\\w+=", "it is shell syntax, and not a command", "remove it: rules are for the commands inside"),
    (r"[|&;\n]|\$\(", "each command of a chain or a pipe is judged alone", "write a rule for each command"),
    (r"[<>]", "a redirection is judged as a read or a write", "leave it out, and give the file a Read or Edit rule"),
    (r"", "it does not match even the command that it spells", "try the command with `capgraph check`"),
)
_NOT_GITIGNORE = (
    (r"^(\$HOME|\$\{HOME\}|%USERPROFILE%)/", "takes the variable as a folder's name", "start the path with ~/"),
    (r"^(\$\{?[A-Z_]{2,}\}?|%\w+%)/", "takes the variable as a folder's name", "start with / for the project's root"),
    (r"\{[^{}]*,[^{}]*\}", "takes its braces literally", "write a rule for each alternative"),
    (r"^(?![A-Za-z]:).*[\w.*]\\[\w.]", "takes \\ as an escape, not as a separator", "write / between folders"),
    (r":\*$", "takes :* literally, as that is for commands", "end a folder's path with /**"),
)


def misleading(config: Config) -> Iterator[Diagnostic]:
    policy, agents = config.policy, config.agents.values()
    granting = (*policy.allow, *(rule for agent in agents for rule in agent.tools or ()))
    restricting = (*policy.ask, *policy.deny, *(rule for agent in agents for rule in agent.disallowed))
    for rules, grants in ((granting, True), (restricting, False)):
        for rule in not_yet_reported(rules, config):
            if fault := _fault(rule, config, grants):
                yield Diagnostic("warning", f"{rule} {fault[0]}", rule.source, fault[1])
    for rule in (*policy.ask, *policy.deny) if config.sandbox.enabled else ():
        if kind_of(rule) == "read" and (pattern := pattern_of(rule)).startswith("//**"):
            message = f"{rule} covers every disk, which the sandbox cannot search, so commands that run code all ask"
            yield Diagnostic("warning", message, rule.source, f"start it at a folder, as in Read({pattern[2:]})")
    for rule in policy.allow:
        remedy = "allow the commands that you need, such as Bash(python -m pytest *), or rely on the sandbox"
        if kind_of(rule) == "command" and is_everything(rule):
            message = f"{rule} amounts to allowing everything: it runs any code that its arguments give"
            yield Diagnostic("warning", message, rule.source, remedy)
        elif rule.tool in SHELL_TOOLS and rule.argument is None:
            yield Diagnostic("note", f"{rule} allows every command that no other rule catches", rule.source, remedy)


def not_yet_reported(rules: Iterable[Rule], config: Config) -> list[Rule]:
    """The rules that the loader has no diagnostic for, so that one mistake gets one finding."""
    said: dict[Source | None, str] = {}
    for found in config.diagnostics:
        said[found.source] = said.get(found.source, "") + found.message
    return [rule for rule in rules if rule.text not in said.get(rule.source, "")]


def _fault(rule: Rule, config: Config, grants: bool) -> Fault | None:
    kind = kind_of(rule)
    if kind == "command":
        return _command_fault(rule, config, grants)
    if kind in ("read", "edit"):
        pattern = pattern_of(rule).removeprefix("!")
        literal = ((what, remedy) for sign, what, remedy in _NOT_GITIGNORE if re.search(sign, pattern))
        return next(literal, None) or _misanchored(rule, pattern, config.workspace)
    return None


def _command_fault(rule: Rule, config: Config, grants: bool) -> Fault | None:
    pattern = pattern_of(rule)
    # `test:*` is a usual name for scripts, so a colon is suspect only after the program's name, or alone.
    if stray := re.search(r"(^[\w.-]+| ):\*(?=.)", pattern):
        mended = f"{pattern[: stray.end(1)].rstrip()} *{pattern[stray.end() :]}"
        return "takes its colon literally: :* is special only at the end", f"write {rule.tool}({mended})"
    if rule.tool != "Bash" or (_matches_itself(rule, config, grants) and not re.match(_KEYWORD, pattern)):
        return None
    why, remedy = next((why, remedy) for sign, why, remedy in _NOT_ONE_COMMAND if re.search(sign, pattern))
    return f"is dead: {why}", remedy


def _matches_itself(rule: Rule, config: Config, grants: bool) -> bool:
    alone = RuleList([rule], granting=grants).commands(rule.tool)
    runs = (action for actions in samples(rule, config) for action in actions if isinstance(action, Runs))
    return any(map(alone.allowing if grants else alone.catching, runs))


def _misanchored(rule: Rule, pattern: str, workspace: Workspace) -> Fault | None:
    """A fault if the path's first folder is missing at the rule's anchor, and another anchor was probably meant."""
    path = pattern.lstrip("/")
    top = path.partition("/")[0]
    if not pattern.startswith("/") or not top or is_glob(top):
        return None

    def holds(folder: str) -> bool:
        return workspace.files.kind(posixpath.join(folder, top)) is not None

    anchor = "/" if pattern.startswith("//") else rule.base or workspace.root
    if holds(anchor):
        return None
    what = f"is anchored at {'the root of the disk' if anchor == '/' else shown(anchor, workspace)}, which has no {top}"
    if holds(workspace.root) or (rule.source and rule.source.scope == "user" and anchor != "/"):
        return what, f"write {rule.tool}(./{path}) for the project's, or {rule.tool}(~/{path}) for your home's"
    return None


def overruled(policy: Policy, covering: Covering) -> Iterator[Diagnostic]:
    """Deny beats ask, and ask beats allow, however specific the loser is."""
    lists = listed(policy)
    for losers, stricter in ((lists["allow"], lists["deny"] + lists["ask"]), (lists["ask"], lists["deny"])):
        winners = covering.among(stricter)
        for loser in losers if stricter else ():
            if winner := next(winners(loser), None):
                status = "dead" if winner.listing == "deny" else "shadowed"
                where = f" ({winner.rule.source})" if winner.rule.source else ""
                yield Diagnostic(
                    "warning",
                    f"{loser.listing} rule {loser} is {status}: "
                    f"{winner.listing} rule {winner}{where} catches all that it matches",
                    loser.rule.source,
                    f"remove it, or narrow the {winner.listing} rule, which wins however specific this one is",
                )


def redundant(policy: Policy, covering: Covering) -> Iterator[Diagnostic]:
    """Rules that a wider rule in the same file covers. Other files are ignored, since not every user has them."""
    files: dict[tuple[str, str | None], list[Entry]] = {}
    for entry in (entry for entries in listed(policy).values() for entry in entries):
        files.setdefault((entry.listing, entry.rule.source.file if entry.rule.source else None), []).append(entry)
    for entries in files.values():
        for wider, needless in _redundant_by_cover(entries, covering).items():
            source = wider.rule.source
            line = f" (line {source.line})" if source and source.line else ""
            message = f"{wider.listing} rule {wider}{line} shadows {some([str(entry) for entry in needless])}"
            remedy = f"remove {'them' if len(needless) > 1 else needless[0]}, or narrow the wider rule"
            if all(str(entry) == str(wider) for entry in needless):
                message, remedy = f"{wider.listing} rule {wider}{line} is repeated", "keep only the first"
            yield Diagnostic("note", message, needless[0].rule.source, remedy)


def _redundant_by_cover(entries: Sequence[Entry], covering: Covering) -> dict[Entry, list[Entry]]:
    """Removable entries, grouped by the kept entry that covers them. Of two equivalent entries the first is kept."""
    wider, staying = covering.among(entries), set(map(id, entries))

    def keeper(entry: Entry) -> Entry | None:
        others = (other for other in wider(entry) if other is not entry and id(other) in staying)
        return next((other for other in others if _is_plainly_wider(other, entry)), None)

    for entry in reversed(entries):
        if keeper(entry):
            staying.remove(id(entry))
    groups: dict[Entry, list[Entry]] = {}
    for entry in entries:
        if id(entry) not in staying and (kept := keeper(entry)):
            groups.setdefault(kept, []).append(entry)
    return groups


def _is_plainly_wider(wider: Entry, entry: Entry) -> bool:
    """Whether `wider` covers the entry literally. Other products that read the file do not know `-f` as `--force`."""
    return kind_of(wider.rule) != "command" or CommandMatcher.of(wider.rule).matches(
        CommandMatcher.of(entry.rule).words
    )


def samples(rule: Rule, config: Config) -> Iterator[Sequence[Action]]:
    """The actions of a few commands that stand for all that the rule matches, most general first."""
    pattern = pattern_of(rule)
    pattern = pattern[:-2] + " *" if pattern.endswith(":*") else pattern
    if rule.tool == "Bash" and not _is_balanced(pattern):
        pattern = shlex.join(CommandMatcher.of(rule).words)
    texts = [pattern.replace("*", f"{FILLER} {FILLER}"), pattern.replace("*", FILLER)]
    if pattern.endswith(" *") and pattern.count("*") == 1:
        texts.append(pattern[:-2])
    return (actions_of(rule.tool, text, config) for text in dict.fromkeys(texts))


def actions_of(shell: str, command: str, config: Config) -> Sequence[Action]:
    workspace = config.workspace
    if shell == "Bash":
        return analyse(command, cwd=workspace.root, workspace=workspace, programs=config.programs)
    return analyse_powershell(command, cwd=workspace.root, workspace=workspace)


def _is_balanced(pattern: str) -> bool:
    try:
        shlex.split(pattern)
    except ValueError:
        return False
    return True
