"""Verdicts on reading and writing files, whichever tool does it."""

import re
from collections.abc import Iterable, Iterator
from posixpath import basename, join
from typing import Literal

from msgspec.structs import replace

from capgraph.core.actions import Filter, Reads, ReadsCommitted, ReadsVariable, Unknown, Writes
from capgraph.core.paths import posix, within
from capgraph.core.rules import Reason, Rule, Verdict
from capgraph.core.text import some
from capgraph.policy.judges.check import CallCheck, Finder
from capgraph.policy.judges.commands import judge_run, judge_unknown, judge_variable, rule_allowing
from capgraph.policy.protections import (
    BUILT_IN,
    OTHER_PRINCIPALS,
    any_protected,
    built_in,
    holds_protected,
    is_configuration,
    is_critical,
    is_protected,
)
from capgraph.policy.rules.index import Access, RuleList
from capgraph.policy.rules.paths import PathRules, TooManyFiles, shown
from capgraph.policy.traits import seems_read_only


class _Target:
    """A path, looked at once."""

    def __init__(self, check: CallCheck, verb: str, touch: Reads | Writes) -> None:
        self.check = check
        self.path = path = touch.path
        self.real = check.workspace.files.real(path)
        self.kind = check.workspace.files.kind(path)
        self._is_dir = self.kind == "folder" or (self.kind is None and touch.recursive)  # or it may become one
        name = shown(path, check.workspace)
        self.action = f"{verb} {name}"
        if self.real != path and shown(self.real, check.workspace) != name and not self._root_is_the_link():
            self.action += f" (a link to {shown(self.real, check.workspace)})"

    def finder(self, *accesses: Access, bare: bool = True) -> Finder:
        """`bare` counts a `Read` or `Edit` with no path too."""

        def find(rules: RuleList) -> Rule | None:
            for access in accesses:
                paths = rules.paths(access, self.check.workspace)
                rule = paths.match(self.path, self._is_dir, real=self.real)
                if rule := rule or (rules.every_path(access) if bare else None):
                    return rule
            return None

        return find

    def closed_by_default(self, verdict: Verdict) -> Reason | None:
        rule = self.check.defaults.on_read(verdict, self.path, self._is_dir, self.real)
        if rule is None:
            return None
        if rule is OTHER_PRINCIPALS:
            return Reason(self.action, verdict, "capgraph keeps other principals' files there", rule, mandatory=True)
        what = f"denied by {rule}, as a credential store" if verdict == "deny" else f"{rule} asks first"
        return Reason(self.action, verdict, f"{what}; an allow rule that names it lifts that", rule, mandatory=True)

    def is_inside(self, folders: Iterable[str]) -> bool:
        """Where it really is decides."""
        files = self.check.workspace.files
        return any(within(self.real, folder) or within(self.real, files.real(folder)) for folder in folders)

    def _root_is_the_link(self) -> bool:
        root = self.check.workspace.root
        return within(self.path, root) and self.real == self.check.workspace.files.real(root) + self.path[len(root) :]


def judge_read(check: CallCheck, read: Reads) -> Reason | None:
    """None for a guess that no rule objects to."""
    target = _Target(check, "read", read)
    action = target.action
    restricting = target.finder("read", bare=not read.guess or target.kind is not None)
    if read.guess:
        return (
            check.denied(action, restricting)
            or target.closed_by_default("deny")
            or check.asked(action, restricting)
            or (target.closed_by_default("ask") if target.kind or basename(read.path).startswith(".") else None)
            or _process_environment(check, target)
            or _reach(check, target, read)
            or _depends_on_process(check, target, "read")
        )

    inside = target.is_inside((*check.workspace.folders, *check.workspace.readable)) or read.in_sandbox == "temp"
    return (
        check.denied(action, restricting)
        or target.closed_by_default("deny")
        or check.beyond_limits(action, "read", restricting)
        or (_out_of_bounds(action) if check.policy.block_reads_outside and not inside else None)
        or check.asked(action, restricting)
        or target.closed_by_default("ask")
        or _process_environment(check, target)
        or _reach(check, target, read)
        or _depends_on_process(check, target, "read")
        or (Reason(action, "allow", "it is in a working directory") if inside else None)
        or check.allowed(action, restricting(check.policy.allowing) or check.blanket or rule_allowing(check, read.by))
        or _as_a_command_may(action, read)
        or check.by_default(action, "it is outside the working directories")
    )


