"""CONTRIBUTING.md's recipe for a kind of rule: an action, a matcher and a row in `MATCHERS` are all that it takes."""

import pytest
from msgspec import Struct

from capgraph.core.tables import Quota
from capgraph.policy.rules.matcher import Matcher
from capgraph.policy.rules.parse import MATCHERS, parse_rule
from tests.support.judging import Judge


class Queries(Struct, frozen=True):
    table: str

    def __str__(self):
        return f"query {self.table}"


class TableMatcher(Matcher):
    kind = "table"
    action = Queries

    def applies_to(self, action, *, granting):
        return self.matches(action.table)


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setitem(MATCHERS, "Sql", TableMatcher)


@pytest.mark.parametrize(
    ("settings", "verdict", "why"),
    [
        ({}, "ask", "no rule allows it"),
        ({"allow": ["Sql(users)"]}, "ask", "no rule allows it"),
        ({"allow": ["Sql(log*)"]}, "allow", "allowed by Sql(log*)"),
        ({"allow": ["Sql"]}, "allow", "allowed by Sql"),
        ({"allow": ["Sql"], "ask": ["Sql(logs)"]}, "ask", "Sql(logs) asks first"),
        ({"allow": ["Sql"], "deny": ["Sql(logs)"]}, "deny", "denied by Sql(logs)"),
        ({"allow": ["Sql"], "tools": ["Sql(users)"]}, "deny", "this agent is limited to Sql(users)"),
        ({"allow": ["Sql"], "mode": "plan"}, "deny", "plan mode refuses"),
    ],
)
def test_rules_limits_and_modes_apply(tmp_path, settings, verdict, why):
    assert str(Judge(tmp_path, **settings)("Sql", Queries("logs"))).startswith(f"{verdict}: query logs: {why}")


def test_a_quota_counts_the_action(tmp_path):
    judge = Judge(tmp_path, allow=["Sql"], quotas=[Quota(tool=parse_rule("Sql(logs)"), max=0)])
    assert [judge("Sql", Queries(table)).verdict for table in ("logs", "users")] == ["deny", "allow"]
