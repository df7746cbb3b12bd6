import json

import pytest

from tests.support.servers import definition, entry

CATALOG = [
    {"server": "git", "name": "git_log", "description": "Shows the \x1b[2J commit history.", "inputSchema": {}},
    {"server": "My Maps", "name": "places/near", "description": "查找附近的餐厅"},
    {"name": "ping", "description": None},
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def catalog(project):
    return project.write("tools.jsonl", lines(CATALOG))


@pytest.fixture
def wiki(project):
    tools = [definition("find", "Finds a page."), definition("purge", "Deletes a page.")]
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(tools)}})
    return project


def test_a_batch_gets_one_line_for_each_query(project, catalog):
    queries = lines({"query": query, "kind": "ignored"} for query in ("commits", "", "nearby restaurant", "ping"))
    done = project.cli("search", "--catalog", catalog, "--batch", "-", "-n", 1, stdin=queries)
    assert [json.loads(line)["results"] for line in done.stdout.splitlines()] == [
        [{"server": "git", "tool": "git_log", "name": "mcp__git__git_log"}],
        [],
        [{"server": "My Maps", "tool": "places/near", "name": "mcp__My_Maps__places_near"}],
        [{"server": None, "tool": "ping", "name": "ping"}],
    ]


def test_plain_output_cannot_drive_the_terminal(project, catalog):
    done = project.cli("search", "--catalog", catalog, "commit", "history")
    assert done.stdout == "mcp__git__git_log  Shows the \\x1b[2J commit history.\n"


@pytest.mark.parametrize("line", ['{"server": "git"}', '{"name": "a", "inputSchema": []}', "{"])
def test_a_bad_line_is_named_with_a_remedy(project, line):
    done = project.cli("search", "x", "--catalog", project.write("tools.jsonl", lines(CATALOG) + line))
    assert (done.returncode, done.stdout) == (2, "")
    assert "tools.jsonl:4" in done.stderr and "should look like" in done.stderr


@pytest.mark.parametrize("arguments", [(), ("x", "--batch", "-"), ("--catalog", "-", "--batch", "-")])
def test_bad_usage(project, arguments):
    assert project.cli("search", *arguments).returncode == 2


def test_a_broken_model_fails_only_when_the_option_demands_it(project, catalog):
    project.write("capgraph.toml", f'[tool_search]\nsemantic = true\nembedding_model = "{project.root}"\n')
    lenient, strict = (project.cli("search", "ping", "--catalog", catalog, *more) for more in ((), ("--semantic",)))
    assert (lenient.returncode, lenient.stdout) == (0, "ping\n")
    assert (strict.returncode, strict.stdout) == (2, "")
    assert "tokenizer.json" in lenient.stderr and "tokenizer.json" in strict.stderr


@pytest.mark.spec("R02", "R14")
def test_it_searches_what_the_agent_may_see(wiki):
    wiki.agent("reader", disallowedTools="mcp__wiki__purge")
    assert wiki.json("search", "+wiki delete page")["results"][0]["name"] == "mcp__wiki__purge"
    for viewpoint in (("--agent", "reader"), ("--deny", "mcp__wiki__purge")):
        assert [found["tool"] for found in wiki.json("search", "+wiki purge", *viewpoint)["results"]] == ["find"]