def judge_write(check: CallCheck, write: Writes) -> Reason | None:
    """None when the verdict on the command that writes speaks for the write too, and for an idle guess."""
    target = _Target(check, "remove" if write.removes else "write", write)
    action = target.action
    editing = target.finder("edit", bare=not write.guess)
    if write.guess:
        refusal = check.denied(action, editing)
        if refusal and check.tool.access == "unknown" and seems_read_only(check.tool):
            return replace(refusal, verdict="ask", why=f"it may write what {refusal.rule} denies", mandatory=True)
        return refusal or check.asked(action, editing) or _protected(check, target, write)

    if write.in_sandbox == "temp":
        refusal = check.denied(action, editing) or check.beyond_limits(action, "edit", editing)
        return (
            refusal or check.not_read_only(action) or check.asked(action, editing) or _as_a_command_may(action, write)
        )

    inside = target.is_inside(check.workspace.folders)
    objection = (
        check.denied(action, target.finder("edit", "read"))
        or target.closed_by_default("deny")
        or check.beyond_limits(action, "edit", editing)
        or _beyond_confined_shell(check, target, write)
        or check.not_read_only(action)
        or (_out_of_bounds(action) if check.policy.block_writes_outside and not inside else None)
        or check.asked(action, editing)
        or _critical(check, target, write)
        or _reach(check, target, write)
        or _depends_on_process(check, target, "write")
        or _protected(check, target, write)
        or (_irrecoverable(check, target, write) if inside else None)
    )
    if objection:
        return objection
    if inside and write.by and (command := judge_run(check, write.by)) and write.by in check.actions:
        if command.verdict != "allow":
            return None
        if command.rule:
            return check.allowed(action, command.rule)
    return (
        check.allowed(action, editing(check.policy.allowing) or check.blanket)
        or (Reason(action, "allow", "allowed in acceptEdits mode") if inside and check.mode == "acceptEdits" else None)
        or _as_a_command_may(action, write)
        or check.by_default(action, "no rule allows it" if inside else "it is outside the working directories")
    )


def judge_committed(check: CallCheck, read: ReadsCommitted) -> Reason | None:
    """Ask if git would print a file that a Read rule covers. No sandbox helps: it hides the file, not git's copy."""
    workspace = check.workspace
    paths = [join(read.top, name) for listing in read.listings for name in workspace.files.git_names(*listing)]
    for _, rules, is_default in _restrictions(check, ("read",)):
        covered = {path: rule for path in paths if (rule := rules.match(path, real=path))}
        covered = {path: rule for path, rule in covered.items() if not (is_default and check.defaults.lifts_read(path))}
        for path, rule in covered.items():
            names = some([shown(each, workspace) for each in covered], 3)
            remedy = f"add -- ':!/{path[len(read.top) :].lstrip('/')}' to leave it out"
            why = f"git would print {names}, which {rule} covers; {remedy}"
            return Reason("read committed files", "ask", why, rule, mandatory=True)
    return None


def _process_environment(check: CallCheck, target: _Target) -> Reason | None:
    is_environment = target.real.startswith("/proc/") and re.fullmatch(r"/proc/.+/environ", target.real)
    return judge_variable(check, ReadsVariable(None)) if is_environment else None


def _beyond_confined_shell(check: CallCheck, target: _Target, write: Writes) -> Reason | None:
    """`Bash(git log *)` in an agent's `tools` does not reach to `git log > file`. Its Edit or Write entry does."""
    if write.by or not check.limits or not check.limits.of_kind("command"):
        return None
    own = RuleList(check.agent.tools or (), granting=True)
    if target.finder("edit")(own) or any(rule.tool == "Write" for rule in own.of_kind("whole")):
        return None
    return check.beyond_limits(target.action, "command", lambda _: None)


def _as_a_command_may(action: str, touch: Reads | Writes) -> Reason | None:
    """Asking would protect nothing, and would teach the model to use `sed` where it has Edit."""
    return Reason(action, "allow", "a sandboxed command may do the same unasked") if touch.in_sandbox else None


def _out_of_bounds(action: str) -> Reason:
    return Reason(action, "deny", "the settings block this outside the working directories")


def _depends_on_process(check: CallCheck, target: _Target, kind: Literal["read", "write"]) -> Reason | None:
    """`/proc/self/cwd` leads to one place for us and to another for the command."""
    if not (target.path.startswith("/proc/") and "/cwd/" in f"{target.path}/"):
        return None
    reason = judge_unknown(check, Unknown(target.action, "where it leads depends on the process", kind))
    return None if reason.verdict == "allow" else reason


def _critical(check: CallCheck, target: _Target, write: Writes) -> Reason | None:
    if write.removes and not _is_selective(write.filter) and is_critical(write.path, check.workspace):
        return Reason(target.action, "ask", "it is a critical folder, which no rule or mode may remove", mandatory=True)
    return None


def _irrecoverable(check: CallCheck, target: _Target, write: Writes) -> Reason | None:
    """Ask before destroying what no checkpoint holds, unless an allow rule names the path or the command."""
    if not check.workspace.unheld or check.mode == "bypassPermissions":
        return None
    if not (deletes := _deletes(write)) and (target.kind != "file" or write.removes or write.guess):
        return None
    naming = (target.finder("edit", bare=False)(check.policy.allowing), rule_allowing(check, write.by))
    if any(rule and rule.argument for rule in naming) or (target.kind == "folder" and not write.recursive):
        return None
    real = replace(write, path=target.real)
    for file, why in check.workspace.unheld(write.path, deletes):
        if _is_reached(file, real):
            return Reason(target.action, "ask", f"undo could not bring back {shown(file, check.workspace)}: {why}")
    return None


