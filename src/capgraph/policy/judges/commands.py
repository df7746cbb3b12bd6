"""Verdicts on the commands of a shell call, the variables that they read, and the parts that cannot be known."""

import re
import shlex
from collections.abc import Iterator

from capgraph.core.actions import ReadsVariable, Runs, Unknown
from capgraph.core.rules import Reason, Rule
from capgraph.core.secrets import is_secret
from capgraph.core.text import some
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.judges.check import CallCheck
from capgraph.policy.protections import ASKED_COMMANDS, BUILT_IN, names_the_environment
from capgraph.policy.rules.commands import CommandRules
from capgraph.policy.rules.index import Access, RuleList

# A path that may not be read may not be edited either, and an unknown command might do both.
_AT_STAKE: dict[str, tuple[Access, ...]] = {"read": ("read",), "write": ("edit", "read"), "run": ("read", "edit")}


def judge_run(check: CallCheck, run: Runs) -> Reason | None:
    """None for a wrapper that no rule objects to."""
    if run not in check.commands:
        check.commands[run] = _judge_run(check, run)
    return check.commands[run]


def rule_allowing(check: CallCheck, run: Runs | None) -> Rule | None:
    reason = judge_run(check, run) if run else None
    return reason.rule if reason and reason.verdict == "allow" else None


def _judge_run(check: CallCheck, run: Runs) -> Reason | None:
    action = " ".join([word if "…" in word else shlex.quote(word) for word in run.argv])
    harmless = run.caveat is None and (run.wrapper or run.nature == "reads")
    needs_no_rule = run.wrapper and harmless
    unconfined = needs_no_rule or (harmless and run.argv[:1] == ("cd",))  # it only says where the others run

    def catching(rules: RuleList) -> Rule | None:
        return rules.commands(run.shell).catching(run)

    def allowing(rules: RuleList) -> Rule | None:
        return rules.commands(run.shell).allowing(run)

    objection = (
        check.denied(action, catching)
        or (None if unconfined else check.beyond_limits(action, "command", allowing))
        or (None if harmless or check.cannot_write else check.not_read_only(action))
        or check.asked(action, catching)
        or _might_be_caught(check, run, action)
        or _asked_by_default(action, check.defaults.on_command(run))
    )
    if objection or needs_no_rule:
        return objection
    if granted := check.allowed(action, allowing(check.policy.allowing) or check.blanket):
        return granted if harmless or (run.nature == "edits" and not run.caveat) else check.unless_unenforced(granted)
    if harmless:
        return Reason(action, "allow", "it only reads")
    if run.nature == "edits" and run.caveat is None and check.mode == "acceptEdits":
        return Reason(action, "allow", "it only edits files, in acceptEdits mode")
    reason = check.by_default(action, run.caveat or "no rule allows it")
    return reason if run.nature == "edits" and not run.caveat else check.unless_unenforced(reason)


def _might_be_caught(check: CallCheck, run: Runs, action: str) -> Reason | None:
    for rules in (*check.denies, check.policy.asking):
        if rule := rules.commands(run.shell).might_catch(run):
            return Reason(action, "ask", f"part of it is computed, so {rule} might apply", rule, mandatory=True)
    return None


def _asked_by_default(action: str, rule: Rule | None) -> Reason | None:
    why = f"{rule} asks first, as it reaches credentials or the rules themselves; an allow that names it lifts that"
    return Reason(action, "ask", why, rule, mandatory=True) if rule else None


def judge_variable(check: CallCheck, read: ReadsVariable) -> Reason | None:
    """None unless it is a secret. The sandbox passes on no secret but those that the user names."""
    if check.sandbox:
        return None
    environment = check.workspace.files.environment()
    if read.name is None:
        rule = rule_allowing(check, read.by)
        names = [] if rule and names_the_environment(rule) else list(environment)
    else:  # by its name alone if we lack it, as a host that asks us may have variables that we do not
        names = [read.name] if read.name in environment or read.name.isupper() else []
    secrets = [name for name in names if is_secret(name, environment.get(name, "?")) and not _is_opened(check, name)]
    if not secrets:
        return None
    action = f"read ${read.name}" if read.name else "read the environment"
    what = "it is a secret" if read.name else f"it holds secrets ({some(sorted(secrets), 3)})"
    why = f"{what}, which only [sandbox] pass_env or a rule that names the variable opens"
    return Reason(action, "ask", why, Rule("secret variables", check.tool.name, source=BUILT_IN), mandatory=True)


def _is_opened(check: CallCheck, variable: str) -> bool:
    if any(wildcard_matches(pattern, variable) for pattern in check.workspace.passed_env):
        return True
    word = rf"\b{re.escape(variable)}\b"
    naming = CommandRules(rule for rule in check.policy.allowing.of_kind("command") if re.search(word, rule.text))
    return any(naming.allowing(action) for action in check.actions if isinstance(action, Runs))


def judge_unknown(check: CallCheck, unknown: Unknown) -> Reason:
    action, reads = unknown.text, unknown.kind == "read"
    refusal = (check.beyond_limits(action, "command", lambda _: None) if unknown.kind == "run" else None) or (
        None if reads or check.cannot_write else check.not_read_only(action)
    )
    if refusal:
        return refusal
    if unknown.past_limits:
        return Reason(action, "ask", unknown.why, mandatory=True)
    if rule := next(_rules_at_stake(check, unknown), None):
        return Reason(action, "ask", f"{unknown.why}, so {rule} might apply", rule, mandatory=True)
    if _might_leave_bounds(check, unknown):
        return Reason(action, "ask", f"{unknown.why}, so it might leave the working directories", mandatory=True)
    reading = (check.policy.allowing.every_path("read") or rule_allowing(check, unknown.by)) if reads else None
    rule = None if unknown.unparsed else check.blanket or reading
    return check.allowed(action, rule) or check.by_default(action, unknown.why)


def _rules_at_stake(check: CallCheck, unknown: Unknown) -> Iterator[Rule]:
    if unknown.kind == "run" and re.search(r"(?<![\w./-])capgraph(?![\w./-])", str(check.arguments.get("command"))):
        yield ASKED_COMMANDS[0]
    for rules in (*check.denies, check.policy.asking):
        if unknown.kind == "run":
            yield from (rule for rule in rules.of_kind("command") if rule.tool == check.tool.name)
        for access in _AT_STAKE[unknown.kind]:
            for rule in filter(None, (rules.every_path(access), *rules.of_kind(access))):
                if not check.is_enforced(rule):
                    yield rule


def _might_leave_bounds(check: CallCheck, unknown: Unknown) -> bool:
    reads = check.policy.block_reads_outside and unknown.kind != "write"
    return reads or (check.policy.block_writes_outside and unknown.kind != "read" and check.sandbox is None)
