import asyncio

import pytest

from capgraph.core.ports import ToolError
from tests.support.pools import call, names, running, status
from tests.support.servers import ServerLog, config, definition


@pytest.fixture
def log(tmp_path):
    return ServerLog(tmp_path / "log")


async def test_only_the_lazy_server_that_is_called_starts(log):
    recorded = {name: [definition("echo")] for name in "abcde"}
    async with running(*(config(name, lazy=True, log=log) for name in recorded), recorded=recorded) as pool:
        await pool.ready(["a"])
        tools = pool.catalogue.tools
        assert (len(tools), log.starts) == (5, 0)
        await asyncio.gather(*(call(pool, "mcp__c__echo") for _ in range(3)))
        assert (log.starts, pool.catalogue.tools, pool.diagnostics) == (1, tools, ())
        assert [server.name for server in pool.catalogue.servers if not server.recorded] == ["c"]


async def test_a_lazy_server_with_no_record_has_to_start():
    async with running(config("s", lazy=True)) as pool:
        assert names(pool) == ["mcp__s__echo"]
        assert "capgraph snapshot" in pool.diagnostics[0].remedy


async def test_a_lazy_server_that_cannot_start_fails_the_call_and_leaves():
    async with running(config("s", lazy=True, exit=1), recorded={"s": [definition("echo")]}) as pool:
        with pytest.raises(ToolError, match="exited with status 1"):
            await call(pool, "mcp__s__echo")
        assert names(pool) == []


async def test_offline_starts_nothing(log):
    held = {"keyless": "failed", "banned": "blocked", "known": None, "unknown": None}
    recorded = {name: [definition("echo")] for name in ("keyless", "banned", "known")}
    async with running(
        *(config(name, held=held[name], log=log) for name in held), recorded=recorded, offline=True
    ) as pool:
        assert names(pool) == ["mcp__keyless__echo", "mcp__known__echo"]
        assert status(pool, "known").recorded
        assert "not in the snapshot" in status(pool, "unknown").detail
        with pytest.raises(ToolError, match="--offline"):
            await call(pool, "mcp__known__echo")
    assert log.starts == 0


@pytest.mark.parametrize("pinned", [False, True])
async def test_drift_is_reported_and_a_pinned_server_withholds_it(pinned):
    recorded = {"s": [definition(name) for name in ("same", "edited", "dropped")]}
    live = ["same", definition("edited", "Now does more."), "added"]
    async with running(config("s", live, pinned=pinned), recorded=recorded) as pool:
        [drift] = pool.diagnostics
        assert "new: added; changed: edited; gone: dropped" in drift.message
        assert [tool.raw_name for tool in pool.catalogue.tools if tool.set_aside] == ["edited", "added"] * pinned
        listed = pool.listed("s")
    async with running(config("s", live, pinned=pinned), recorded={"s": listed}) as pool:
        assert not pool.diagnostics
        assert not any(tool.set_aside for tool in pool.catalogue.tools)


async def test_pinning_holds_when_a_lazy_server_starts_and_when_its_list_changes(log):
    recorded = {"s": [definition(name) for name in ("change", "echo", "other")]}
    live = ["change", definition("echo", "Now does more."), "other"]
    async with running(config("s", live, lazy=True, pinned=True, log=log), recorded=recorded) as pool:
        with pytest.raises(ToolError, match="description changed since the snapshot"):
            await call(pool, "mcp__s__echo")
        await call(pool, "mcp__s__change", tools=[definition("other", schema={"type": "object", "required": ["key"]})])
        with pytest.raises(ToolError, match="inputSchema changed"):
            await call(pool, "mcp__s__other")
    assert log.calls == ["change"]


async def test_a_pinned_server_with_no_record_offers_nothing():
    async with running(config("s", pinned=True)) as pool:
        assert "not in the snapshot" in pool.catalogue.tools[0].set_aside


async def test_a_call_allowed_as_read_only_is_not_made_once_the_tool_is_not(log):
    recorded = {"s": [definition("echo", annotations={"readOnlyHint": True})]}
    async with running(config("s", lazy=True, trust_hints=True, log=log), recorded=recorded) as pool:
        with pytest.raises(ToolError, match="after this call was authorised"):
            await call(pool, "mcp__s__echo")
    assert log.calls == []
