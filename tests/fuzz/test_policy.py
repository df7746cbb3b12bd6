"""Damaged rules and expressions, and secrets among noise."""

import json
from urllib.parse import quote

import pytest

from capgraph.core.redaction import Redactor
from capgraph.policy.decide import decide
from capgraph.policy.expressions import Bindings, Failed, compiled
from capgraph.policy.rules.matcher import RuleError
from capgraph.policy.rules.parse import parse_rule, rule_notes
from capgraph.policy.rules.resources import fetching
from tests.fuzz.damage import PIECES, damaged, damaged_text, rounds
from tests.support.judging import Judge, mcp_info, rules

pytestmark = pytest.mark.slow

RULES = ["Resource(wiki:docs://a/*)", "Prompt(*:gr*)", "mcp__a__b(to:*@a.test)", "Bash(timeout:5)", "Grep(-i:true)"]
URIS = ["docs://a/b?c#d", "file://host/a/%2e%2e/b", "greet"]
EXPRESSIONS = [
    "input.amount > 100 && agent == 'main'",
    "input.to.all(a, a.endsWith('@a.test')) || 'leads' in principal.groups",
    "input.note.matches('^(a+)+$') ? size(labels) > 0 : has(principal.claims.email)",
    "input.to.map(a, a.replace('a', 'bb')).join(',').substring(1, 3) == '%s'.format([input.note])",
    "timestamp(input.note) + duration('1h') > timestamp(input.amount) || bytes(input.note)[0] == 1 / 0",
    "input.note",
]
INPUT = {"amount": 5, "to": ["a@a.test"], "note": "aaa"}


def test_a_rule_is_refused_or_judges_any_request(tmp_path):
    for rng in rounds(300):
        try:
            rule = parse_rule(damaged_text(rng, rng.choice(RULES)))
        except RuleError as error:
            assert error.remedy
            continue
        rule_notes(rule, listed := rng.choice(["allow", "ask", "deny"]))
        judge, name = Judge(tmp_path, **{listed: [rule]}), damaged_text(rng, rng.choice(URIS))
        call = fetching(rng.choice(["resource", "template", "prompt"]), "wiki", name, judge.workspace)
        for decision in (decide(call, judge.context), judge(mcp_info("a", "b"), to=damaged(rng, "b@a.test"))):
            assert "could not be judged" not in str(decision), (rule, name)


def test_no_spelling_of_a_denied_uri_is_allowed(tmp_path):
    judge = Judge(tmp_path, allow=rules("Resource(*:*)"), deny=rules("Resource(*:docs://hr/*)", "Read(//srv/hr/**)"))
    for rng in rounds(200):
        start, parts = rng.choice([("docs://", ["hr", "pay"]), ("file:///", ["srv", "hr", "pay"])])
        parts = ["".join(rng.choice([char, char, f"%{ord(char):02x}"]) for char in part) for part in parts]
        steps = (rng.choice(["", "./", "x/../", "x/%2e%2E/"]) + part for part in parts)
        uri = rng.choice([start, start.upper()]) + rng.choice(["/", "//", "%2f"]).join(steps)
        uri += rng.choice(["", "?a=/../../..", "#b"])
        assert decide(fetching("resource", "wiki", uri, judge.workspace), judge.context).verdict == "deny", uri


def test_an_expression_is_refused_or_has_a_value_or_a_reason():
    pieces = [*PIECES, "input", ".map(a, [a, a])", "9" * 30, "(" * 300, "r'", '"""', "//", "dyn(", "b'\\xff'"]
    for rng in rounds(150):
        text = rng.choice(EXPRESSIONS)
        try:
            expression = compiled(damaged_text(rng, text, pieces) if rng.random() < 0.6 else text)
        except RuleError as error:
            assert error.remedy
            continue
        bindings = Bindings(given if isinstance(given := damaged(rng, INPUT), dict) else {}, None, "main", {})
        try:
            assert expression.holds(bindings) in (True, False)
        except Failed as error:
            assert str(error)
        assert expression.evidence(bindings).isprintable()


def test_no_short_expression_builds_a_huge_value():
    """Every step makes the value ten times as large."""
    tenfold = ["[a+a+a+a+a+a+a+a+a+a]", "[[a,a,a,a,a,a,a,a,a,a]]", "[a.replace('a', 'aaaaaaaaaa')]"]
    tenfold += ["[a.replace('', a)]", "[a.split('').join('aaaaaaaaa')]"]
    for rng in rounds(50):
        text = "[a] == []"
        for step in rng.choices(tenfold, k=8):
            text = f"{step}.{rng.choice(['all', 'exists', ' exists_one '])}(a, {text})"
        before, after = rng.choice([("", ""), ('// "\n', ' // "'), ("r'\\' == '' || ", " || '' == ''")])
        with pytest.raises(RuleError, match="exhausts memory"):
            compiled(f"{before}['aaaaaaaaaa'].all(a, {text}){after}")
    compiled(" || ".join(f"input.to.exists(a, a.startsWith('{n}') && a.endsWith('@example.com'))" for n in range(8)))
    compiled("input.iban.replace(' ', '').replace('-', '').replace('.', '').replace(input.bank, '') == 'DE8937040044'")


def test_a_secret_stays_hidden_among_any_text():
    for rng in rounds(300):
        known, unknown = (f"{rng.getrandbits(80):x}Q7" + rng.choice(["", "+/=", "@x"]) for _ in range(2))
        forms = [known, quote(known, safe=""), f"ghp_{unknown}", f"--password {unknown}", f'"api_key": "{unknown}"']
        before, after = ("".join(rng.choices(PIECES, k=rng.randrange(12))) for _ in range(2))
        text = f"{before} {rng.choice(forms)} {after}"
        shown = json.dumps(Redactor({"SHOP_TOKEN": known}).value(rng.choice([text, [text], {text: {"a": text}}])))
        assert known[:16] not in shown and unknown[:16] not in shown, text
