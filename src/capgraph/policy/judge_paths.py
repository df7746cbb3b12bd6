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
from capgraph.policy.arguments import seems_read_only
from capgraph.policy.case import Case, Finder
from capgraph.policy.defaults import BUILT_IN, built_in
from capgraph.policy.judge_commands import judge_run, judge_unknown, judge_variable, rule_allowing
from capgraph.policy.lists import Access, RuleList
from capgraph.policy.paths import PathRules, TooManyFiles, shown
from capgraph.policy.protected import any_protected, holds_protected, is_configuration, is_critical, is_protected


class _Target:
    """A path, looked at once."""

    def __init__(self, case: Case, verb: str, touch: Reads | Writes) -> None:
        self.case = case
        self.path = path = touch.path
        self.real = case.workspace.files.real(path)
        self.kind = case.workspace.files.kind(path)
        self._is_dir = self.kind == "folder" or (self.kind is None and touch.recursive)  # or it may become one
        name = shown(path, case.workspace)
        self.action = f"{verb} {name}"
        if self.real != path and shown(self.real, case.workspace) != name and not self._root_is_the_link():
            self.action += f" (a link to {shown(self.real, case.workspace)})"

    def finder(self, *accesses: Access, bare: bool = True) -> Finder:
        """`bare` counts a `Read` or `Edit` with no path too."""

        def find(rules: RuleList) -> Rule | None:
            for access in accesses:
                paths = rules.paths(access, self.case.workspace)
                rule = paths.match(self.path, self._is_dir, real=self.real)
                if rule := rule or (rules.every_path(access) if bare else None):
                    return rule
            return None

        return find

    def closed_by_default(self, verdict: Verdict) -> Reason | None:
        rule = self.case.defaults.on_read(verdict, self.path, self._is_dir, self.real)
        if rule is None:
            return None
        what = f"denied by {rule}, as a credential store" if verdict == "deny" else f"{rule} asks first"
        return Reason(self.action, verdict, f"{what}; an allow rule that names it lifts that", rule, firm=True)

    def is_inside(self, folders: Iterable[str]) -> bool:
        """Where it really is decides."""
        files = self.case.workspace.files
        return any(within(self.real, folder) or within(self.real, files.real(folder)) for folder in folders)

    def _root_is_the_link(self) -> bool:
        root = self.case.workspace.root
        return within(self.path, root) and self.real == self.case.workspace.files.real(root) + self.path[len(root) :]


def judge_read(case: Case, read: Reads) -> Reason | None:
    """None for a guess that no rule objects to."""
    target = _Target(case, "read", read)
    action = target.action
    restricting = target.finder("read", bare=not read.guess or target.kind is not None)
    if read.guess:
        return (
            case.denied(action, restricting)
            or target.closed_by_default("deny")
            or case.asked(action, restricting)
            or (target.closed_by_default("ask") if target.kind or basename(read.path).startswith(".") else None)
            or _process_environment(case, target)
            or _reach(case, target, read)
            or _elusive(case, target, "read")
        )

    inside = target.is_inside((*case.workspace.folders, *case.workspace.readable)) or read.in_sandbox == "temp"
    return (
        case.denied(action, restricting)
        or target.closed_by_default("deny")
        or case.beyond_limits(action, "read", restricting)
        or (_out_of_bounds(action) if case.policy.block_reads_outside and not inside else None)
        or case.asked(action, restricting)
        or target.closed_by_default("ask")
        or _process_environment(case, target)
        or _reach(case, target, read)
        or _elusive(case, target, "read")
        or (Reason(action, "allow", "it is in a working directory") if inside else None)
        or case.allowed(action, restricting(case.policy.allowing) or case.blanket or rule_allowing(case, read.by))
        or _as_a_command_may(action, read)
        or case.by_default(action, "it is outside the working directories")
    )


