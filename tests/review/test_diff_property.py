"""Whenever an edit loosens a verdict or shows a tool, the diff says that it widens. The real judge is the oracle."""

import copy
import json
import os
import random
from itertools import permutations

import pytest
from msgspec.structs import replace

from capgraph.agents.actor import actor_for
from capgraph.config.load import load_config
from capgraph.config.snapshot import Snapshot
from capgraph.core.rules import MODES, VERDICTS
from capgraph.executor import prepare
from capgraph.policy.comparison import Covering, entries
from capgraph.review.diff.compare import compare
from capgraph.review.diff.sides import Side
from capgraph.wiring import wire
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
LIVE = Snapshot({"db": TOOLS, "web": TOOLS})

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


def load(project, settings):
    base = {"mcp.db.command": "db", "mcp.web.command": "web", "agents.a.description": "An agent."}
    project.write(
        "capgraph.toml", "".join(f"{key} = {json.dumps(value)}\n" for key, value in (base | settings).items())
    )
    return load_config(project, trusted=True, project_only=True).require_sound()


def probes(family):
    for text in FAMILIES[family][1].split("|"):
        if family == "mcp":
            yield from ((text, {"table": table}) for table in ("ab", "ac", "z"))
        else:
            yield family, {"file_path": text, "content": ""} if family == "Write" else text


def powers(config, family, views=((None, None), ("a", None), ("a", "main"))):
    """How loose each probe's verdict is, and whether each tool is shown, with every server up."""
    runtime = wire(config, offline=True)
    runtime.snapshot = LIVE
    found = {}
    for view in views:
        actor = actor_for(runtime, *view)
        shown = (node.name for node in actor.graph.nodes if node.state != "removed" and node.name != "ExitPlanMode")
        found |= {(view, name): 1 for name in shown}
        for tool, given in probes(family):
            found[view, tool, str(given)] = VERDICTS.index(prepare.check(actor.view, tool, given).verdict)
    return found


async def test_no_gain_of_power_goes_unreported(project):
    for name in (".env", "src/.env", "src/a.py", "src/deep/b.txt", "../other/.env"):
        project.write(name)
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
        snapshot = chance.choice((LIVE, Snapshot()))
        one, other = (
            Side(replace(load(project, s), snapshot=None), snapshot, {}, {}, (), False) for s in (settings, edited)
        )
        measured = [(side, powers(side.config, family)) for side in (one, other)]
        for (before, old), (after, new) in (measured, measured[::-1]):
            gained = [probe for probe in new if new[probe] > old.get(probe, 0)]
            widens = (await compare(before, after, "HEAD", "0")).widens
            assert widens or not gained, (seed, before is one, settings, edited, gained)
            gains, passes = gains + bool(gained), passes + (not widens)
    assert min(gains, passes) > ROUNDS / 4  # neither the probes nor the diff always say the same


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("key", LISTS)
def test_a_rule_that_covers_another_does_all_that_it_does(project, family, key):
    """Random edits seldom put one given rule for another, so every pair is tried."""
    project.write(".env")
    listing, granting = key.rpartition(".")[2].replace("_t", "T"), key.endswith(("allow", ".tools"))
    mode = {} if key.endswith("allow") else {"permissions.default_mode": "bypassPermissions"}
    measured = []
    for text in FAMILIES[family][0].split("|"):
        config = load(project, {key: [text], **mode})
        own = config.agents["a"]
        rules = (*config.policy.allow, *config.policy.ask, *config.policy.deny, *(own.tools or ()), *own.disallowed)
        measured += [(entry, powers(config, family, [("a", "main")])) for entry in entries(rules, listing)]
    covering = Covering(config.workspace, LIVE.servers, sandboxed=False)
    pairs = [(wide, narrow) for wide, narrow in permutations(measured, 2) if covering.covers(wide[0], narrow[0])]
    for (wide, of_wide), (narrow, of_narrow) in pairs:
        more, less = (of_wide, of_narrow) if granting else (of_narrow, of_wide)
        assert not [probe for probe in less if less[probe] > more.get(probe, 0)], (str(wide), str(narrow))
    assert pairs
