"""Whatever value a key is given, loading ends in a `Config`, and each complaint says where and what to do."""

import json
import os
import random
import re

from tests.support.components import REPOSITORY
from tests.support.config import load

SCALARS = [
    True,
    False,
    0,
    -1,
    2.5,
    1e308,
    "",
    " ",
    "*",
    "a b",
    "'",
    "Bash(",
    "auto:",
    "${",
    "${input:x}",
    "http://[",
    "~/",
    "é\0",
]
HOOK_KEYS = ["PreToolUse", "hooks", "matcher", "command", "args", "if", "type", "timeout"]


def documented():
    """The keys under each heading of the reference, which is written from their declarations."""
    page = (REPOSITORY / "docs/reference.md").read_text().partition("\n## Commands")[0]
    for section in page.split("\n### ")[1:]:
        yield section.partition("\n")[0].strip("`●† "), re.findall(r"(?m)^\|`([\w.]+?)(?:\.NAME)?`", section)


def top_level(heading, keys):
    if not heading.startswith("["):
        return keys
    name = re.sub(r"\.[A-Z]+$", "", heading.strip("[]"))
    return [f"{name}.{key}" for key in keys] if heading == f"[{name}]" else [name]


TABLES = dict(documented())
UNSUPPORTED = [
    "ignorePatterns",
    "sandbox.filesystem.disabled",
    "sandbox.network.httpProxyPort",
    "sandbox.network.socksProxyPort",
]
SETTINGS = sorted({key for table in TABLES.items() for key in top_level(*table)}.union(UNSUPPORTED))
AGENT_KEYS = [*TABLES["[agents.NAME]"], "permission"]
INNER_KEYS = [*TABLES["[mcp.NAME]"], *AGENT_KEYS, *HOOK_KEYS * 3, "serverUrl", "serverCommand", "path", ""]


def value(rng, depth=0):
    kind = rng.randrange(4 if depth < 4 else 1)
    if kind == 1:
        return [value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind > 1:
        return {rng.choice(INNER_KEYS): value(rng, depth + 1) for _ in range(rng.randrange(4))}
    return rng.choice(SCALARS)


def toml(data):
    if isinstance(data, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in data.items()) + "}"
    return "[" + ", ".join(map(toml, data)) + "]" if isinstance(data, list) else json.dumps(data)


def test_no_value_makes_loading_raise(project):
    rng = random.Random(7)
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 150))):
        settings = {key: value(rng) for key in rng.sample(SETTINGS, 6)}
        server = {rng.choice(["command", "url"]): rng.choice(SCALARS)} | {rng.choice(INNER_KEYS): value(rng, 3)}
        project.write("capgraph.toml", "".join(f'"{key}" = {toml(item)}\n' for key, item in settings.items()))
        project.write(".claude/settings.json", settings | {"hooks": {"PreToolUse": value(rng)}, "env": {"A": None}})
        project.write(".mcp.json", {"servers": {"a": server, "b": value(rng)}, "inputs": value(rng)})
        project.agent(
            "a", **{key: value(rng, 1) for key in rng.sample(sorted(set(AGENT_KEYS) - {"name", "prompt"}), 3)}
        )
        config = load(project, trusted=rng.choice([True, None]))
        assert all(found.source and found.source.line and found.remedy for found in config.diagnostics)
        assert all(str(claim).isprintable() for claim in config.trust.claims)
        assert all(server.held or server.command or server.url for server in config.servers)
