"""Verdicts on reading and writing files, whichever tool does it."""

import re
from collections.abc import Iterable, Iterator
from posixpath import basename, join
from typing import Generic, Literal, TypeVar

from msgspec.structs import replace

from capgraph.core.actions import Filter, Reads, ReadsCommitted, ReadsVariable, Unknown, Writes
from capgraph.core.paths import posix, within
from capgraph.core.rules import Reason, Rule, Verdict
from capgraph.core.text import some
from capgraph.core.workspace import Files
from capgraph.policy.judges.commands import judge_run, judge_unknown, judge_variable, rule_allowing
from capgraph.policy.judges.steps import CallCheck, Finder, Steps, no_rule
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

T = TypeVar("T", Reads, Writes)


def judge_read(check: CallCheck, read: Reads) -> Reason | None:
    """None for a guess that no rule objects to."""
    steps = _ReadSteps(check, read)
    if read.guess:
        may_be_a_file = steps.kind or basename(read.path).startswith(".")  # unlike the `process.env` in a pattern
        return (
            steps.denied()
            or steps.closed_by_default("deny")
            or steps.asked()
            or (steps.closed_by_default("ask") if may_be_a_file else None)
            or steps.exposes_more()
        )
    inside = steps.is_inside((*check.workspace.folders, *check.workspace.readable)) or read.in_sandbox == "temp"
    return (
        steps.denied()
        or steps.closed_by_default("deny")
        or steps.beyond_limits("read")
        or (steps.out_of_bounds() if check.policy.block_reads_outside and not inside else None)
        or steps.asked()
        or steps.closed_by_default("ask")
        or steps.exposes_more()
        or (steps.allow("it is in a working directory") if inside else None)
        or steps.allowed(check.blanket)
        or steps.allowed_by(rule_allowing(check, read.by))
        or steps.allowed_as_in_sandbox()
        or steps.by_default("it is outside the working directories")
    )


def judge_write(check: CallCheck, write: Writes) -> Reason | None:
    """None for a guess that no rule objects to, or for a write whose command is already denied or asked about."""
    steps = _WriteSteps(check, write)
    if write.guess:
        refusal = steps.denied()
        if refusal and check.tool.access == "unknown" and seems_read_only(check.tool):
            return steps.must_ask(f"it may write what {refusal.rule} denies", refusal.rule)
        return refusal or steps.asked() or steps.protected()
    if write.in_sandbox == "temp":
        refusal = steps.denied() or steps.beyond_limits("edit") or steps.not_read_only()
        return refusal or steps.asked() or steps.allowed_as_in_sandbox()

    inside = steps.is_inside(check.workspace.folders)
    objection = (
        steps.denied(steps.finder("edit", "read"))
        or steps.closed_by_default("deny")
        or steps.beyond_limits("edit")
        or steps.beyond_confined_shell()
        or steps.not_read_only()
        or (steps.out_of_bounds() if check.policy.block_writes_outside and not inside else None)
        or steps.asked()
        or steps.critical()
        or steps.reaches_restricted("edit", "read")
        or steps.depends_on_process("write")
        or steps.protected()
        or (steps.irrecoverable() if inside else None)
    )
    if objection:
        return objection
    if inside and write.by and (command := judge_run(check, write.by)) and write.by in check.call.actions:
        if command.verdict != "allow":
            return None
        if command.rule:
            return steps.allowed_by(command.rule)
    return (
        steps.allowed(check.blanket)
        or (steps.allow("allowed in acceptEdits mode") if inside and check.mode == "acceptEdits" else None)
        or steps.allowed_as_in_sandbox()
        or steps.by_default("no rule allows it" if inside else "it is outside the working directories")
    )


def judge_committed(check: CallCheck, read: ReadsCommitted) -> Reason | None:
    """Ask if git would print a file that a Read rule covers. No sandbox helps: it hides the file, not git's copy."""
    workspace = check.workspace
    real_top = workspace.files.real(read.top)
    steps = Steps(check, "read committed files")
    paths: dict[str, str] = {}
    for listing in read.listings:
        if (listed := workspace.files.git_names(*listing)) is None:
            return steps.must_ask("git is missing or too slow, so the files that it would print are unknown")
        paths |= {join(read.top, name): join(real_top, name) for name in listed}
    for _, rules, is_default in _restricted_paths(check, ("read",)):
        covered = [
            (path, rule)
            for path, real in paths.items()
            if (rule := rules.match(path, real=real)) and not (is_default and check.defaults.lifts_read(path))
        ]
        if covered:
            first, rule = covered[0]
            names = some([shown(path, workspace) for path, _ in covered], 3)
            remedy = f"add -- ':!/{first[len(read.top) :].lstrip('/')}' to leave it out"
            why = f"git would print {names}, which {rule} covers; {remedy}"
            return steps.must_ask(why, rule)
    return None


