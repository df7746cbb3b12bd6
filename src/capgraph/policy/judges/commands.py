"""Verdicts on a shell call: its commands, the variables that they read, its unknown parts, and its sandbox."""

import re
import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from capgraph.core.actions import LeavesSandbox, ReadsVariable, Runs, Sandboxed, Unknown
from capgraph.core.rules import Reason, Rule
from capgraph.core.secrets import is_secret
from capgraph.core.text import some
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.judges.steps import CallCheck, Steps
from capgraph.policy.protections import ASKED_COMMANDS, BUILT_IN, names_the_environment
from capgraph.policy.rules.commands import CommandRules
from capgraph.policy.rules.index import Access
from capgraph.policy.rules.paths import shown

_AT_STAKE: dict[str, tuple[Access, ...]] = {"read": ("read",), "write": ("edit", "read"), "run": ("read", "edit")}
"""The path rules that each kind of `Unknown` might break. A path that may not be read may not be edited either."""


def judge_run(check: CallCheck, run: Runs) -> Reason | None:
    """The verdict on one command, cached for the call. None for a wrapper, such as `timeout`, with no objection."""
    if run not in check.commands:
        check.commands[run] = _judge_run(check, run)
    return check.commands[run]


def rule_allowing(check: CallCheck, run: Runs | None) -> Rule | None:
    reason = judge_run(check, run) if run else None
    return reason.rule if reason and reason.verdict == "allow" else None


def _judge_run(check: CallCheck, run: Runs) -> Reason | None:
    text = " ".join([word if "…" in word else shlex.quote(word) for word in run.argv])
    steps = Steps(check, text, lambda rules: rules.command(run))
    only_wraps = run.wrapper and not run.caveat
    only_reads = run.nature == "reads" and not run.caveat
    only_edits = run.nature == "edits" and not run.caveat
    only_moves = only_reads and run.argv[:1] == ("cd",)
    objection = (
        steps.denied()
        or (None if only_wraps or only_moves else steps.beyond_limits("command"))
        or (None if only_wraps or only_reads else _refused_if_read_only(steps))
        or steps.asked()
        or _might_be_caught(steps, run)
        or _asked_by_default(steps, run)
    )
    if objection or only_wraps:
        return objection
    granted = steps.allowed(check.blanket)
    if only_reads:
        return granted or steps.allow("it only reads")
    if only_edits and check.mode == "acceptEdits":
        return granted or steps.allow("it only edits files, in acceptEdits mode")
    reason = granted or steps.by_default(run.caveat or "no rule allows it")
    return reason if only_edits else _unless_unenforced(reason, check.sandbox)


def _refused_if_read_only(steps: Steps) -> Reason | None:
    """A read-only agent may run any program in a sandbox where nothing is writable."""
    sandbox = steps.check.sandbox
    return None if sandbox and sandbox.read_only else steps.not_read_only()


def _might_be_caught(steps: Steps, run: Runs) -> Reason | None:
    for rules in steps.check.restrictions if run.words else ():
        if rule := rules.commands(run.shell).might_catch(run):
            return steps.must_ask(f"part of it is computed, so {rule} might apply", rule)
    return None


def _asked_by_default(steps: Steps, run: Runs) -> Reason | None:
    if rule := steps.check.defaults.on_command(run):
        why = "asks first, as it reaches credentials or the rules themselves; an allow that names it lifts that"
        return steps.must_ask(f"{rule} {why}", rule)
    return None


def _unless_unenforced(reason: Reason, sandbox: Sandboxed | None) -> Reason:
    """A program that could break a rule which the sandbox does not enforce must ask, whatever allows the program."""
    if not (sandbox and sandbox.unenforced):
        return reason
    if unbounded := next((rule for rule in sandbox.unenforced if (rule.argument or "").startswith("//**")), None):
        remedy = f"no search covers every disk, so start it at a folder: Read({str(unbounded.argument)[2:]})"
    elif sandbox.unsealed:
        remedy = "Landlock cannot while a call adds or removes files beside them, and bubblewrap can"
    else:
        remedy = "bubblewrap would"
    why = f"this sandbox does not enforce {some([rule.text for rule in sandbox.unenforced])} ({remedy}); {reason.why}"
    return replace(reason, verdict="ask", why=why, mandatory=True)


