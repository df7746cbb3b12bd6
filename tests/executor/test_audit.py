import json
import os
from pathlib import Path

import pytest

from capgraph.core.diagnostics import CapgraphError, Source
from capgraph.executor.secrets import Masker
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


@pytest.mark.parametrize(
    "template",
    [
        "API_TOKEN={} make",
        "export STRIPE_KEY='{}'",
        "fetch -H 'Authorization: Bearer {}'",
        "fetch -H 'X-Api-Key: {}'",
        "fetch -u me:{} x",
        "fetch -ume:{} x",
        "login --password {}",
        "docker login -u me -p {}",
        "redis-cli -h db -a {}",
        "aws configure set aws_secret_access_key {}",
        'STRIPE_KEY = "{}"',
        "https://x.test/?a=1&key={}",
        "https://{}0123456789abcdef@x.test/r.git",
        '{{"password": "a\\"{}"}}',
        "mysql -u root -p{} app",
        "postgres://me:{}@db.test/x",
        "https://x.test/?access_token={}&a=1",
        '{{"client_secret": "{}"}}',
        "echo ghp_{}",
        "echo sk-ant-{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}",
        "x" * 3_990 + " sk-{}",
    ],
    ids=lambda template: template[-30:],
)
def test_secrets_in_text_are_masked(template):
    assert SECRET[:5] not in json.dumps(Masker().mask({"a": [template.format(SECRET)]}))


@pytest.mark.parametrize("given", [{"stripeKey": SECRET}, {"X-Auth": SECRET}, {"args": ["--token", SECRET]}])
def test_secrets_in_fields_are_masked(given):
    assert SECRET not in json.dumps(Masker().mask(given))


def test_the_value_of_a_secret_variable_is_masked_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    assert Masker().text(f"echo {SECRET}") == "echo ***"


def test_ordinary_input_is_left_alone():
    ordinary = {"command": "git log --grep token -- src/secrets.py", "max_tokens": 5, "url": "https://x.test:8/a@b"}
    assert Masker().mask(ordinary) == ordinary
    assert Masker().text("TOKEN=$(vault read x)") == "TOKEN=$(vault read x)"
