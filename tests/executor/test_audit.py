import json
import os
from pathlib import Path

import pytest

from capgraph.core.diagnostics import CapgraphError, Source
from capgraph.policy.policy import Policy
from tests.support.judging import rules

SECRET = "made" + "Up0123456789value"


async def test_each_decision_is_logged_with_agent_input_rule_and_outcome(bench):
    bench.add("query")
    bench.policy = Policy(deny=rules("query(table:users)", source=Source("capgraph.toml", 3)))
    await bench.run(("query", {"table": "users"}), ("nothing", {}), ("query", {"table": "logs", "api_key": SECRET}))
    refused, rejected, allowed, ended = entries = list(bench.audit.entries())
    assert [entry["outcome"] for entry in entries] == ["refused", "rejected", "allowed", "succeeded"]
    assert (refused["agent"], refused["input"], rejected["tool"]) == ("worker", {"table": "users"}, "nothing")
    assert [(reason["rule"], reason["source"]) for reason in refused["reasons"]] == [
        ("query(table:users)", "capgraph.toml:3")
    ]
    assert (allowed["input"], allowed["call"]) == ({"table": "logs", "api_key": "***"}, ended["call"])
    assert os.stat(bench.audit.path).st_mode & 0o77 == 0


async def test_a_secret_does_not_leak_through_a_validation_error(bench):
    bench.add("login", schema={"type": "object", "properties": {"password": {"maxLength": 3}}, "maxProperties": 0})
    await bench.call("login", password=SECRET)
    assert SECRET not in Path(bench.audit.path).read_text()


async def test_nothing_runs_unlogged(bench):
    tool = bench.add("work")
    os.makedirs(bench.audit.path)
    assert "audit log" in (await bench.call("work")).result.text
    assert not tool.received


async def test_a_torn_line_costs_only_itself_and_a_newer_one_is_refused(bench):
    path = Path(bench.audit.path)
    path.parent.mkdir()
    path.write_text('{"version": 1, "ti')
    await bench.call("nothing")
    assert len(list(bench.audit.entries())) == 1
    path.write_text('{"version": 2}\n')
    with pytest.raises(CapgraphError, match="newer capgraph"):
        list(bench.audit.entries())


async def test_a_long_input_is_cut_without_leaving_half_a_secret(bench):
    await bench.call("nothing", text="x" * 3_985 + f" sk-{SECRET}")
    (entry,) = bench.audit.entries()
    assert "sk-" not in json.dumps(entry) and "characters in all" in json.dumps(entry)
