"""Each limit through the command, in bounded memory and CPU time: just under it all works, and past it is named."""

import json
import resource
from functools import partial

import pytest

from tests.support.servers import definition, entry

pytestmark = pytest.mark.slow

MEGABYTE = 2**20


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (1_024 * MEGABYTE,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30,) * 2)


@pytest.fixture
def cli(project):
    return partial(project.cli, preexec_fn=capped)


def serve(project, tools):
    path = project.write("tools.json", json.dumps(tools))
    project.write(".mcp.json", {"mcpServers": {"one": entry(tools_file=path)}})


@pytest.mark.parametrize(
    ("name", "start", "filler", "end"),
    [
        (".claude/settings.json", '{"permissions": {"deny": ["Bash(ls)"]}', " \n", "}"),
        ("capgraph.toml", '[permissions]\ndeny = ["Bash(ls)"]\n', "# a comment\n", ""),
    ],
    ids=["json", "toml"],
)
def test_a_config_file(project, cli, name, start, filler, end):
    def write(size):
        room = size - len(start + end)
        project.write(name, (start + (filler * (room // len(filler))).ljust(room) + end).encode())

    write(4 * MEGABYTE)
    assert cli("check", "Bash", "ls").returncode == 1
    write(4 * MEGABYTE + 1)
    done = cli("check", "Bash", "ls")
    assert (done.returncode, name in done.stderr, "limit of 4 MB" in done.stderr) == (2, True, True)


def test_a_shell_command(project, cli):
    def nested(levels):
        return "( " * levels + "echo x" + " )" * levels

    project.permissions(allow=["Bash(echo *)"])
    commands = ["echo " + "x" * 99_995, nested(31), "echo " + "x" * 99_996, nested(33), nested(20_000)]
    lines = "\n".join(json.dumps({"tool": "Bash", "input": command}) for command in commands)
    verdicts = list(map(json.loads, cli("check", "--batch", "-", stdin=lines).stdout.splitlines()))
    assert [verdict["verdict"] for verdict in verdicts] == ["allow", "allow", "ask", "ask", "ask"]
    for verdict, limit in zip(verdicts[2:], ["100 KB", "32 levels", "32 levels"], strict=True):
        assert any(limit in reason["why"] for reason in verdict["reasons"])


def test_the_number_of_tools(project, cli):
    serve(project, 50_000)
    assert cli("call", "mcp__one__tool_49999", "{}", "--allow", "mcp__one").returncode == 0
    serve(project, 50_001)
    [server] = json.loads(cli("show", "--json").stdout)["servers"]
    assert (server["status"], "limit of 50,000" in server["detail"]) == ("failed", True)


def test_a_schema(project, cli):
    def deep(levels):
        return {"type": "object", "properties": {"a": deep(levels - 1)}} if levels > 1 else {"type": "string"}

    def large(size):
        return {"type": "object", "description": "x" * size}

    schemas = {"deep": deep(64), "large": large(MEGABYTE - 100), "deeper": deep(66), "larger": large(MEGABYTE)}
    serve(project, [definition(name, schema=schema) for name, schema in schemas.items()])
    shown = {
        tool["name"].removeprefix("mcp__one__"): tool for tool in json.loads(cli("show", "--json").stdout)["tools"]
    }
    assert [shown[name]["state"] for name in schemas] == ["deferred", "deferred", "removed", "removed"]
    assert "limit of 64 levels" in shown["deeper"]["trail"][-1]["reason"]
    assert "limit of 1 MB" in shown["larger"]["trail"][-1]["reason"]
    assert cli("call", "mcp__one__deep", '{"a": {}}', "--allow", "mcp__one").returncode == 0


def test_a_message_and_a_result(project, cli):
    def answer(size):
        return cli("call", "mcp__one__big", json.dumps({"size": size}), "--allow", "mcp__one")

    serve(project, ["big"])
    assert answer(50_000).stdout == "x" * 50_000 + "\n"
    assert "of 50,001 characters. The whole is in" in answer(50_001).stdout
    under, over = answer(64 * MEGABYTE - 200), answer(64 * MEGABYTE)
    assert (under.returncode, len(under.stdout) < 10_000, "The whole is in" in under.stdout) == (0, True, True)
    assert (over.returncode, "limit of 64 MB" in over.stdout) == (1, True)
