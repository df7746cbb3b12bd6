import pytest

from capgraph.policy.policy import Policy
from capgraph.policy.rules.names import ToolNames
from tests.support.judging import info, mcp_info, rules

LONG = "list_" + "very_" * 14 + "long.name"


@pytest.mark.spec("R05", "R06", "R14")
@pytest.mark.parametrize(
    ("rule", "tool", "denies", "grants"),
    [
        ("Bash", info("Bash"), True, True),
        ("B*", info("Bash"), True, False),
        ("*", mcp_info("git", "log"), True, False),
        ("mcp__*", mcp_info("git", "log"), True, False),
        ("mcp__git*", mcp_info("github", "x"), True, False),
        ("mcp__git", mcp_info("git", "log"), True, True),
        ("mcp__git__*", mcp_info("git", "log"), True, True),
        ("mcp__git__l*", mcp_info("git", "log"), True, True),
        ("mcp__git__lo", mcp_info("git", "log"), False, False),
        ("mcp__git", mcp_info("github", "x"), False, False),
        ("mcp__git__*", mcp_info("github", "x"), False, False),
        # Servers with two underscores in their names.
        ("mcp__a", mcp_info("a__b", "c"), True, False),
        ("mcp__a__*", mcp_info("a__b", "c"), True, False),
        ("mcp__a__b", mcp_info("a__b", "c"), True, False),
        ("mcp__a__b__*", mcp_info("a__b", "c"), True, True),
        ("mcp__a__b", mcp_info("a", "b__c"), False, False),
        # Identity, not the shape of the name.
        ("mcp__calc", mcp_info("calc", "add", name="add"), True, True),
        ("mcp__calc__add", mcp_info("calc", "add", name="add"), True, True),
        ("add", mcp_info("calc", "add", name="add"), True, True),
        ("mcp__*", mcp_info("calc", "add", name="add"), True, False),
        ("mcp__git", mcp_info("calc", "mcp__git__log", name="mcp__git__log"), False, False),
        ("mcp__git__*", info("mcp__git__log"), True, False),
        # Sanitised and shortened names.
        ("mcp__my.db__get/x", mcp_info("my.db", "get/x"), True, True),
        ("mcp__my_db", mcp_info("my.db", "get/x"), True, True),
        (f"mcp__s__{LONG}", mcp_info("s", LONG, name="mcp__s__list_1a2b3c"), True, True),
        (f"mcp__s__{LONG.replace('.', '_')}", mcp_info("s", LONG, name="mcp__s__list_1a2b3c"), True, True),
        ("mcp__s__get_x", mcp_info("s", "get.x", name="mcp__s__get_x_1a2b3c"), True, False),
        ("mcp__my_db", mcp_info("my.db", "get.x", name="mcp__my_db__get_x_1a2b3c"), True, True),
        ("mcp__my_db", mcp_info("my.db", "x", name="mcp__my_db__x_1a2b3c"), True, False),
    ],
)
def test_what_a_name_reaches(rule, tool, denies, grants):
    assert bool(Policy(deny=[rule]).hiding(tool)) == denies
    assert bool(Policy(allow=[rule]).allowing.whole(tool)) == grants


@pytest.mark.spec("R15")
def test_a_rule_on_arguments_hides_nothing():
    policy = Policy(deny=["Bash(rm *)", "mcp__db__query(table:users)", "Read(**)"])
    assert not any(map(policy.hiding, [info("Bash"), info("Read"), mcp_info("db", "query")]))


def test_the_first_rule_is_the_one_named():
    listed = rules("Read", "mcp__git__*", "mcp__git", "mcp__git__log(x:1)")
    assert ToolNames(listed).match(mcp_info("git", "log")) is listed[1]
    assert ToolNames(listed).matching(mcp_info("git", "log")) == listed[1:]
