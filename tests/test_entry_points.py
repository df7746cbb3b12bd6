"""Tests reach capgraph through its entry points, so that everything behind those can change freely."""

import ast
import re

from tests.support.components import REPOSITORY

PUBLIC = ("events", "integrations", "cli.main")
PURE_LAYERS = ("core", "shell", "policy", "wire", "search", "assembly")
COMPONENTS = ("config.load", "mcp.pool", "sandbox.manager", "store.store", "tools.builtins", "system")
"""Each is the one way into a package that is tested against the real thing: files, servers, a kernel or a database."""

EXCEPTIONS = {
    "endurance/stored.py": "it reads four kinds of stored file field by field, and no entry point shows them whole",
    "search/test_vector_cache.py": "through ToolSearch, each of its hundred rounds would load the model",
    "store/test_store.py": "it names the argument and the error of `Store.quotas.reserve`",
}
"""The files that reach further in, and why."""


def names_used(path):
    """Each module or name of capgraph's that the file imports or patches, without `capgraph.`."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.ImportFrom(module=str(module)) if module.startswith("capgraph."):
                yield from (f"{module}.{alias.name}".removeprefix("capgraph.") for alias in node.names)
            case ast.Import():
                yield from (
                    each.name.removeprefix("capgraph.") for each in node.names if each.name.startswith("capgraph.")
                )
            case ast.Call(func=ast.Attribute(attr="setattr"), args=[ast.Constant(value=str(target)), *_]):
                if target.startswith("capgraph.") and not re.search(
                    r"\.[A-Z][A-Z_]+$", target
                ):  # a limit may be lowered
                    yield target.removeprefix("capgraph.")


def is_internal(name):
    return "._" in name or not any(f"{name}.".startswith(f"{entry}.") for entry in (*PUBLIC, *PURE_LAYERS, *COMPONENTS))


def test_only_the_listed_files_reach_past_an_entry_point():
    tests = REPOSITORY / "tests"
    reaching = {
        path.relative_to(tests).as_posix() for path in tests.rglob("*.py") if any(map(is_internal, names_used(path)))
    }
    assert reaching == EXCEPTIONS.keys()
