"""Likely mistakes fail at once, and say what to write instead."""

from pathlib import Path

import pytest

from capgraph import CapgraphError, ConfigError, Policy, Server, Session, tool


def plain(order_id: str) -> str:
    return order_id


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"tools": [plain]}, "'plain' is not a tool. Decorate the function with @tool"),
        ({"tools": tool(plain)}, "tools takes a list"),
        ({"tools": [tool(plain), tool(plain)]}, "Two tools are named plain"),
        ({"policy": {"deny": ["Bash"]}}, r"Write Policy\("),
        ({"servers": {"git": ["mcp-server-git"]}}, r"Write servers=\[Server"),
        ({"servers": Server("git", ["mcp-server-git"])}, "servers takes a list"),
        ({"servers": [Server("git", "mcp-server-git --verbose")]}, "Give a command as a list"),
        ({"servers": [Server("git", Path("server.py"))]}, "give a command as a list"),
        ({"servers": [Server("git", {"command": "mcp-server-git"})]}, "give a command as a list"),
        ({"servers": [Server("git", ["mcp-server-git"], prefix=False)]}, "only an in-process server"),
    ],
)
def test_a_wrong_argument(arguments, advice, project):
    with pytest.raises(CapgraphError, match=advice):
        Session(project, **arguments)


@pytest.mark.parametrize("make", [Session, Session.from_project])
def test_a_mistyped_project_does_not_run_without_its_rules(make, project):
    for root in (project.root / "typo", project.write("capgraph.toml")):
        with pytest.raises(CapgraphError, match="is not a folder"):
            make(root)


def test_a_broken_policy(project):
    with pytest.raises(CapgraphError):
        Policy(deny=["Bash(rm *"])
    project.write("capgraph.toml", '[permissions]\ndenny = ["Bash"]\n')
    with pytest.raises(ConfigError, match=r"capgraph\.toml:2"):
        Session.from_project(project)


def test_a_plain_with(project):
    with pytest.raises(TypeError, match=r"async with.*asyncio\.run"), Session(project):
        pass


async def test_using_a_session_before_and_after_its_block(project):
    session = Session(project, policy=Policy(allow=["Bash"]))
    with pytest.raises(CapgraphError, match=r"not open\. Write `async with"):
        await session.agent()
    async with session:
        agent = await session.agent()
    for late in (session.agent(), agent.call("Bash", "touch late"), agent.execute({}), anext(agent.run("Hello."))):
        with pytest.raises(CapgraphError, match="is closed"):
            await late
    with pytest.raises(CapgraphError, match="only once"):
        await session.__aenter__()
    assert not (project.root / "late").exists()


async def test_wrong_names(project):
    async with Session(project) as session:
        with pytest.raises(CapgraphError, match="Did you mean Explore"):
            await session.agent("explor")
        agent = await session.agent()
        assert "did you mean Bash" in str(agent.check("bash", "ls"))
        with pytest.raises(CapgraphError, match="openai-responses"):
            agent.request("openai", [])
        with pytest.raises(CapgraphError, match="not a model's reply"):
            await agent.execute("Hello.")
        with pytest.raises(CapgraphError, match="messages takes a list"):
            agent.request("openai-responses", "Hello.")
        agent.request("openai-chat", [])
        with pytest.raises(CapgraphError, match=r"pass all that .*create returned"):
            await agent.execute({"role": "assistant", "content": "Hello."})
        with pytest.raises(CapgraphError, match="name as text"):
            await agent.call(tool(plain), "A7")
        with pytest.raises(CapgraphError, match="must be a JSON object"):
            agent.check("Bash", ["ls"])


async def test_a_slip_in_a_policy_from_code_costs_no_restriction_and_is_reported(project):
    policy = Policy(allow=["Bash"], deny=["bash(rm *)", ".env", "plian", "read"])
    tools = [tool(plain, name=name) for name in ("plain", "read", "hash")]
    async with Session(project, policy=policy, tools=tools) as session:
        agent = await session.agent()
        assert agent.check("Bash", "rm x").verdict == agent.check("Read", ".env").verdict == "deny"
        assert agent.check("Read", "a").verdict == "allow"  # `read` is the program's own tool
        remedies = [found.remedy for found in session.diagnostics]
        assert remedies == ["write Bash", "write Read(.env)", "did you mean plain?"]