def _deletes(write: Writes) -> bool:
    words = (write.by.plain or write.by.argv) if write.by else ()
    if words[:2] == ("git", "clean"):  # only -x and -X reach what is ignored
        letters = "".join(word for word in words if word.startswith("-") and not word.startswith("--"))
        return "x" in letters.lower() and "n" not in letters and "--dry-run" not in words
    return write.removes and "mv" not in words[:2]


def _is_selective(narrowing: Filter | None) -> bool:
    return narrowing is not None and any(glob.strip("*") for glob in narrowing.only)


def _protected(check: CallCheck, target: _Target, write: Writes) -> Reason | None:
    bypassed = check.mode == "bypassPermissions"  # which still may not change the rules themselves
    if (is_configuration if bypassed else is_protected)(write.path, check.workspace):
        if check.defaults.lifting_write(write.path):
            return None
        rule = built_in("Edit", shown(write.path, check.workspace))
        why = "it is a protected path, which only an allow rule that names it opens"
        return Reason(target.action, "ask", why, rule, mandatory=True)
    guarded = bypassed or (check.sandbox is not None and check.sandbox.guards_protected)
    if write.recursive and not write.reverts and not guarded and _reaches_protected(check, write):
        rule = Rule("protected paths", "Edit", source=BUILT_IN)
        return Reason(
            target.action, "ask", "it reaches protected paths, which no blanket rule opens", rule, mandatory=True
        )
    return None


def _reaches_protected(check: CallCheck, write: Writes) -> bool:
    """Only a folder that holds the policy's own files counts, or `rm -r node_modules` would ask for an `.npmrc`."""
    if not holds_protected(write.path, check.workspace):
        return False
    if write.filter is None or not _is_selective(write.filter):
        return True
    reached = (path for path, _ in check.workspace.files.walk(write.path) if _is_reached(path, write))
    return any_protected(reached, check.workspace)


def _reach(check: CallCheck, target: _Target, touch: Reads | Writes) -> Reason | None:
    """Ask about a recursive read or write that comes to a restricted file which the sandbox would not keep from it."""
    if not touch.recursive or target.kind != "folder":
        return None
    reads = isinstance(touch, Reads)
    names_only = isinstance(touch, Reads) and touch.names_only
    links = touch.filter is not None and touch.filter.links
    if check.sandbox and not check.sandbox.unenforced:
        return None
    if names_only and (check.blanket or rule_allowing(check, touch.by)):  # names are not worth a prompt against a rule
        return None
    for verdict, paths, is_default in _restrictions(check, ("read",) if reads else ("edit", "read")):
        if verdict == "ask" and (names_only or (is_default and not reads)):
            continue
        try:
            for path, rule in paths.below(touch.path, links=links):
                # The name of a denied file is no secret, but the names inside a denied folder are.
                if check.is_enforced(rule) or (names_only and check.workspace.files.kind(path) != "folder"):
                    continue
                file = _first_reached(check, path, touch)
                if file and not (is_default and check.defaults.lifts_read(file)):
                    why = f"it reaches {shown(file, check.workspace)}, which {rule} covers"
                    refused = verdict == "deny" and not names_only and _seeks(touch, file, paths)
                    return Reason(target.action, "deny" if refused else "ask", why, rule, mandatory=True)
        except TooManyFiles:
            return Reason(target.action, "ask", "it holds too many files to check against the rules", mandatory=True)
    return None


def _restrictions(check: CallCheck, accesses: tuple[Access, ...]) -> Iterator[tuple[Verdict, PathRules, bool]]:
    """Each index of path rules that restrict, with its verdict and whether it is of the defaults. Denies come first."""
    for rules in check.denies:
        for access in accesses:
            yield "deny", rules.paths(access, check.workspace), False
    yield "deny", check.defaults.reading("deny"), True
    yield "ask", check.policy.asking.paths(accesses[0], check.workspace), False
    yield "ask", check.defaults.reading("ask"), True


def _seeks(touch: Reads | Writes, file: str, paths: PathRules) -> bool:
    """Whether the filter asks for covered files by name, as `find -name .env` does, rather than happening on one."""
    names = touch.filter.only if touch.filter else ()
    return any(name.strip("*") == basename(file) or paths.match(join(touch.path, name)) for name in names)


def _first_reached(check: CallCheck, covered: str, touch: Reads | Writes) -> str | None:
    """A file at or below a covered path that gets through the filter."""
    files = check.workspace.files
    if files.kind(covered) != "folder":
        return covered if _is_reached(covered, touch) else None
    below = (path for path, _ in files.walk(covered) if _is_reached(path, touch) and files.kind(path) == "file")
    return next(below, None)


def _is_reached(path: str, touch: Reads | Writes) -> bool:
    if touch.filter is None:
        return True
    if within(path, touch.path):
        return touch.filter.reaches(posix(path)[len(posix(touch.path)) :].lstrip("/"))
    return replace(touch.filter, under="*", omit=()).reaches(basename(posix(path)))  # beyond a link, the name is all
