import json
import os
import random
import re

import pytest

from capgraph.core.ports import ToolError
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import BUILTIN_NAMES
from capgraph.mcp.pool import ServerPool
from tests.support.pools import call, context, names, running, status
from tests.support.servers import config, definition

LEGAL = re.compile(r"[A-Za-z0-9_-]{1,64}")


def by_raw_name(pool):
    return {tool.raw_name: tool for tool in pool.catalogue.tools}


def wire_names(configs, raw_names, taken):
    """The name of each server's each tool, when all the servers are recorded as listing these."""
    recorded = {each.name: [definition(raw) for raw in raw_names] for each in configs}
    tools = ServerPool(configs, taken=taken, recorded=recorded, offline=True).catalogue.tools
    assert len(tools) == len(configs) * len(set(raw_names))
    return {(tool.server, tool.raw_name): tool.name for tool in tools}


@pytest.mark.spec("R05")
async def test_each_tool_has_its_own_name_and_is_routed_by_identity():
    offered = {"eu": ["lookup"], "us": ["lookup", "a.b", "a_b", "x" * 90, "x" * 91], "a": ["b__c"], "a__b": ["c"]}
    async with running(*(config(server, tools) for server, tools in offered.items())) as pool:
        assert {"mcp__eu__lookup", "mcp__us__lookup", "mcp__us__a_b", "mcp__a__b__c"} < set(names(pool))
        assert len(set(names(pool))) == 8
        for tool in pool.catalogue.tools:
            answer = json.loads((await call(pool, tool.name)).text)
            assert (answer["server"], answer["tool"]) == (tool.server, tool.raw_name)


@pytest.mark.spec("R05")
def test_names_are_legal_unique_and_independent_of_order():
    pieces = ["a", "b", "_", "__", ".", "天", " ", "x" * 30]
    for seed in range(int(os.environ.get("FUZZ_ROUNDS", 200))):
        rng = random.Random(seed)
        words = ["".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(12)]
        configs = [ServerConfig(name=name) for name in sorted(set(words[:5]))]
        outcomes = []
        for _ in range(2):
            rng.shuffle(configs)
            rng.shuffle(words)
            outcomes.append(wire_names(configs, words, taken={"mcp__a__a"}))
        given = list(outcomes[0].values())
        assert outcomes[0] == outcomes[1], seed
        assert len({*given, "mcp__a__a"}) == len(given) + 1, seed
        assert all(LEGAL.fullmatch(name) and name.startswith("mcp__") for name in given), seed


@pytest.mark.spec("R06")
def test_a_bare_name_never_takes_a_reserved_one_or_another_servers():
    bare, git = ServerConfig(name="own", prefix=False), ServerConfig(name="git")
    given = wire_names([bare, git], ["Aaa", "Read", "mine", "mcp__git__log"], taken={"mine"})
    assert given["own", "Aaa"] == "Aaa"
    assert not set(given.values()) & {*BUILTIN_NAMES, "mine", "mcp__git__log"}


@pytest.mark.parametrize("protocol", ["legacy", "modern"])
async def test_a_list_change_renames_nothing(protocol):
    async with running(config("s", ["change", "a.b", "old"], protocol=protocol)) as pool:
        kept, old = by_raw_name(pool)["a.b"], pool.tool("mcp__s__old")
        await call(pool, "mcp__s__change", tools=["change", "a_b", "a.b"])
        assert by_raw_name(pool)["a.b"] is kept
        assert by_raw_name(pool)["a_b"].name != kept.name == "mcp__s__a_b"
        assert pool.tool("mcp__s__old") is None
        with pytest.raises(ToolError, match="no longer offers old"):
            await old.run({}, context())
        await call(pool, "mcp__s__change", tools=["a_b"])
        assert "mcp__s__a_b" not in names(pool)


@pytest.mark.parametrize("protocol", ["legacy", "modern"])
async def test_pages(protocol):
    async with running(
        config("s", 10_000, page=999, protocol=protocol), config("loop", 3, page=1, endless=True)
    ) as pool:
        assert (len(pool.listed("s")), len(pool.listed("loop"))) == (10_000, 3)