class _FileSteps(Steps, Generic[T]):
    """The steps that reads and writes share. The disk is asked about the path once, here."""

    def __init__(self, check: CallCheck, verb: str, op: T) -> None:
        workspace, path = check.workspace, op.path
        self.op: T = op
        self.real = workspace.files.real(path)
        self.kind = workspace.files.kind(path)
        self._is_dir = self.kind == "folder" or (self.kind is None and op.recursive)  # or it may become a folder
        name = shown(path, workspace)
        if self.real != path and (real_name := shown(self.real, workspace)) != name:
            root = workspace.root
            only_root_is_a_link = within(path, root) and self.real == workspace.files.real(root) + path[len(root) :]
            name += "" if only_root_is_a_link else f" (a link to {real_name})"
        super().__init__(check, f"{verb} {name}")

    def finder(self, *accesses: Access, bare: bool = True) -> Finder:
        """`bare` counts a `Read` or `Edit` with no path too."""
        workspace, path, is_dir, real = self.check.workspace, self.op.path, self._is_dir, self.real

        def find(rules: RuleList) -> Rule | None:
            for access in accesses:
                rule = rules.paths(access, workspace).match(path, is_dir, real=real)
                if rule := rule or (rules.every_path(access) if bare else None):
                    return rule
            return None

        return find

    def is_inside(self, folders: Iterable[str]) -> bool:
        """Goes by the link's target, so a link in the project does not bring an outside file in."""
        files = self.check.workspace.files
        return any(within(self.real, folder) or within(self.real, files.real(folder)) for folder in folders)

    def closed_by_default(self, verdict: Verdict) -> Reason | None:
        rule = self.check.defaults.on_read(verdict, self.op.path, self._is_dir, self.real)
        if rule is None:
            return None
        if rule is OTHER_PRINCIPALS:
            return Reason(self.action, verdict, "capgraph keeps other principals' files there", rule, mandatory=True)
        what = f"denied by {rule}, as a credential store" if verdict == "deny" else f"{rule} asks first"
        return Reason(self.action, verdict, f"{what}; an allow rule that names it lifts that", rule, mandatory=True)

    def out_of_bounds(self) -> Reason:
        return self.deny("the settings block this outside the working directories")

    def depends_on_process(self, kind: Literal["read", "write"]) -> Reason | None:
        """`/proc/self/cwd` resolves differently for capgraph and for the command, so treat such a path as unknown."""
        if not (self.op.path.startswith("/proc/") and "/cwd/" in f"{self.op.path}/"):
            return None
        reason = judge_unknown(self.check, Unknown(self.action, "where it leads depends on the process", kind))
        return None if reason.verdict == "allow" else reason

    def allowed_as_in_sandbox(self) -> Reason | None:
        """Allow what a sandboxed command may do unasked. A prompt would only teach the model to use `sed` for Edit."""
        return self.allow("a sandboxed command may do the same unasked") if self.op.in_sandbox else None

    def reaches_restricted(self, *accesses: Access, names_only: bool = False) -> Reason | None:
        """Stop a recursive access that would come to a restricted file below, unless the sandbox hides that file."""
        check, op, workspace = self.check, self.op, self.check.workspace
        if not op.recursive or self.kind != "folder" or (check.sandbox and not check.sandbox.unenforced):
            return None
        for verdict, rules, is_default in _restricted_paths(check, accesses):
            if verdict == "ask" and (names_only or (is_default and "edit" in accesses)):
                continue
            try:
                for path, rule in rules.below(op.path, links=bool(op.filter and op.filter.links)):
                    # The name of a denied file is no secret, but the names inside a denied folder are.
                    if check.is_enforced(rule) or (names_only and workspace.files.kind(path) != "folder"):
                        continue
                    file = _first_reached(path, op, workspace.files)
                    if file and not (is_default and check.defaults.lifts_read(file)):
                        why = f"it reaches {shown(file, workspace)}, which {rule} covers"
                        refused = verdict == "deny" and not names_only and _asks_by_name(op, file, rules)
                        return Reason(self.action, "deny" if refused else "ask", why, rule, mandatory=True)
            except TooManyFiles:
                return self.must_ask("it holds too many files to check against the rules")
        return None


class _ReadSteps(_FileSteps[Reads]):
    def __init__(self, check: CallCheck, read: Reads) -> None:
        super().__init__(check, "read", read)
        self.find = self.finder("read", bare=not read.guess or self.kind is not None)

    def exposes_more(self) -> Reason | None:
        """What a read shows besides its own path: a process's environment, or the files below a folder."""
        check, read = self.check, self.op
        is_environment = self.real.startswith("/proc/") and re.fullmatch(r"/proc/.+/environ", self.real)
        # Where a rule allows the command, the mere names of files are not worth a prompt.
        is_allowed_listing = read.names_only and (check.blanket or rule_allowing(check, read.by))
        return (
            (judge_variable(check, ReadsVariable(None)) if is_environment else None)
            or (None if is_allowed_listing else self.reaches_restricted("read", names_only=read.names_only))
            or self.depends_on_process("read")
        )