def judge_write(case: Case, write: Writes) -> Reason | None:
    """None when the verdict on the command that writes speaks for the write too, and for an idle guess."""
    target = _Target(case, "remove" if write.removes else "write", write)
    action = target.action
    editing = target.finder("edit", bare=not write.guess)
    if write.guess:
        refusal = case.denied(action, editing)
        if refusal and case.tool.access == "unknown" and seems_read_only(case.tool):
            return replace(refusal, verdict="ask", why=f"it may write what {refusal.rule} denies", firm=True)
        return refusal or case.asked(action, editing) or _protected(case, target, write)

    if write.in_sandbox == "temp":
        refusal = case.denied(action, editing) or case.beyond_limits(action, "edit", editing)
        return refusal or case.not_read_only(action) or case.asked(action, editing) or _as_a_command_may(action, write)

    inside = target.is_inside(case.workspace.folders)
    objection = (
        case.denied(action, target.finder("edit", "read"))
        or target.closed_by_default("deny")
        or case.beyond_limits(action, "edit", editing)
        or _beyond_confined_shell(case, target, write)
        or case.not_read_only(action)
        or (_out_of_bounds(action) if case.policy.block_writes_outside and not inside else None)
        or case.asked(action, editing)
        or _critical(case, target, write)
        or _reach(case, target, write)
        or _elusive(case, target, "write")
        or _protected(case, target, write)
        or (_irrecoverable(case, target, write) if inside else None)
    )
    if objection:
        return objection
    if inside and write.by and (command := judge_run(case, write.by)) and write.by in case.actions:
        if command.verdict != "allow":
            return None
        if command.rule:
            return case.allowed(action, command.rule)
    return (
        case.allowed(action, editing(case.policy.allowing) or case.blanket)
        or (Reason(action, "allow", "allowed in acceptEdits mode") if inside and case.mode == "acceptEdits" else None)
        or _as_a_command_may(action, write)
        or case.by_default(action, "no rule allows it" if inside else "it is outside the working directories")
    )


def judge_committed(case: Case, read: ReadsCommitted) -> Reason | None:
    """Ask if git would print a file that a Read rule covers. No sandbox helps: it hides the file, not git's copy."""
    workspace = case.workspace
    paths = [join(read.top, name) for listing in read.listings for name in workspace.files.git_names(*listing)]
    for _, rules, is_default in _restrictions(case, ("read",)):
        covered = {path: rule for path in paths if (rule := rules.match(path, real=path))}
        covered = {path: rule for path, rule in covered.items() if not (is_default and case.defaults.lifts_read(path))}
        for path, rule in covered.items():
            names = some([shown(each, workspace) for each in covered], 3)
            remedy = f"add -- ':!/{path[len(read.top) :].lstrip('/')}' to leave it out"
            why = f"git would print {names}, which {rule} covers; {remedy}"
            return Reason("read committed files", "ask", why, rule, firm=True)
    return None


def _process_environment(case: Case, target: _Target) -> Reason | None:
    is_environment = target.real.startswith("/proc/") and re.fullmatch(r"/proc/.+/environ", target.real)
    return judge_variable(case, ReadsVariable(None)) if is_environment else None


def _beyond_confined_shell(case: Case, target: _Target, write: Writes) -> Reason | None:
    """`Bash(git log *)` in an agent's `tools` does not reach to `git log > file`. Its Edit or Write entry does."""
    if write.by or not case.limits or not case.limits.of_kind("command"):
        return None
    own = RuleList(case.agent.tools or (), granting=True)
    if target.finder("edit")(own) or any(rule.tool == "Write" for rule in own.of_kind("whole")):
        return None
    return case.beyond_limits(target.action, "command", lambda _: None)


def _as_a_command_may(action: str, touch: Reads | Writes) -> Reason | None:
    """Asking would protect nothing, and would teach the model to use `sed` where it has Edit."""
    return Reason(action, "allow", "a sandboxed command may do the same unasked") if touch.in_sandbox else None


def _out_of_bounds(action: str) -> Reason:
    return Reason(action, "deny", "the settings block this outside the working directories")


def _elusive(case: Case, target: _Target, kind: Literal["read", "write"]) -> Reason | None:
    """`/proc/self/cwd` leads to one place for us and to another for the command."""
    if not (target.path.startswith("/proc/") and "/cwd/" in f"{target.path}/"):
        return None
    reason = judge_unknown(case, Unknown(target.action, "where it leads depends on the process", kind))
    return None if reason.verdict == "allow" else reason


def _critical(case: Case, target: _Target, write: Writes) -> Reason | None:
    if write.removes and not _is_selective(write.filter) and is_critical(write.path, case.workspace):
        return Reason(target.action, "ask", "it is a critical folder, which no rule or mode may remove", firm=True)
    return None


def _irrecoverable(case: Case, target: _Target, write: Writes) -> Reason | None:
    """Ask before deleting what no checkpoint holds, unless an allow rule names the path or the command."""
    if not case.workspace.unheld or case.mode == "bypassPermissions" or not _deletes(write):
        return None
    naming = (target.finder("edit", bare=False)(case.policy.allowing), rule_allowing(case, write.by))
    if any(rule and rule.argument for rule in naming) or (target.kind == "folder" and not write.recursive):
        return None
    real = replace(write, path=target.real)
    for file, why in case.workspace.unheld(write.path):
        if _is_reached(file, real):
            return Reason(target.action, "ask", f"undo could not bring back {shown(file, case.workspace)}: {why}")
    return None


