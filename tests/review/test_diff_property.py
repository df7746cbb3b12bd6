"""Whenever an edit loosens a verdict or shows a tool, the diff says that it widens. The real judge is the oracle."""

import asyncio
import copy
import json
import os
import random
from itertools import permutations

import pytest

from capgraph import Policy, Session
from capgraph.config.load import load_config
from capgraph.core.rules import MODES, VERDICTS
from capgraph.policy.comparison import Covering, entries
from tests.support.history import commit, git, since
from tests.support.servers import definition

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))

FAMILIES = {
    "Bash": (
        "Bash|Bash(git *)|Bash(git push *)|Bash(git push:*)|Bash(git push)|Bash(git push --force *)|Bash(git * main)"
        "|Bash(git*)|Bash(git -c a=b push)|Bash(X=1 git push *)|Bash(npm run *)|Bash(npm run test:*)"
        "|Bash(npm run test *)|Bash(* --force)|Bash(rm -r *)|Bash(rm -rf *)|Bash(run_in_background:true)"
        "|Bash(rm *)|Bash(npm *)|Bash(cat *)|Bash(gitk)|Bash(/bin/rm *)",
        "git push|git push origin main|git push origin --force|git -C src push|git -c a=b push|X=1 git push|gitk"
        "|npm run test|npm run test:unit|npm run build --force|rm -fr src|rm -r src|git $X|cat .env|echo a > src/a.py",
    ),
    "Read": (
        "Read|Read(.env)|Read(./.env)|Read(.env*)|Read(!.env.example)|Read(src/**)|Read(./src/)|Read(src/*)|Grep"
        "|Read(**/*.py)|Read(/src/a.py)|Read(!*.py)|Read(../**)|Read(~/**)|Edit(src/**)|Grep(src/**)|Read(**)",
        ".env|src/.env|.env.example|src/a.py|src/deep/b.txt|lib/src/a.py|../other/.env|../other/a.py|~/notes",
    ),
    "Write": (
        "Edit|Write|Edit(src/**)|Write(src/*.py)|Edit(*.py)|Edit(!a.py)|Read(src/**)|Read|Edit(../other/**)|Edit(/src)",
        "src/a.py|src/deep/b.txt|a.py|lib/src/a.py|../other/a.py",
    ),
    "WebFetch": (
        "WebFetch|WebFetch(domain:*)|WebFetch(domain:*.a.test)|WebFetch(domain:x.a.test)|WebFetch(domain:a.test)"
        "|WebFetch(domain:*.*.test)|WebFetch(domain:x.a.test:8443)|WebFetch(domain:localhost)",
        "https://a.test|https://x.a.test|https://x.a.test:8443|https://y.x.a.test|https://b.test|http://localhost",
    ),
    "mcp": (
        "mcp__db|mcp__db__*|mcp__db__select|mcp__db__s*|mcp__db__drop|mcp__*|mcp__*__drop|*|mcp__web|ToolSearch"
        "|mcp__db__select(table:a*)|mcp__db__select(table:ab)|mcp__db(table:*)",
        "mcp__db__select|mcp__db__drop|mcp__web__drop",
    ),
}
TOOLS = [definition("select", annotations={"readOnlyHint": True}), definition("drop")]
SNAPSHOT = {"version": 1, "servers": {"db": {"tools": TOOLS}, "web": {"tools": TOOLS}}}
LAZY = {"mcp.db.lazy": True, "mcp.web.lazy": True}

LISTS = ("permissions.allow", "permissions.ask", "permissions.deny", "agents.a.tools", "agents.a.disallowed_tools")
SCALARS = {
    "permissions.default_mode": MODES,
    "permissions.additional_directories": (["../other"], ["src"]),
    "permissions.block_reads_outside": (True,),
    "permissions.never_prompt": (True,),
    "permissions.disable_bypass": (True,),
    "agents.a.permission_mode": MODES,
    "agents.a.read_only": (True,),
    "agents.a.background": (True,),
    "agents.a.mcp_servers": (["db"],),
    "agents.a.tools": (),
    "mcp.db.trust_hints": (True,),
    "mcp.db.enabled": (False,),
    "mcp.db.enabled_tools": (["select"], ["drop"]),
    "mcp.db.disabled_tools": (["drop"],),
    "roles.filter_agent_mcp": (True,),
    "roles.confine_children": (True,),
    "roles.background_allowed": (["Read"],),
}


def edit(settings, rules, chance):
    if chance.random() < 0.25:
        key = chance.choice(list(SCALARS))
        if settings.pop(key, None) is None and SCALARS[key]:
            settings[key] = chance.choice(SCALARS[key])
        return
    listed = settings.setdefault(chance.choice(LISTS), [])
    taken = listed.pop(chance.randrange(len(listed))) if listed and chance.random() < 0.6 else None
    if taken and chance.random() < 0.3:
        settings.setdefault(chance.choice(LISTS), []).append(taken)
    elif not taken or chance.random() < 0.8:
        listed.insert(chance.randint(0, len(listed)), chance.choice(rules))