class _WriteSteps(_FileSteps[Writes]):
    def __init__(self, check: CallCheck, write: Writes) -> None:
        super().__init__(check, "remove" if write.removes else "write", write)
        self.find = self.finder("edit", bare=not write.guess)

    def beyond_confined_shell(self) -> Reason | None:
        """`Bash(git log *)` in an agent's `tools` does not allow `git log > file`. An Edit or Write entry does."""
        if self.op.by or not self.check.limits:
            return None
        own = RuleList(self.check.context.definition.tools or (), granting=True)
        if self.find(own) or any(rule.tool == "Write" for rule in own.of_kind("whole")):
            return None
        return self.beyond_limits("command", no_rule)

    def critical(self) -> Reason | None:
        write = self.op
        if write.removes and not _is_selective(write.filter) and is_critical(write.path, self.check.workspace):
            return self.must_ask("it is a critical folder, which no rule or mode may remove")
        return None

    def protected(self) -> Reason | None:
        check, write = self.check, self.op
        bypassed = check.mode == "bypassPermissions"  # even this mode may not change the rules themselves
        if (is_configuration if bypassed else is_protected)(write.path, check.workspace):
            if check.defaults.lifting_write(write.path):
                return None
            rule = built_in("Edit", shown(write.path, check.workspace))
            return self.must_ask("it is a protected path, which only an allow rule that names it opens", rule)
        is_guarded = check.sandbox is not None and check.sandbox.guards_protected
        if write.recursive and not (write.reverts or bypassed or is_guarded) and self._reaches_protected():
            rule = Rule("protected paths", "Edit", source=BUILT_IN)
            return self.must_ask("it reaches protected paths, which no blanket rule opens", rule)
        return None

    def _reaches_protected(self) -> bool:
        """Count only the project's own protected files, or `rm -r node_modules` would ask about an `.npmrc`."""
        write, workspace = self.op, self.check.workspace
        if not holds_protected(write.path, workspace):
            return False
        reached = (path for path, _ in workspace.files.walk(write.path) if _is_reached(path, write))
        return not _is_selective(write.filter) or any_protected(reached, workspace)

    def irrecoverable(self) -> Reason | None:
        """Ask before destroying a file that no checkpoint holds, unless an allow rule names the path or the command."""
        check, write, unsaved = self.check, self.op, self.check.workspace.unsaved
        if not unsaved or check.mode == "bypassPermissions" or (self.kind == "folder" and not write.recursive):
            return None
        deletes, overwrites = _deletes(write), self.kind == "file" and not write.removes
        if not (deletes or overwrites):
            return None
        naming = (self.finder("edit", bare=False)(check.policy.allowing), rule_allowing(check, write.by))
        if any(rule and rule.argument for rule in naming):
            return None
        real = replace(write, path=self.real)
        for file, why in unsaved(write.path, deletes):
            if _is_reached(file, real):
                return self.ask(f"undo could not bring back {shown(file, check.workspace)}: {why}")
        return None


def _restricted_paths(check: CallCheck, accesses: tuple[Access, ...]) -> Iterator[tuple[Verdict, PathRules, bool]]:
    """Each index of path rules that restrict, with its verdict and whether it holds the defaults. Denies come first."""
    for rules in check.denies:
        for access in accesses:
            yield "deny", rules.paths(access, check.workspace), False
    yield "deny", check.defaults.reading("deny"), True
    yield "ask", check.policy.asking.paths(accesses[0], check.workspace), False
    yield "ask", check.defaults.reading("ask"), True


def _deletes(write: Writes) -> bool:
    """Whether the write may delete ignored files. A move keeps them, and `git clean` needs -x or -X to reach them."""
    words = (write.by.plain or write.by.argv) if write.by else ()
    if words[:2] == ("git", "clean"):
        letters = "".join(word for word in words if word.startswith("-") and not word.startswith("--"))
        return "x" in letters.lower() and "n" not in letters and "--dry-run" not in words
    return write.removes and "mv" not in words[:2]


def _is_selective(narrowing: Filter | None) -> bool:
    return narrowing is not None and any(glob.strip("*") for glob in narrowing.only)


def _asks_by_name(op: Reads | Writes, file: str, rules: PathRules) -> bool:
    """Whether the filter asks for covered files by name, as `find -name .env` does, and not by a broad glob."""
    names = op.filter.only if op.filter else ()
    return any(name.strip("*") == basename(file) or rules.match(join(op.path, name)) for name in names)


def _first_reached(covered: str, op: Reads | Writes, files: Files) -> str | None:
    """A file at or below a covered path that gets through the filter."""
    if files.kind(covered) != "folder":
        return covered if _is_reached(covered, op) else None
    below = (path for path, _ in files.walk(covered) if _is_reached(path, op) and files.kind(path) == "file")
    return next(below, None)


def _is_reached(path: str, op: Reads | Writes) -> bool:
    if op.filter is None:
        return True
    if within(path, op.path):
        return op.filter.reaches(posix(path)[len(posix(op.path)) :].lstrip("/"))
    # The path lies beyond a link, so only its name can be compared with the filter.
    return replace(op.filter, under="*", omit=()).reaches(basename(posix(path)))
