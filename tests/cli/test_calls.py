"""check, call and headless run."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.models import Fault, MockModel, call
from tests.support.servers import ServerLog, entry, until

spec = pytest.mark.spec


@spec("R15", "R47")
@pytest.mark.parametrize(
    ("command", "verdict", "status"), [("git log", "allow", 0), ("{ git -C lib push; }", "deny", 1), ("make", "ask", 3)]
)
def test_one_visible_bash_has_three_verdicts(project, command, verdict, status):
    project.permissions(allow=["Bash(git *)"], deny=["Bash(git push *)"])
    done = project.cli("check", "Bash", command, "--json")
    answer = json.loads(done.stdout)
    assert (answer["verdict"], done.returncode) == (verdict, status)
    if verdict == "deny":
        [reason] = [reason for reason in answer["reasons"] if reason["verdict"] == "deny"]
        assert (reason["rule"], reason["source"]) == ("Bash(git push *)", ".claude/settings.json:7")


def test_a_batch_gets_a_line_each_and_starts_only_the_servers_that_it_names(project, tmp_path):
    logs = {name: ServerLog(tmp_path / name) for name in ("used", "idle")}
    project.write(".mcp.json", {"mcpServers": {name: entry(log=log) for name, log in logs.items()}})
    project.permissions(allow=["mcp__used"], deny=["Write"])
    asked = [("mcp__used__echo", {}), ("Write", "a.txt"), ("Nothing", {}), ("Read", {"file_path": 3}), ("Read", "a")]
    lines = "".join(json.dumps({"tool": tool, "input": given}) + "\r\n\r\n" for tool, given in asked)
    batch = project.write("batch.jsonl", lines.encode("utf-16"))
    done = project.cli("check", "--batch", batch)
    verdicts = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, [each["verdict"] for each in verdicts]) == (0, ["allow", "deny", "deny", "deny", "allow"])
    assert verdicts[1]["reasons"][0]["rule"] == "Write"
    assert (logs["used"].starts, logs["used"].calls, logs["idle"].starts) == (1, [], 0)
    broken = project.cli("check", "--batch", "-", stdin='{"tool": "Read"}\n{"tol": 1}\n')
    assert (broken.returncode, "stdin:2" in broken.stderr) == (2, True)


@spec("R23")
def test_check_knows_that_a_fork_starts_no_agent(project):
    assert [project.cli("check", "Agent", "Explore", "--as", role).returncode for role in ("main", "fork")] == [0, 1]


@spec("R21", "R24", "R28")
def test_check_refuses_what_the_role_would_refuse(project):
    project.agent("drifter", background=True)
    inputs = ["Explore", "drifter", "fork", {"run_in_background": True}, {"name": "cy"}]
    asked = [*({"tool": "Agent", "input": given} for given in inputs), {"tool": "Write", "input": "a.txt"}]

    def verdicts(*options):
        done = project.cli(
            "check", "--batch", "-", "--flag", "teams", *options, stdin="\n".join(map(json.dumps, asked))
        )
        return " ".join(json.loads(line)["verdict"] for line in done.stdout.splitlines())

    assert verdicts() == "allow allow allow allow allow ask"
    assert verdicts("--no-flag", "fork") == "allow allow deny allow allow ask"
    assert verdicts("--as", "teammate") == "allow deny deny deny deny deny"


def test_call_runs_asks_or_refuses(project):
    project.write(".mcp.json", {"mcpServers": {"s": entry(["echo", "fail"])}})
    project.permissions(allow=["mcp__s"])
    assert project.json("call", "mcp__s__echo", '{"text": "你好"}')["content"] == [{"type": "text", "text": "你好"}]
    assert project.cli("call", "mcp__s__fail", "{}").returncode == 1
    assert project.cli("call", "Bash", "touch made").returncode == 3
    assert project.cli("call", "Bash", "touch made", "--deny", "Bash(touch *)").returncode == 1
    assert project.cli("call", "Read", '{"file_path": ').returncode == 2
    assert not (project.root / "made").exists()


def test_run_finishes_whatever_it_was_refused(project):
    with MockModel([call("Bash", command="touch made"), "I may not."]) as model:
        done = project.cli("run", "--output-format", "stream-json", *model.options(), stdin="Make it.")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    kinds = [line["type"] for line in lines if line["type"] != "text_delta"]
    assert kinds == [
        "init",
        "agent_started",
        "replied",
        "call_started",
        "call_finished",
        "replied",
        "agent_finished",
        "result",
    ]
    assert (done.returncode, lines[-1]["result"], len(lines[-1]["refused"])) == (0, "I may not.", 1)
    assert (model.requests[0].prompt, lines[-1]["usage"]["cached"] > 0) == ("Make it.", True)
    assert "AskUserQuestion" not in model.requests[0].tools


def test_run_takes_its_provider_from_the_environment_and_fails_with_it(project, monkeypatch):
    assert "--base-url" in project.cli("run", "Hi.").stderr
    with MockModel([Fault(401)]) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url("openai-responses"))
        done = project.cli("run", "Hi.", "--model", "some-model", "--output-format", "json")
    assert (done.returncode, json.loads(done.stdout)["is_error"], "OPENAI_API_KEY" in done.stderr) == (1, True, True)


async def test_sigterm_leaves_no_server_behind(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"s": entry(["hang"], log=log, child=True, stubborn=True)}})
    process = subprocess.Popen(project.command("call", "mcp__s__hang", "{}", "--allow", "mcp__s"))
    await until(lambda: log.calls)
    process.terminate()
    assert (process.wait(30), log.alive) == (128 + signal.SIGTERM, [])


def test_json_input_is_read_as_utf_8_under_an_ascii_locale(project):
    project.permissions(deny=["Bash(echo naïve)"])
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = project.command("check", "Bash", '{"command": "echo naïve"}')
    assert subprocess.run(command, env=ascii_locale, capture_output=True).returncode == 1
