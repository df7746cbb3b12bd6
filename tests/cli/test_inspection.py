"""show, explain and request."""

import json

import pytest
from rich.cells import cell_len

from tests.support.models import FORMATS, MODELS, MockModel
from tests.support.servers import definition, entry

spec = pytest.mark.spec


def servers(project, **entries):
    project.write(".mcp.json", {"mcpServers": entries})


@spec("R03", "R13")
def test_show_gives_every_candidate_a_state_and_a_source(project):
    servers(project, wiki=entry(["find"]), broken=entry(exit=3, stderr="no database"))
    project.agent("reviewer", tools="Read, ToolSearch, mcp__wiki")
    project.agent("filer", requiredMcpServers=["broken"])
    shown = project.json("show", "--agent", "reviewer")
    tools = {tool["name"]: tool for tool in shown["tools"]}
    assert [(tool["name"], tool["state"]) for tool in shown["tools"][:3]] == [
        *(("Read", "loaded"), ("ToolSearch", "loaded"), ("mcp__wiki__find", "deferred"))
    ]
    assert {tool["state"] for tool in shown["tools"][3:]} == {"removed"}
    last = tools["Write"]["trail"][-1]
    assert (last["stage"], last["reason"], last["source"]) == ("agent", "not in tools", ".claude/agents/reviewer.md:4")
    assert (tools["mcp__wiki__find"]["origin"], tools["mcp__wiki__find"]["server"]) == ("mcp", "wiki")
    assert shown["estimated_tokens"]["deferred"] == tools["mcp__wiki__find"]["tokens"] > 0
    status = {server["name"]: server for server in shown["servers"]}
    assert (status["wiki"]["status"], status["broken"]["status"]) == ("connected", "failed")
    assert "no database" in status["broken"]["detail"]
    assert [agent["name"] for agent in shown["agents"] if not agent["available"]] == ["filer"]


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        (["--platform", "windows"], "PowerShell", "Bash"),
        (["--headless"], "Agent", "AskUserQuestion"),
        (["--simple"], "Edit", "Write"),
        (["--agent", "night"], "Read", "TaskStop"),
        (["--agent", "night", "--as", "main", "--deny", "Grep"], "Agent", "Grep"),
        (["--as", "teammate", "--flag", "teams"], "SendMessage", "TaskOutput"),
        (["--as", "fork", "--tool-search", "off"], "Agent", "ToolSearch"),
        (["--as", "subagent", "--mode", "plan"], "ExitPlanMode", "EnterPlanMode"),
    ],
)
def test_viewpoint_options(project, options, present, absent):
    project.agent("night", background=True)
    states = {tool["name"]: tool["state"] for tool in project.json("show", *options)["tools"]}
    assert (states[present], states[absent]) == ("loaded", "removed")


def test_a_thousand_tools_fit_a_screen_and_strangers_text_stays_text(project):
    chinese = [definition(f"查询{n}号\x1b[2J") for n in range(40)]
    servers(
        project,
        **{f"s{n}": entry(120) for n in range(8)},
        天气=entry(chinese),
        bad=entry(exit=1, stderr="\x1b]0;x\x07"),
    )
    page = project.cli("show").stdout
    assert len(page.splitlines()) < 75
    assert max(map(cell_len, page.splitlines())) <= 80
    assert "1,002 tools" in page
    assert "天气" in page
    assert "\x1b" not in page


def test_explain_has_a_stage_and_a_remedy_for_each_way_to_be_missing(project):
    unfit = definition("aside", schema={"type": "object", "description": "x" * 1_100_000})
    tools = project.write("tools.json", ["denied", "filtered", "deferred", unfit])
    servers(project, cal=entry(tools_file=tools), down=entry(exit=1))
    project.permissions(deny=["mcp__cal__denied"])
    project.agent("a", disallowedTools="mcp__cal__filtered")
    stages = {"denied": "deny", "filtered": "agent", "deferred": "deferral", "aside": "pool"}
    shown = {tool["name"]: tool for tool in project.json("show", "--agent", "a")["tools"]}
    for name, stage in stages.items():
        last = shown[f"mcp__cal__{name}"]["trail"][-1]
        assert (last["stage"], bool(last["remedy"])) == (stage, True)
    assert project.json("explain", "mcp__cal__denied", "--agent", "a") == shown["mcp__cal__denied"]
    failed = project.cli("explain", "mcp__down__add")
    assert (failed.returncode, "server down has failed" in failed.stdout, "→" in failed.stdout) == (0, True, True)


def test_explain_suggests_a_name(project):
    done = project.cli("explain", "Wirte")
    assert (done.returncode, "did you mean Write?" in done.stdout) == (1, True)


@pytest.mark.parametrize(("name", "suggests"), [("mcp__calendar__prge", True), ("mcp__calendar__list", False)])
def test_a_shared_server_makes_no_two_names_alike(project, name, suggests):
    servers(project, calendar=entry(["purge"]))
    assert ("did you mean mcp__calendar__purge?" in project.cli("explain", name).stdout) == suggests


@spec("R33", "R34")
@pytest.mark.parametrize(("options", "why"), [([], "is untrusted"), (["--agent", "analyst"], "offers no tools")])
def test_show_knows_when_a_required_inline_server_gives_nothing(project, options, why):
    project.agent("analyst", mcpServers=[{"db": entry([])}], requiredMcpServers=["db"])
    analyst = project.json("show", *options, trust=bool(options))["agents"][-1]
    assert (analyst["available"], analyst["reason"]) == (False, f"it requires MCP server db, which {why}")


@spec("R43")
@pytest.mark.parametrize("format", FORMATS)
def test_request_prints_the_bytes_that_run_sends(project, format):
    printed = project.cli("request", "--format", format, "--headless", "--model", MODELS[format]).stdout
    with MockModel(["Hello."]) as model:
        assert project.cli("run", "Hi.", *model.options(format)).returncode == 0
    assert b'"tools":' + printed.strip().encode() in model.requests[0].raw


def test_request_appends_what_is_loaded_and_refuses_what_is_removed(project):
    loading = ["request", "--format", "anthropic", "--load", "WebFetch", "--load", "NotebookEdit"]
    last = json.loads(project.cli(*loading).stdout)[-2:]
    assert [(tool["name"], tool["defer_loading"]) for tool in last] == [("WebFetch", True), ("NotebookEdit", True)]
    assert project.cli(*loading, "--deny", "WebFetch").returncode == 2


def test_mistakes_are_named_without_a_traceback(project):
    project.agent("reviewer")
    done = project.cli("show", "--agent", "reveiwer")
    assert (done.returncode, "Did you mean reviewer?" in done.stderr) == (2, True)
    project.permissions(denny=["Bash"])
    for command in (["check", "Bash", "ls"], ["call", "Bash", "ls"], ["run", "Hi."], ["show"]):
        done = project.cli(*command)
        assert (done.returncode, done.stdout, ".claude/settings.json:3" in done.stderr) == (2, "", True)


def test_a_graph_is_shown_without_the_shared_store(project):
    project.write("capgraph.toml", 'store.url_env = "NOT_SET"\nquotas = [{ tool = "Bash", max = 1 }]')
    assert project.cli("explain", "Read").returncode == 0