def judge_variable(check: CallCheck, read: ReadsVariable) -> Reason | None:
    """Ask before a command sees a secret. The sandbox passes on no secret but those that the user names."""
    if check.sandbox:
        return None
    environment = check.workspace.files.environment()
    if read.name is None:
        rule = rule_allowing(check, read.by)
        names = [] if rule and names_the_environment(rule) else list(environment)
    else:  # a host may have variables that we lack, so an absent variable is judged by its name
        names = [read.name] if read.name in environment or read.name.isupper() else []
    secrets = [name for name in names if is_secret(name, environment.get(name, "?")) and not _is_opened(check, name)]
    if not secrets:
        return None
    what = "it is a secret" if read.name else f"it holds secrets ({some(sorted(secrets), 3)})"
    return Steps(check, f"read ${read.name}" if read.name else "read the environment").must_ask(
        f"{what}, which only [sandbox] pass_env or a rule that names the variable opens",
        Rule("secret variables", check.tool.name, source=BUILT_IN),
    )


def _is_opened(check: CallCheck, variable: str) -> bool:
    if any(wildcard_matches(pattern, variable) for pattern in check.workspace.passed_env):
        return True
    word = rf"\b{re.escape(variable)}\b"
    naming = CommandRules(rule for rule in check.policy.allowing.of_kind("command") if re.search(word, rule.text))
    return any(naming.allowing(action) for action in check.call.actions if isinstance(action, Runs))


def judge_unknown(check: CallCheck, unknown: Unknown) -> Reason:
    """What cannot be known in advance must ask whenever any restriction might apply to it."""
    steps, policy, kind = Steps(check, unknown.text), check.policy, unknown.kind
    if kind == "run" and (refusal := steps.beyond_limits("command")):
        return refusal
    if kind != "read" and (refusal := _refused_if_read_only(steps)):
        return refusal
    if unknown.past_limits:
        return steps.must_ask(unknown.why)
    if rule := next(_rules_at_stake(check, unknown), None):
        return steps.must_ask(f"{unknown.why}, so {rule} might apply", rule)
    may_read, may_write = kind != "write", kind != "read" and check.sandbox is None
    if (may_read and policy.block_reads_outside) or (may_write and policy.block_writes_outside):
        return steps.must_ask(f"{unknown.why}, so it might leave the working directories")
    reading = (policy.allowing.every_path("read") or rule_allowing(check, unknown.by)) if kind == "read" else None
    return steps.allowed_by(None if unknown.unparsed else check.blanket or reading) or steps.by_default(unknown.why)


def _rules_at_stake(check: CallCheck, unknown: Unknown) -> Iterator[Rule]:
    runs = unknown.kind == "run"
    if runs and re.search(r"(?<![\w./-])capgraph(?![\w./-])", str(check.call.arguments.get("command"))):
        yield ASKED_COMMANDS[0]
    for rules in check.restrictions:
        if runs:
            yield from (rule for rule in rules.of_kind("command") if rule.tool == check.tool.name)
        for access in _AT_STAKE[unknown.kind]:
            on_paths = filter(None, (rules.every_path(access), *rules.of_kind(access)))
            yield from (rule for rule in on_paths if not check.is_enforced(rule))


def judge_leaving(check: CallCheck, leaving: LeavesSandbox) -> Reason:
    steps = Steps(check, "leave the sandbox")
    if leaving.permitted:
        return steps.must_ask(leaving.why)
    cause = "" if leaving.why == LeavesSandbox().why else f"{leaving.why}; "
    return steps.deny(f"{cause}the sandbox settings do not permit that")


def judge_openings(check: CallCheck, sandboxed: Sandboxed) -> Reason | None:
    """Ask before the sandbox opens a closed path. Otherwise being sandboxed only bears on the call's other actions."""
    asking = [each for each in sandboxed.opens if each.why and not check.defaults.lifting_write(each.path)]
    if not asking:
        return None
    paths = some([*dict.fromkeys(shown(each.path, check.workspace) for each in asking)])
    why = "; ".join(dict.fromkeys(str(each.why) for each in asking))
    return Steps(check, f"open {paths} to the command").must_ask(why)
