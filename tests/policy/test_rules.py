import random
import re

import pytest

from capgraph.core.actions import Connects, Reads, Spawns, Writes
from capgraph.core.diagnostics import CapgraphError, Source
from capgraph.policy.globs import WildcardIndex, wildcard_matches
from capgraph.policy.policy import Policy
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.parse import kind_of, parse_rule, rule_notes, split_rules
from tests.support.judging import ROUNDS, Judge, info, mcp_info


@pytest.mark.parametrize(
    ("text", "tool", "argument", "kind"),
    [
        ("Bash", "Bash", None, "whole"),
        (" Bash(*) ", "Bash", None, "whole"),
        ("Bash (git push *)", "Bash", "git push *", "command"),
        ("Bash(echo $(date), ok)", "Bash", "echo $(date), ok", "command"),
        ("Bash(timeout:*)", "Bash", "timeout:*", "command"),
        ("Bash(timeout:5000)", "Bash", "timeout:5000", "parameter"),
        ("Bash(run_in_background:true)", "Bash", "run_in_background:true", "parameter"),
        ("Read(C:\\keys)", "Read", "C:\\keys", "read"),
        ("Write(app/(admin)/**)", "Write", "app/(admin)/**", "edit"),
        ("Task(Explore)", "Agent", "Explore", "agent"),
        ("Agent(model:opus)", "Agent", "model:opus", "parameter"),
        ("WebFetch(domain:*.example.com)", "WebFetch", "domain:*.example.com", "domain"),
        ("mcp__My Server__get/thing", "mcp__My Server__get/thing", None, "whole"),
        ("mcp__db__query(table:users)", "mcp__db__query", "table:users", "parameter"),
    ],
)
def test_parsing(text, tool, argument, kind):
    rule = parse_rule(text)
    assert (rule.tool, rule.argument, kind_of(rule)) == (tool, argument, kind)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("Bash(ls", "write Bash(ls)"),
        ("Bash:*", "write Bash for every call"),
        ("Bash git push", "write Bash(git push)"),
        ("Bash()", "write Bash for every call"),
        ("Bash(ls) # safe", "entry of its own"),
        ("Bash(ls), Bash(rm *)", "entry of its own"),
        ("Read, Write", "entry of its own"),
        ("mcp__a mcp__b", "Tool(pattern)"),
        ("WebFetch(domain:)", "WebFetch(domain:example.com)"),
        ("(ls)", "Tool(pattern)"),
        ("", "Tool(pattern)"),
        (7, "as a string"),
    ],
)
def test_a_bad_rule_has_a_remedy(text, remedy):
    with pytest.raises(RuleError) as raised:
        parse_rule(text)
    assert remedy in raised.value.remedy


def test_splitting_keeps_commas_in_parentheses():
    assert split_rules("Read, Agent(a, b),, Bash(f(x, y)) ") == ["Read", "Agent(a, b)", "Bash(f(x, y))"]


@pytest.mark.parametrize(
    ("text", "verdict", "remedy"),
    [
        ("Write(src/**)", "allow", "Edit(src/**)"),
        ("Glob(hr/**)", "deny", "Read(hr/**)"),
        ("Read(/etc/passwd)", "deny", "Read(//etc/passwd)"),
        ("Bash(command:rm *)", "deny", "Bash(rm *)"),
        ("WebFetch(https://example.com)", "deny", "WebFetch(domain:example.com)"),
        ("WebFetch(https://example.com/docs)", "allow", "WebFetch(domain:example.com)"),
        ("mcp__*", "allow", "mcp__SERVER__*"),
        ("Bash(run_in_background:true)", "allow", "by command"),
        ("Edit(!x)", "allow", "deny or ask"),
    ],
)
def test_traps_are_warned_of(text, verdict, remedy):
    [note] = rule_notes(parse_rule(text, Source("settings.json", 4)), verdict)
    assert (note.level, str(note.source)) == ("warning", "settings.json:4")
    assert remedy in note.remedy


@pytest.mark.parametrize("text", ["Bash(npm:*)", "Edit(/src/**)", "Read(//etc/**)", "mcp__git__*", "Bash(command:*)"])
def test_sound_rules_get_no_note(text):
    assert rule_notes(parse_rule(text), "allow") == rule_notes(parse_rule(text), "deny") == []


def test_a_policy_is_an_immutable_value():
    first, second = Policy(allow="Read", mode="acceptEdits"), Policy(deny=["Bash"], mode="plan", never_prompt=True)
    merged = first | second
    assert merged == Policy(allow=["Read"], deny=["Bash"], mode="plan", never_prompt=True)
    assert len({merged, first | second, first}) == 2
    assert first.deny == ()
    with pytest.raises(AttributeError):
        first.allow = ()
    with pytest.raises(CapgraphError, match="not a mode"):
        Policy(mode="yolo")


def test_any_text_is_refused_or_usable_in_every_list(tmp_path):
    names = ["Bash", "Read", "Edit", "WebFetch", "Agent", "mcp__a__b", "mcp__*", "*", "", "é"]
    pieces = [*"()*!/\\[]^-?:,.~ \n\0a", "**", "..", "domain:", "path:", "[:alpha:]", "C:", "中", "ß"]
    chance = random.Random(1)
    usable = 0
    for _ in range(1_500 * ROUNDS):
        body = "".join(chance.choices(pieces, k=chance.randrange(7)))
        text = chance.choice(names) + chance.choice(["({})", "({})", "{}"]).format(body)
        try:
            rule = parse_rule(text)
        except RuleError as error:
            assert error.remedy
            continue
        usable += 1
        assert parse_rule(rule.text) == rule
        listed = chance.choice(["allow", "ask", "deny"])
        rule_notes(rule, listed)
        judge = Judge(tmp_path, **{listed: [rule]})
        actions = (Reads(judge.path("a/a")), Writes(judge.path("a")), Connects("a.a"), Spawns("a"))
        assert "could not be judged" not in str(judge(mcp_info("a", "b"), *actions, path="a")), text
    assert usable > 500


def test_wildcards_agree_with_regular_expressions():
    chance = random.Random(2)
    for _ in range(100 * ROUNDS):
        patterns = {"".join(chance.choices("ab*", k=chance.randrange(6))) for _ in range(10)}
        index = WildcardIndex()
        for pattern in patterns:
            index.add(pattern, pattern)
        text = "".join(chance.choices("ab", k=chance.randrange(7)))
        assert set(index.matching(text)) == {p for p in patterns if re.fullmatch(p.replace("*", ".*"), text)}


def test_patterns_that_would_backtrack_for_ever_end(tmp_path):
    assert not wildcard_matches("*a" * 60 + "*b*", "a" * 5_000)
    judge = Judge(tmp_path, deny=[f"Read({'*a' * 60}*b*)", f"Read({'**/a/' * 40}b)", "*a" * 60 + "*b*"])
    assert judge.read("a" * 250) == judge.read("a/" * 200) == "allow"
    assert judge(info("a" * 64, "reads")).verdict == "allow"
