"""Completion in a real bash, switched on as docs/cli.md says."""

import subprocess

from tests.support.components import need
from tests.support.servers import ServerLog, entry
from tests.support.terminal import Terminal


def completions(project, line):
    words = line.split(" ")
    variables = [f"COMP_WORDS={line}", f"COMP_CWORD={len(words) - 1}", "_CAPGRAPH_COMPLETE=bash_complete"]
    done = subprocess.run(["env", *variables, "capgraph"], cwd=project, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return [line.partition(",")[2] for line in done.stdout.split()]


def test_bash_completes_commands_options_values_and_agents(project):
    project.agent("reviewer")
    project.write("rc", "PS1='ready> '\neval \"$(_CAPGRAPH_COMPLETE=bash_source capgraph)\"\n")
    with Terminal([need("bash"), "--rcfile", "rc"], cwd=project) as terminal:
        terminal.wait("ready>")
        terminal.type("capgraph expl\t--ag\trev\t--mode acc\t")
        terminal.wait("capgraph explain --agent reviewer --mode acceptEdits")


def test_agents_are_those_of_the_chosen_project_and_nothing_is_started(project, tmp_path):
    log = ServerLog(tmp_path / "log")
    project.write("other/.mcp.json", {"mcpServers": {"one": entry(log=log)}})
    project.write("other/capgraph.toml", '[agents.fixer]\ndescription = "x"\n[agents."f$(x)"]\ndescription = "x"')
    project.write("other/.claude/settings.json", "{ broken")
    assert completions(project, "capgraph --trust -C other show --agent f") == ["fixer"]
    assert completions(project, "capgraph -C nowhere run --agent Ex") == ["Explore"]
    assert log.starts == 0
