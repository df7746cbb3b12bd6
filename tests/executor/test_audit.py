import json

SECRET = "made" + "Up0123456789value"


async def test_each_decision_is_logged_with_agent_input_rule_and_outcome(bench):
    bench.add("query")
    bench.project.agent("worker")
    bench.project.write("capgraph.toml", '[permissions]\n\ndeny = ["query(table:users)"]')
    calls = ("query", {"table": "users"}), ("nothing", {}), ("query", {"table": "logs", "api_key": SECRET})
    async with bench.agent("worker") as agent:
        await bench.run(*calls, agent=agent)
    refused, rejected, allowed, ended = entries = bench.audit()
    assert [entry["outcome"] for entry in entries] == ["refused", "rejected", "allowed", "succeeded"]
    assert (refused["agent"], refused["input"], rejected["tool"]) == ("worker", {"table": "users"}, "nothing")
    assert [(reason["rule"], reason["source"]) for reason in refused["reasons"]] == [
        ("query(table:users)", "capgraph.toml:3")
    ]
    assert (allowed["input"], allowed["call"]) == ({"table": "logs", "api_key": "***"}, ended["call"])
    assert bench.stored("audit.jsonl").stat().st_mode & 0o77 == 0


async def test_a_secret_does_not_leak_through_a_validation_error(bench):
    bench.add("login", schema={"type": "object", "properties": {"password": {"maxLength": 3}}, "maxProperties": 0})
    await bench.call("login", password=SECRET)
    assert SECRET not in bench.stored("audit.jsonl").read_text()


async def test_nothing_runs_unlogged(bench):
    received = bench.add("work")
    await bench.call("nothing")
    (path := bench.stored("audit.jsonl")).unlink()
    path.mkdir()
    assert "audit log" in (await bench.call("work")).result.text
    assert not received


async def test_a_torn_line_costs_only_itself_and_a_newer_one_is_refused(bench, project):
    await bench.call("nothing")
    (path := bench.stored("audit.jsonl")).write_text('{"version": 1, "ti')
    await bench.call("nothing")
    assert len(project.json("log")["entries"]) == 1
    path.write_text('{"version": 2}\n')
    assert "newer capgraph" in project.cli("log").stderr


async def test_a_long_input_is_cut_without_leaving_half_a_secret(bench):
    await bench.call("nothing", text="x" * 3_985 + f" sk-{SECRET}")
    (entry,) = bench.audit()
    assert "sk-" not in json.dumps(entry) and "characters in all" in json.dumps(entry)
