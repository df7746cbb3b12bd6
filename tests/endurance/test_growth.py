"""What would otherwise fill the disk or the memory of a process that runs for months."""

import os
import time

import psutil
import pytest

from capgraph import Policy, Session, tool
from tests.endurance.stored import audited, state
from tests.support.gateway import over_stdio
from tests.support.servers import entry

pytestmark = pytest.mark.slow


@tool
def text(size: int) -> str:
    """Give that many characters."""
    return "x" * size


def session_of(project):
    return Session(project, tools=[text], policy=Policy(allow=["text"]))


async def test_large_results_are_bounded_in_size_number_and_age(project, monkeypatch):
    monkeypatch.setattr("capgraph.executor.spill.KEPT_BYTES", 1_000_000)
    monkeypatch.setattr("capgraph.executor.spill.KEPT_FILES", 5)
    folder = state(project, "results")
    async with session_of(project) as session:
        agent = await session.agent()
        for size, kept in [(400_000, 2), (60_000, 5)]:
            for _ in range(8):
                result = await agent.call("text", {"size": size})
            assert len(list(folder.iterdir())) == kept + 1
            assert any(str(path) in result.text for path in folder.iterdir())
        (folder / "notes.txt").touch()
        for path in folder.iterdir():
            os.utime(path, (0, time.time() - 31 * 24 * 3600))
        await agent.call("text", {"size": 60_000})
    assert sorted(path.name[:4] for path in folder.iterdir()) == ["note", "text"]


async def test_the_audit_log_can_be_rotated_or_deleted_under_a_running_session(project):
    log = state(project, "audit.jsonl")
    async with session_of(project) as session:
        agent = await session.agent()
        await agent.call("text", {"size": 1})
        for size, rotate in enumerate([lambda: log.rename(f"{log}.1"), log.unlink, lambda: log.write_text("")], 2):
            rotate()
            await agent.call("text", {"size": size})
            assert [entry.get("input") for entry in audited(project)] == [{"size": size}, None]


async def test_the_gateway_lets_go_of_each_large_result_at_once(project):
    size = 34 << 20  # from 32 MiB, glibc always hands freed memory back
    project.write(".mcp.json", {"mcpServers": {"one": entry(["big", "echo"])}})
    async with over_stdio(project, "--tool-search", "off", "--allow", "mcp__one") as client:
        await client.tools()
        process = psutil.Process(client.served.process.pid)
        before = process.memory_info().rss
        for _ in range(3):
            assert not (await client.call("one__big", size=size))["isError"]
        await client.call("one__echo")
        assert process.memory_info().rss - before < 2 * size
