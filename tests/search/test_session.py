import pytest

from capgraph import Session
from tests.support.servers import definition, entry


@pytest.fixture
def wiki(project):
    tools = [definition("find", "Finds a page."), definition("purge", "Deletes a page.")]
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(tools)}})
    project.agent("reader", disallowedTools="mcp__wiki__purge")
    return project


@pytest.mark.spec("R02", "R30", "R42")
async def test_a_search_loads_for_its_own_agent_and_only_what_that_may_see(wiki):
    async with Session.from_project(wiki.root, trust=True) as session:
        reader, main = await session.agent("reader"), await session.agent()
        result = await reader.call("ToolSearch", {"query": "+wiki delete page", "max_results": None})
        assert (result.found, "purge" in result.text) == (("mcp__wiki__find",), False)
        assert [agent.graph.state("mcp__wiki__find") for agent in (reader, main)] == ["loaded", "deferred"]
        assert (await reader.call("mcp__wiki__purge", {})).is_error
        assert (await main.call("ToolSearch", "+wiki delete page")).found[0] == "mcp__wiki__purge"
