"""Conditions, quotas and `[flow]` under review."""

import pytest

from tests.support.history import commit, since


def rule(verdict, when, text="refund"):
    return f'[[rules]]\n{verdict} = "{text}"\nwhen = "{when}"\n'


def quota(most, more=""):
    return f'[[quotas]]\ntool = "refund"\nmax = {most}\n{more}\n'


def effects(project, before, after):
    project.write("capgraph.toml", before)
    commit(project.root)
    project.write("capgraph.toml", after)
    return since(project).effects


LOOSER_THEN_TIGHTER = [
    ("", rule("ask", "input.amount > 100")),
    (rule("ask", "input.amount > 100"), rule("ask", "input.amount >= 100")),
    (rule("ask", "input.amount > 100 && agent == 'a'"), rule("deny", "input.amount > 50")),
    (rule("allow", "input.amount < 100"), rule("allow", "input.amount < 50 && agent == 'a'")),
    (rule("deny", "agent == 'a'"), '[permissions]\ndeny = ["refund"]'),
    (rule("deny", "true", "Bash(git push *)"), rule("deny", "true", "Bash(git *)")),
    (quota(5), quota(4)),
    ("", quota(4)),
    ("[tools.send]\nreturns = []", "[tools.send]\nreturns = []\nsends_to = ['to']"),
    ("[tools.send]\nreturns = []", "[tools.send]\nreturns = ['untrusted']"),
    ("[tools.send]\nvouches = ['id']", ""),
    ("", "[tools.send]\nirreversible = true"),
    ("", "[flow]\nenabled = true"),
    ("[flow]\ntrusted_destinations = ['*@a.test']", ""),
]


@pytest.mark.parametrize(("looser", "tighter"), LOOSER_THEN_TIGHTER)
def test_diff_tells_loosening_from_tightening(project, looser, tighter):
    assert effects(project, looser, tighter) == {"narrows"}
    assert "widens" in effects(project, tighter, looser)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (rule("ask", "input.amount > 100"), rule("ask", "input.amount * 2 > 100")),
        (rule("ask", "agent == 'a' && input.n > 1 || input.m > 1"), rule("ask", "agent == 'a'")),
        (rule("ask", "input.note == 'a b'"), rule("ask", "input.note == 'a  b'")),
        (quota(5), quota(1, 'window = "1h"')),
    ],
)
def test_what_diff_cannot_prove_tighter_widens(project, before, after):
    assert "widens" in effects(project, before, after)


def test_moving_a_table_changes_nothing(project):
    tables = rule("ask", "input.amount > 100") + quota(5) + "[tools.send]\nreturns = []\n[flow]\nenabled = true\n"
    assert effects(project, tables, "# A comment.\n" + tables) == set()