def _deletes(write: Writes) -> bool:
    words = (write.by.plain or write.by.argv) if write.by else ()
    if words[:2] == ("git", "clean"):  # only -x and -X reach what is ignored
        letters = "".join(word for word in words if word.startswith("-") and not word.startswith("--"))
        return "x" in letters.lower() and "n" not in letters and "--dry-run" not in words
    return write.removes and "mv" not in words[:2]


def _is_selective(narrowing: Filter | None) -> bool:
    return narrowing is not None and any(glob.strip("*") for glob in narrowing.only)


def _protected(case: Case, target: _Target, write: Writes) -> Reason | None:
    bypassed = case.mode == "bypassPermissions"  # which still may not change the rules themselves
    if (is_configuration if bypassed else is_protected)(write.path, case.workspace):
        if case.defaults.lifting_write(write.path):
            return None
        rule = built_in("Edit", shown(write.path, case.workspace))
        why = "it is a protected path, which only an allow rule that names it opens"
        return Reason(target.action, "ask", why, rule, firm=True)
    guarded = bypassed or (case.sandbox is not None and case.sandbox.guards_protected)
    if write.recursive and not write.reverts and not guarded and _reaches_protected(case, write):
        rule = Rule("protected paths", "Edit", source=BUILT_IN)
        return Reason(target.action, "ask", "it reaches protected paths, which no blanket rule opens", rule, firm=True)
    return None


def _reaches_protected(case: Case, write: Writes) -> bool:
    """Only a folder that holds the policy's own files counts, or `rm -r node_modules` would ask for an `.npmrc`."""
    if not holds_protected(write.path, case.workspace):
        return False
    if write.filter is None or not _is_selective(write.filter):
        return True
    reached = (path for path, _ in case.workspace.files.walk(write.path) if _is_reached(path, write))
    return any_protected(reached, case.workspace)


def _reach(case: Case, target: _Target, touch: Reads | Writes) -> Reason | None:
    """Ask about a recursive read or write that comes to a restricted file which the sandbox would not keep from it."""
    if not touch.recursive or target.kind != "folder":
        return None
    reads = isinstance(touch, Reads)
    names_only = isinstance(touch, Reads) and touch.names_only
    links = touch.filter is not None and touch.filter.links
    if case.sandbox and not case.sandbox.unenforced:
        return None
    if names_only and (case.blanket or rule_allowing(case, touch.by)):  # names are not worth a prompt against a rule
        return None
    for verdict, paths, is_default in _restrictions(case, ("read",) if reads else ("edit", "read")):
        if verdict == "ask" and (names_only or (is_default and not reads)):
            continue
        try:
            for path, rule in paths.below(touch.path, links=links):
                # The name of a denied file is no secret, but the names inside a denied folder are.
                if case.is_enforced(rule) or (names_only and case.workspace.files.kind(path) != "folder"):
                    continue
                file = _first_reached(case, path, touch)
                if file and not (is_default and case.defaults.lifts_read(file)):
                    why = f"it reaches {shown(file, case.workspace)}, which {rule} covers"
                    refused = verdict == "deny" and not names_only and _seeks(touch, file, paths)
                    return Reason(target.action, "deny" if refused else "ask", why, rule, firm=True)
        except TooManyFiles:
            return Reason(target.action, "ask", "it holds too many files to check against the rules", firm=True)
    return None


def _restrictions(case: Case, accesses: tuple[Access, ...]) -> Iterator[tuple[Verdict, PathRules, bool]]:
    """Each index of path rules that restrict, with its verdict and whether it is of the defaults. Denies come first."""
    for rules in case.denies:
        for access in accesses:
            yield "deny", rules.paths(access, case.workspace), False
    yield "deny", case.defaults.reading("deny"), True
    yield "ask", case.policy.asking.paths(accesses[0], case.workspace), False
    yield "ask", case.defaults.reading("ask"), True


def _seeks(touch: Reads | Writes, file: str, paths: PathRules) -> bool:
    """Whether the filter asks for covered files by name, as `find -name .env` does, rather than happening on one."""
    names = touch.filter.only if touch.filter else ()
    return any(name.strip("*") == basename(file) or paths.match(join(touch.path, name)) for name in names)


def _first_reached(case: Case, covered: str, touch: Reads | Writes) -> str | None:
    """A file at or below a covered path that gets through the filter."""
    files = case.workspace.files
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
