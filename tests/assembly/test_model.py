"""`assemble` against a second reading of the requirements, written with sets and sharing no code with it."""

import os
import random
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pytest

from capgraph import Policy
from capgraph.assembly.assemble import assemble
from capgraph.core.agents import Launch
from capgraph.core.rules import MODES
from capgraph.core.settings import Environment, SearchSettings
from capgraph.core.tools import Catalogue
from capgraph.wire.tool_list import tools_json
from tests.support.graphs import builtin, definition, served

BANNED = {"Agent", "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "TaskOutput", "TaskStop"}
BACKGROUND = {"Read", "Write", "Bash", "WebFetch", "ToolSearch"}
TEAM = {"SendMessage", "TaskList", "Agent"}
NAMES = sorted(BANNED | BACKGROUND | TEAM | {"lookup", "zeta"})
RULES = [*NAMES, "Aaa", "*", "T*", "mcp__*", "mcp__git", "mcp__github__*", "mcp__git__log", "mcp__local", "mcp__db"]
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 600))


def names(rule, tool):
    by_server = [f"mcp__{tool.server}", f"mcp__{tool.server}__{tool.raw_name}"] if tool.server else []
    return any(fnmatchcase(name, rule) for name in [tool.name, *by_server])


def model(world):
    def exists(tool):
        return (
            (tool.platforms is None or world.platform in tool.platforms)
            and (tool.flag is None or tool.flag in world.flags)
            and (world.interactive or not tool.needs_user)
            and (tool.simple or not world.simple)
            and (tool.name != "ToolSearch" or world.search != "off")
        )

    def role_admits(tool):
        if world.role == "main" or tool.name.startswith("mcp__") or (tool.name, world.mode) == ("ExitPlanMode", "plan"):
            return True
        if world.role == "subagent":
            return tool.name not in BANNED
        return tool.name in BACKGROUND | (TEAM if world.role == "teammate" and "teams" in world.flags else set())

    pool = [tool for tool in world.tools if exists(tool) and role_admits(tool)]
    pool = [tool for tool in pool if not any(names(rule, tool) for rule in world.deny + world.disallowed)]
    pool = [
        tool for tool in pool if world.listed is None or any(names(rule.split("(")[0], tool) for rule in world.listed)
    ]
    order = sorted((t for t in pool if not t.server), key=lambda t: t.name)
    order += sorted((t for t in pool if t.server), key=lambda t: t.name) + world.own
    searches = any(tool.name == "ToolSearch" for tool in order)

    def waits(tool):
        return (
            searches and (tool.server or tool.should_defer) and not tool.always_load and tool.name not in world.loaded
        )

    return [(tool.name, "deferred" if waits(tool) else "loaded") for tool in order]


def random_world(rng):
    def some(items, share):
        return [item for item in items if rng.random() < share]

    def rarely():
        return rng.random() < 0.15

    tools = [
        builtin(
            name,
            platforms=frozenset({"windows"}) if rarely() else None,
            flag="teams" if rarely() else None,
            needs_user=rarely(),
            simple=rarely(),
            should_defer=name != "ToolSearch" and rarely(),
        )
        for name in some(NAMES, 0.9)
    ]
    offered = [("git", "log"), ("git", "add"), ("github", "log"), ("local", "Aaa"), ("local", "find")]
    tools += [served(s, raw, prefix=s != "local", always_load=rarely()) for s, raw in some(offered, 0.7)]
    own = [served("db", raw, origin="agent-mcp") for raw in some(["zap", "add"], 0.3)]
    return SimpleNamespace(
        tools=tools,
        own=own,
        platform=rng.choice(["linux", "windows"]),
        flags=frozenset(some(["teams"], 0.5)),
        interactive=not rarely(),
        simple=rng.random() < 0.05,
        search=rng.choice(["on", "on", "off"]),
        role=rng.choice(["main", "subagent", "background", "teammate"]),
        mode=rng.choice(MODES),
        deny=some([*RULES, "Bash(rm *)"], 0.05),
        disallowed=some([*RULES, "Bash(rm *)"], 0.05),
        listed=some([*RULES, "Bash(git *)"], 0.3) if rng.random() < 0.5 else None,
        loaded=[tool.name for tool in some(tools + own, 0.2)],
    )


def real(world, **changes):
    world = SimpleNamespace(**vars(world) | changes)
    environment = Environment(
        platform=world.platform,
        flags=world.flags,
        interactive=world.interactive,
        simple=world.simple,
        search=SearchSettings(mode=world.search, threshold=0.1),
    )
    return assemble(
        Catalogue(tuple(world.tools)),
        environment,
        Policy(deny=world.deny),
        definition(world.listed, world.disallowed),
        Launch(world.role, world.mode),
        world.loaded,
        own=Catalogue(tuple(world.own)),
    )


def shown(graph):
    return [(node.name, node.state) for node in graph.nodes if node.state != "removed"]


def worlds():
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        yield rng, random_world(rng)


@pytest.mark.spec("R02")
def test_assemble_agrees_with_the_model():
    for _, world in worlds():
        assert shown(real(world)) == model(world), world


def test_every_candidate_has_one_node_and_a_reason():
    for _, world in worlds():
        nodes = real(world).nodes
        assert sorted(node.name for node in nodes) == sorted(tool.name for tool in world.tools + world.own)
        assert all(step.reason for node in nodes for step in node.trail)
        assert all(node.trail[-1].remedy for node in nodes if node.state == "removed")


def test_input_order_does_not_matter():
    for rng, world in worlds():
        shuffled = {key: rng.sample(getattr(world, key), len(getattr(world, key))) for key in ("tools", "deny")}
        assert shown(real(world, **shuffled)) == shown(real(world))


@pytest.mark.spec("R14")
def test_adding_a_deny_never_shows_more():
    for rng, world in worlds():
        assert dict(shown(real(world, deny=[*world.deny, rng.choice(RULES)]))).keys() <= dict(shown(real(world))).keys()


@pytest.mark.spec("R08")
def test_adding_an_mcp_tool_never_moves_a_built_in_byte():
    for rng, world in worlds():
        same = {"search": rng.choice(["on", "auto", "off"]), "own": [], "loaded": []}
        builtins = [tool for tool in world.tools if not tool.server]
        added = served("new", "AAA", prefix=rng.random() < 0.5, description="x" * rng.choice([1, 5000]))
        format = rng.choice(["anthropic", "openai-responses", "openai-chat"])
        before = tools_json(real(world, tools=builtins, **same), format)
        assert tools_json(real(world, tools=[added, *world.tools], **same), format).startswith(before[:-1])
