import asyncio
import json
import subprocess
import sys

import pytest

from capgraph.core.ports import ToolError
from capgraph.core.tools import ServerStatus, ToolInfo, ToolSpec
from capgraph.search.lexical import Lexicon
from capgraph.tools.builtins import CallTool, ToolSearch
from tests.search.catalog import TOOLS, context_of, graph_of, many

READ = ToolInfo(spec=ToolSpec("Read", "Reads a file.", {"type": "object"}))


async def run(query, context=None, **arguments):
    return await ToolSearch().run({"query": query, **arguments}, context or context_of())


@pytest.fixture
def indexed(monkeypatch):
    """Every tool that has been put into any index."""
    added, add = [], Lexicon.add
    monkeypatch.setattr(Lexicon, "add", lambda self, tools: (added.extend(tools), add(self, tools)))
    return added


@pytest.mark.spec("R42")
async def test_a_result_loads_what_it_names():
    result = await run("select:git_log,get_forecast")
    assert result.found == ("mcp__git__git_log", "mcp__sky__get_forecast")
    assert result.text == "Loaded, and ready to call: mcp__git__git_log, mcp__sky__get_forecast."


@pytest.mark.parametrize(("arguments", "count"), [({}, 5), ({"max_results": 2.0}, 2), ({"max_results": 999}, 50)])
async def test_max_results(arguments, count):
    assert len((await run("job", context_of(many(80)), **arguments)).found) == count


async def test_dispatch_hands_over_the_definitions():
    instruction, definition = (await run("+slack +channel", context_of(deferral="dispatch"))).text.splitlines()
    assert "CallTool" in instruction
    assert ToolSpec(**json.loads(definition)) == TOOLS[5].spec


async def test_selecting_a_loaded_tool_is_no_error():
    result = await run("select:Read,git_log", context_of(resident=(READ,), found=TOOLS[:1]))
    assert (result.is_error, result.found) == (False, ("mcp__git__git_log",))
    assert "Already in your tool list: Read." in result.text


async def test_a_wrong_name_gets_suggestions_that_are_not_loaded():
    result = await run("select:mcp__github__create_isue")
    assert result.found == ()
    assert "The closest, not loaded: mcp__github__create_issue" in result.text


@pytest.mark.spec("R41")
async def test_a_miss_says_what_there_is_and_what_is_coming():
    servers = (ServerStatus("jira", "pending"), ServerStatus("broken", "failed"))
    result = await run("zzzz", context_of(servers=servers))
    assert (result.is_error, result.found) == (False, ())
    assert all(tool.name in result.text for tool in TOOLS)
    assert result.text.endswith("search again shortly for their tools: jira.")


async def test_a_miss_among_thousands_is_short():
    text = (await run("zzzz", context_of((*many(2000), READ)))).text
    assert "server0 (40)" in text and "and 20 more" in text and "Read" in text
    assert len(text) < 1000


@pytest.mark.spec("R02", "R14")
@pytest.mark.parametrize("query", ["weather", "sky", "select:get_forecas", "select:mcp__sky__get_forecast", "zzzz"])
async def test_what_one_agent_may_see_never_reaches_another(query):
    search, servers = ToolSearch(), (ServerStatus("sky", "connected"),)
    await search.run({"query": query}, context_of())
    result = await search.run({"query": query}, context_of([t for t in TOOLS if t.server != "sky"], servers=servers))
    assert "sky" not in result.text.replace(query.removeprefix("select:"), "") + "".join(result.found)


async def test_agents_with_the_same_tools_share_an_index(indexed):
    search, tools = ToolSearch(), list(many(100))
    await asyncio.gather(*(search.find(graph_of(tools), "job") for _ in range(20)))
    assert indexed == tools


async def test_warming_is_done_later_and_in_slices(indexed):
    search, graph = ToolSearch(), graph_of(many(400))
    search.warm(graph)
    assert indexed == []
    seen = set()
    while len(indexed) < 400:
        await asyncio.sleep(0)
        seen.add(len(indexed))
    assert len(seen) > 5
    await search.find(graph, "job")
    assert len(indexed) == 400
    await search.aclose()


async def test_closing_abandons_the_build(indexed):
    search = ToolSearch()
    search.warm(graph_of())
    await search.aclose()
    assert (indexed, len(asyncio.all_tasks())) == ([], 1)


async def test_a_cancelled_search_spoils_nothing():
    search, graph = ToolSearch(), graph_of(many(200))
    first = asyncio.create_task(search.find(graph, "job_199"))
    await asyncio.sleep(0)
    first.cancel()
    assert (await search.find(graph, "job_199"))[0].raw_name == "job_199"


def test_warming_needs_no_event_loop():
    search = ToolSearch()
    search.warm(graph_of())
    assert asyncio.run(search.find(graph_of(), "git_log", 1)) == [TOOLS[0]]


@pytest.mark.spec("R22")
async def test_a_fork_loads_nothing():
    with pytest.raises(ToolError, match="fork"):
        await run("git_log", context_of(role="fork"))


async def test_call_tool_runs_nothing_itself():
    with pytest.raises(ToolError, match="ToolSearch"):
        await CallTool().run({"name": "mcp__git__git_log"}, context_of())


def test_the_definitions_are_light_and_the_default_needs_no_numpy():
    script = """if True:
        import sys
        from capgraph.tools.builtins import ToolSearch, ToolGraph
        search = ToolSearch()
        assert not {"asyncio", "capgraph.search"} & set(sys.modules)
        import asyncio
        asyncio.run(search.find(ToolGraph(deferrable=(search.info,)), "load"))
        assert "numpy" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
