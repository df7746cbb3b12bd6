"""`show --matrix` and `show --format mermaid`."""

import os
import re

from rich.cells import cell_len

from tests.support import crowds
from tests.support.servers import ServerLog, entry

NARROW = {"COLUMNS": "80"}


def states(matrix, tool):
    (row,) = (row for row in matrix["tools"] if row["name"] == tool)
    return dict(zip((agent["name"] for agent in matrix["agents"]), row["states"], strict=True))


def test_each_agent_stands_in_its_real_role_and_agrees_with_show(project):
    crowds.team(project)
    matrix = project.json("show", "--matrix", "--offline")
    agents = {agent["name"]: agent for agent in matrix["agents"]}
    assert [agents[name]["role"] for name in ("main", "dba", "lead")] == ["main", "background", "subagent"]
    assert states(matrix, "Agent")["lead"] == "removed"
    assert states(matrix, "mcp__wiki__find").items() >= {"main": "deferred", "reader": "refused"}.items()
    assert states(matrix, "mcp__db__drop").items() >= {"main": "absent", "dba": "refused"}.items()
    assert {(server["name"], server["owner"], server["recorded"]) for server in matrix["servers"]} == {
        ("wiki", None, True),
        ("db", "dba", True),
    }

    alone = project.json("show", "--agent", "dba", "--offline")
    for tool in alone["tools"]:
        assert states(matrix, tool["name"])["dba"] == ("refused" if tool["refused"] else tool["state"])
    flow = agents["dba"]["flow"]
    stages = {stage["stage"]: stage for stage in flow["stages"]}
    assert (stages["deny"]["removed"], stages["agent"]["left"], stages["agent-mcp"]["added"]) == (1, 1, 2)
    assert flow["loaded"] == {"tools": 3, "tokens": alone["estimated_tokens"]["loaded"]}


def test_live_inline_servers_of_one_name_keep_apart_and_end(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    for name in ("one", "two"):
        project.agent(name, tools="Read", mcpServers=[{"db": entry(["query", name], log=log)}])
    matrix = project.json("show", "--matrix")
    rows = [(row["owner"], row["name"], row["states"][1:3]) for row in matrix["tools"] if row["server"]]
    assert rows == [
        ("one", "mcp__db__query", ["loaded", "absent"]),
        ("one", "mcp__db__one", ["loaded", "absent"]),
        ("two", "mcp__db__query", ["absent", "loaded"]),
        ("two", "mcp__db__two", ["absent", "loaded"]),
    ]
    assert (log.starts, log.alive) == (2, [])


def test_the_drift_of_an_inline_server_reaches_the_matrix_lint_and_the_report(project):
    crowds.recorded(project, {}, {"dba": {"db": ["query"]}})
    project.agent("dba", mcpServers=[{"db": entry(["query", "drop"])}])
    for command in (("show", "--matrix", "--json"), ("lint",), ("report", "-o", "-")):
        assert "server db differs from the snapshot" in project.cli(*command).stdout


def test_the_main_thread_answers_to_its_name_unless_an_agent_has_it(project):
    assert project.json("show", "--agent", "main")["viewpoint"]["role"] == "main"
    project.agent("main", tools="Read")
    [write] = (row for row in project.json("show", "--matrix", "--as", "main")["tools"] if row["name"] == "Write")
    assert write["states"][:2] == ["loaded", "removed"]


def test_the_text_tells_states_apart_without_colour(project):
    crowds.team(project)
    text = project.cli("show", "--matrix", "--offline", "--agent", "reader", "--as", "main").stdout
    assert re.search(r"^B reader +main ", text, re.M)
    assert re.search(r"^wiki  recorded\n  find +◐ ✗\n  purge +○ ○$", text, re.M)
    assert "\x1b" not in text


def test_a_server_that_offers_nothing_says_why(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry()}})
    text = project.cli("show", "--matrix", trust=False).stdout
    assert "\nwiki  untrusted\n" in text and re.search(r"^server wiki: .*trust", text, re.M | re.S)


def test_thirty_agents_and_three_thousand_tools_fit_eighty_columns(project):
    crowds.crowd(project)
    lines = project.cli("show", "--matrix", "--offline", env=os.environ | NARROW).stdout.splitlines()
    assert max(map(cell_len, lines)) <= 80 and len(lines) < 120
    marked = [line for line in lines if re.search("[●◐○✗]{5}", line)]
    assert {(cell_len(line), len(re.findall("[●◐○✗]", line))) for line in marked} == {(cell_len(marked[0]), 30)}
    assert sum(int(found.replace(",", "")) for line in marked for found in re.findall(r"([\d,]+) tools", line)) == 3000
    assert len({cell_len(line) for line in lines[:31]}) == 1  # Chinese names keep the table straight


def test_more_agents_than_fit_go_in_further_bands(project):
    for n in range(56):
        project.agent(f"agent{n}")
    lines = project.cli("show", "--matrix", env=os.environ | NARROW).stdout.splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert [line.count("●") for line in lines if line.startswith("  Read ")] == [35, 25]


def test_strangers_names_stay_text_in_the_terminal(project):
    crowds.hostile(project)
    text = project.cli("show", "--matrix", "--offline", env=os.environ | NARROW).stdout
    assert r"\x1b]0;taken" in text and r"\u202e" in text
    assert not re.search("[\x1b\x07\u202e]", text)
    assert max(map(cell_len, text.splitlines())) <= 80


def test_the_chart_counts_each_stage(project):
    crowds.team(project)
    chart = project.cli("show", "--format", "mermaid", "--offline", "--agent", "dba").stdout
    assert chart.startswith("flowchart TD\n")
    assert 'deny -. "1 removed" .-> deny_out("purge of wiki")' in chart
    assert 'agent_mcp_in("2 tools of db") -- "2 added" --> agent_mcp' in chart
    assert 'refused("drop of db")' in chart


def test_strangers_names_stay_text_in_the_chart(project):
    crowds.recorded(project, {text[:60]: [text] for text in (*crowds.HOSTILE[1:-1], "#60; &lt;")})
    chart = project.cli("show", "--format", "mermaid", "--offline", "--deny", "mcp__*").stdout
    (label,) = re.findall(r'^  deny -. "6 removed" .-> deny_out\("(.*)"\)$', chart, re.M)
    assert re.fullmatch(r"(?:[\w ,.+-]|#\d+;|<br>)+", label) and "__" not in label
    decoded = re.sub(r"#(\d+);", lambda found: chr(int(found[1])), label)
    assert "<!--<script> of <!--<script>" in decoded and "# 60; & lt;" in decoded


def test_the_chart_is_of_one_agent(project):
    done = project.cli("show", "--matrix", "--format", "mermaid")
    assert done.returncode == 2 and "--agent NAME" in done.stderr