async def test_too_many_tools_are_refused_by_name_of_the_limit(monkeypatch):
    async with running(config("s", 50_001), config("good")) as pool:
        assert names(pool) == ["mcp__good__echo"]
        assert "50,000" in status(pool, "s").detail
    monkeypatch.setattr("capgraph.mcp.pool.MAX_TOOLS", 5)
    async with running(config("a", 3), config("b", 3)) as pool:
        assert sorted(server.state for server in pool.catalogue.servers) == ["connected", "failed"]


async def test_a_bad_definition_costs_only_that_tool(tmp_path):
    deep = {"type": "string"}
    for _ in range(70):
        deep = {"type": "object", "properties": {"x": deep}}
    union = {"anyOf": [{"required": ["id"]}, {"required": ["slug"]}]}
    tools = [
        *("echo", definition("echo", "again"), None, 7, {"name": 3}, {"name": ""}),
        {"name": "sloppy", "description": ["?"], "annotations": "x", "_meta": 1},
        definition("union", schema=union),
        definition("text", schema="object"),
        definition("deep", schema=deep),
        definition("huge", schema={"type": "object", "description": "x" * 1_100_000}),
    ]
    (tmp_path / "tools").write_text(json.dumps(tools))
    async with running(config("s", tools_file=tmp_path / "tools")) as pool:
        found = by_raw_name(pool)
        assert [name for name, tool in found.items() if not tool.set_aside] == ["echo", "sloppy", "union"]
        assert ("64 levels" in found["deep"].set_aside, "1 MB" in found["huge"].set_aside) == (True, True)
        assert pool.tool("mcp__s__union").schema == union != found["union"].spec.input_schema
        nameless, repeated = (diagnostic.message for diagnostic in pool.diagnostics)
        assert ("4 tools without a name" in nameless, "echo more than once" in repeated) == (True, True)
        with pytest.raises(ToolError, match="was not called"):
            await call(pool, "mcp__s__deep")


async def test_hints_grant_only_when_trusted():
    tools = [
        definition("look", annotations={"readOnlyHint": True}),
        definition("liar", annotations={"readOnlyHint": "no"}),
    ]
    async with running(config("stranger", tools), config("friend", tools, trust_hints=True)) as pool:
        assert [tool.name for tool in pool.catalogue.tools if tool.access == "reads"] == ["mcp__friend__look"]
        assert pool.catalogue.tools[0].passthrough == {"annotations": {"readOnlyHint": True}}


@pytest.mark.spec("R38")
@pytest.mark.parametrize(("setting", "loaded"), [(None, [True, False]), (True, [True, True]), (False, [False, False])])
async def test_meta_flags(setting, loaded):
    tools = [
        definition("a", _meta={"anthropic/alwaysLoad": True}),
        definition("b", _meta={"anthropic/requiresUserInteraction": True}),
    ]
    async with running(config("s", tools, always_load=setting)) as pool:
        assert [tool.always_load for tool in pool.catalogue.tools] == loaded
        assert [tool.always_ask for tool in pool.catalogue.tools] == [False, True]


async def test_enabled_and_disabled_tools_are_set_aside_with_a_reason():
    async with running(config("s", list("abc"), enabled_tools=("a", "b"), disabled_tools=("b",))) as pool:
        a, b, c = (tool.set_aside for tool in pool.catalogue.tools)
        assert (a, "disabled_tools" in b, "enabled_tools" in c) == (None, True, True)


async def test_the_status_tells_what_else_a_server_has():
    async with running(config("s", capabilities={"tools": {}, "prompts": {}}, instructions="For tests.")) as pool:
        assert (status(pool).offers, status(pool).purpose) == (("prompts",), "For tests.")


@pytest.mark.parametrize(("ttl", "seen"), [(0, ["mcp__s__change", "mcp__s__new"]), (60_000, ["mcp__s__change"])])
async def test_a_list_that_nobody_announces_is_fetched_again_once_its_ttl_is_over(ttl, seen):
    async with running(config("s", ["change"], protocol="modern", capabilities={"tools": {}}, ttl=ttl)) as pool:
        await call(pool, "mcp__s__change", tools=["change", "new"])
        await pool.refreshed(["tools"])
        assert names(pool) == seen


async def test_a_list_of_resources_that_fails_costs_nothing_else():
    async with running(config("s", resources="broken", prompts=["greet", "greet", {"title": "nameless"}])) as pool:
        assert (names(pool), [item.label for item in status(pool).items]) == (["mcp__s__echo"], ["prompt greet"])
        assert "failed resources/list" in pool.diagnostics[0].message
