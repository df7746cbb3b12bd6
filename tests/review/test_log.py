import json
import shutil
import tomllib
from pathlib import Path

import pytest

from capgraph.system.folders import project_folder
from tests.hosts.events import cli, send, shell


@pytest.fixture
def day(project):
    """Some work in two hosts and a direct call."""
    project.write("capgraph.toml", '[permissions]\ndeny = ["Bash(sudo *)"]\nask = ["Bash(git push *)"]')
    for command, answer in [("make test", "allow")] * 3 + [("git push", "allow"), ("npm publish", "deny")]:
        cli(project, "approvals", answer, shell(project, "gemini", command).approval)
        shell(project, "gemini", command)
        shell(project, "gemini", command, moment="after")
    for _ in range(2):
        send(project, "codex", "mcp__db__find", {"note": "\x1b[2J"})
        shell(project, "codex", "sudo ls")
    project.cli("call", "Bash", "ls missing")
    return project


def test_one_log_has_every_way_in_and_can_be_filtered(day):
    summary = day.json("log")["summary"]
    assert (summary["hosts"], summary["denying_rules"]) == ({"gemini": 10, "codex": 4}, {"Bash(sudo *)": 2})
    assert summary["prompts"] == 6
    refused = day.json("log", "--outcome", "refused", "--host", "codex", "--tool", "Ba*", "--since", "1h", "-n", 1)
    assert [line["input"] for line in refused["entries"]] == [{"command": "sudo ls"}]
    assert day.json("log", "--since", "2999-01-01")["entries"] == []
    assert day.cli("log", "--since", "yesterday").returncode == 2

    text = day.cli("log").stdout
    assert "denied by Bash(sudo *)" in text and "\x1b" not in text
    assert [line.split()[3] for line in text.splitlines() if "ls missing" in line] == ["failed"]


def test_the_suggested_rules_remove_their_prompts_and_nothing_is_written(day):
    before = (day.root / "capgraph.toml").read_text()
    found = day.json("log", "--suggest")["suggestions"]
    assert [(each["prompts"], each["approved"]) for each in found] == [(3, 3), (1, 0)]
    rules = tomllib.loads(f"allow = [\n{day.cli('log', '--suggest').stdout}]")["allow"]
    assert rules == [rule for each in found for rule in each["rules"]] and rules[1] == "mcp__db__find"
    assert (day.root / "capgraph.toml").read_text() == before

    day.write("capgraph.toml", f"{before}\nallow = {json.dumps(rules)}")
    assert [shell(day, "gemini", command).verdict for command in ("make test", "make deploy")] == ["allow", "deny"]
    assert [each["example"] for each in day.json("log", "--suggest")["suggestions"]] == ["make deploy"]


def test_the_log_of_the_first_release_is_read(project):
    [sample] = (Path(__file__).parents[1] / "compatibility/v1").rglob("audit.jsonl")
    path = Path(project_folder(str(project.root), "audit.jsonl"))
    path.parent.mkdir(parents=True)
    shutil.copy(sample, path)
    assert len(project.json("log")["entries"]) == len(sample.read_text().splitlines())
    assert [project.cli("log", *options).returncode for options in ((), ["--suggest"])] == [0, 0]


def test_a_patch_of_several_files_gets_a_rule_for_each(project):
    text = f"*** Begin Patch\n*** Add File: src/a\n+{'long ' * 2000}\n*** Delete File: lib/b\n*** End Patch"
    assert send(project, "codex", "apply_patch", {"command": text}).verdict == "deny"
    [found] = json.loads(cli(project, "log", "--suggest", "--json"))["suggestions"]
    project.write("capgraph.toml", f"permissions.allow = {json.dumps(found['rules'])}")
    assert len(found["rules"]) == 2 and send(project, "codex", "apply_patch", {"command": text}).verdict is None