def write(project, settings):
    base = {"mcp.db.command": "db", "mcp.web.command": "web", "agents.a.description": "An agent."}
    project.write(
        "capgraph.toml", "".join(f"{key} = {json.dumps(value)}\n" for key, value in (base | settings).items())
    )


def probes(family):
    for text in FAMILIES[family][1].split("|"):
        if family == "mcp":
            yield from ((text, {"table": table}) for table in ("ab", "ac", "z"))
        else:
            yield family, {"file_path": text, "content": ""} if family == "Write" else text


def session_of(project, settings):
    """Every server's tools are listed from the snapshot, and none is started."""
    write(project, settings | LAZY)
    project.write("capgraph.snapshot.json", SNAPSHOT)
    return Session.from_project(project.root, trust=True, approver=lambda request: False)


def powers(agent, family):
    """Whether each tool is shown, and how loose each probe's verdict is."""
    shown = {node.name: 1 for node in agent.graph.nodes if node.state != "removed" and node.name != "ExitPlanMode"}
    return shown | {
        (tool, str(given)): VERDICTS.index(agent.check(tool, given).verdict) for tool, given in probes(family)
    }


async def powers_of_all(project, settings, family):
    usual = "background" if settings.get("agents.a.background") else "subagent"
    async with session_of(project, settings) as session:
        views = ((None, "main"), ("a", usual), ("a", "main"))
        agents = [await session.agent(name, role=role) for name, role in views]
        return {(at, probe): power for at, agent in enumerate(agents) for probe, power in powers(agent, family).items()}


def test_no_gain_of_power_goes_unreported(project):
    for name in (".env", "src/.env", "src/a.py", "src/deep/b.txt", "../other/.env"):
        project.write(name)
    commit(project.root)
    gains = passes = 0
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        family = chance.choice(list(FAMILIES))
        rules, settings = FAMILIES[family][0].split("|"), {}
        for _ in range(chance.randint(1, 9)):
            edit(settings, rules, chance)
        edited = copy.deepcopy(settings)
        for _ in range(chance.choice((1, 1, 2))):
            edit(edited, rules, chance)
        measured = [(side, asyncio.run(powers_of_all(project, side, family))) for side in (settings, edited)]
        if chance.choice((False, True)):
            (project.root / "capgraph.snapshot.json").unlink()
        for (before, old), (after, new) in (measured, measured[::-1]):
            write(project, before)
            git(project.root, "add", "-A"), git(project.root, "commit", "--allow-empty", "-m", "Before")
            write(project, after)
            gained = [probe for probe in new if new[probe] > old.get(probe, 0)]
            widens = since(project).widens
            assert widens or not gained, (seed, before, after, gained)
            gains, passes = gains + bool(gained), passes + (not widens)
    assert min(gains, passes) > ROUNDS / 4  # neither the probes nor the diff always say the same


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("key", LISTS)
async def test_a_rule_that_covers_another_does_all_that_it_does(project, family, key):
    """Random edits seldom put one given rule for another, so every pair is tried."""
    project.write(".env")
    name = key.rpartition(".")[2]
    listing, granting = name.replace("_t", "T"), name in ("allow", "tools")
    mode = "default" if name == "allow" else "bypassPermissions"
    rules, measured = FAMILIES[family][0].split("|"), []
    agents = {f"agents.a{at}.{name}": [text] for at, text in enumerate(rules) if name not in VERDICTS}
    async with session_of(project, agents) as session:
        config = load_config(project, trusted=True)
        for at, text in enumerate(rules):
            if name in VERDICTS:
                policy = Policy(**{name: [text]})
                agent, listed = await session.agent("a", mode=mode, policy=policy), getattr(policy, name)
            else:
                own = config.agents[f"a{at}"]
                agent, listed = await session.agent(own.name, mode=mode), (*(own.tools or ()), *own.disallowed)
            measured += [(entry, powers(agent, family)) for entry in entries(listed, listing)]
    covering = Covering(config.workspace, SNAPSHOT["servers"], sandboxed=False)
    pairs = [(wide, narrow) for wide, narrow in permutations(measured, 2) if covering.covers(wide[0], narrow[0])]
    for (wide, of_wide), (narrow, of_narrow) in pairs:
        more, less = (of_wide, of_narrow) if granting else (of_narrow, of_wide)
        assert not [probe for probe in less if less[probe] > more.get(probe, 0)], (str(wide), str(narrow))
    assert pairs
