"""Reading a file of expectations. It is strict, since a skipped line would look like one that held."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct

from capgraph.config import kinds
from capgraph.config.files import ConfigFile, Place
from capgraph.config.kinds import Reader
from capgraph.config.syntax.nodes import Malformed, Node
from capgraph.config.syntax.text import read_text
from capgraph.config.syntax.toml import parse_toml
from capgraph.core.agents import ROLES, Role
from capgraph.core.diagnostics import ConfigError, Source, did_you_mean
from capgraph.core.rules import MODES, VERDICTS, Mode
from capgraph.core.settings import FLAGS
from capgraph.core.tools import PLATFORMS, Json, Platform
from capgraph.core.workspace import Workspace

DEFAULT_FILE = "capgraph.test.toml"
_EXAMPLE = 'the three lines `[[expect]]`, `tool = "Bash"`, `deny = ["git push"]`'

Wanted = Literal["sees", "does_not_see", "loaded", "deferred", "allow", "ask", "deny"]


class Scenario(Struct, frozen=True):
    """The agent and environment that an expectation is checked in. None takes the command line's value."""

    agent: str | None = None
    role: Role | None = None
    mode: Mode | None = None
    platform: Platform | None = None
    flags: tuple[tuple[str, bool], ...] = ()
    headless: bool | None = None
    simple: bool | None = None
    principal: str | None = None
    groups: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    user: str = ""
    """What the user has said, which vouches for the destinations in it."""
    sequence: int | None = None
    """Set for a table with `calls`, whose expectations are one conversation."""


class Expectation(Struct, frozen=True):
    source: Source
    title: str | None
    scenario: Scenario
    wanted: Wanted
    tool: str
    input: Json | str | None = None
    """None when it is about seeing the tool, and not about a call."""
    rule: str | None = None
    """The rule that has to be behind the verdict."""
    result: Json | str | None = None
    """Set for a step of `calls`. Unless it is denied, the step counts as having run and given this."""


def _text(node: Node, file: ConfigFile) -> str:
    if not (isinstance(node.value, str) and node.value.strip()):
        raise kinds.mismatch(node, "text in quotes")
    return node.value.strip()


def _flags(node: Node, file: ConfigFile) -> tuple[tuple[str, bool], ...]:
    if not node.is_table:
        raise kinds.mismatch(node, "a table such as { teams = true }")
    return tuple(
        (kinds.one_of(*FLAGS)(Node(name, on.line), file), kinds.boolean(on, file)) for name, on in node.entries
    )


_SETTINGS: Mapping[str, Reader] = {
    "name": _text,
    "agent": _text,
    "role": kinds.one_of(*ROLES),
    "mode": kinds.one_of(*MODES),
    "platform": kinds.one_of(*PLATFORMS),
    "flags": _flags,
    "headless": kinds.boolean,
    "simple": kinds.boolean,
    "principal": _text,
    "groups": kinds.names,
    "labels": kinds.names,
    "user": _text,
    "tool": _text,
    "rule": _text,
}
_STATES: tuple[Wanted, ...] = ("sees", "does_not_see", "loaded", "deferred")
_CLAIMS: tuple[Wanted, ...] = (*_STATES, *VERDICTS)
_KEYS = (*_SETTINGS, "calls", *_CLAIMS)
_STEP = '{ tool = "refund", allow = { amount = 50 }, result = "done" }'
_GUESSES = {
    "as": "write `role`",
    **dict.fromkeys(("input", "inputs", "command", "verdict", "expect"), 'list inputs by verdict: deny = ["git push"]'),
    **dict.fromkeys(("not_sees", "cannot_see", "sees_not", "hidden", "removed"), "write `does_not_see`"),
    **dict.fromkeys(("visible", "can_see", "tools"), "write `sees`"),
}


def read_expectations(path: str, workspace: Workspace) -> list[Expectation]:
    """Raises `ConfigError` with every fault in the file."""
    place = Place(workspace.root, workspace.home)
    file = ConfigFile(path=os.path.abspath(path), scope="cli", place=place, diagnostics=[])
    expectations: list[Expectation] = []
    with file.reporting("error"):
        for table in _tables(file):
            with file.reporting("error"):
                expectations += _read_table(table, file)
        if not (expectations or file.diagnostics):
            raise Malformed("the file holds no expectations", 1, f"add one, such as {_EXAMPLE}")
    if file.diagnostics:
        raise ConfigError(file.diagnostics)
    return expectations


def _tables(file: ConfigFile) -> Iterator[Node]:
    text = read_text(file.path)
    if text is None:
        raise Malformed("there is no such file", None, f"name another, or write one, such as {_EXAMPLE}")
    for key, node in parse_toml(text).entries:
        if key == "expect":
            yield from node.items
        else:
            file.report("error", f"unknown key `{key}`", node.line, "put each expectation under [[expect]]")


def _read_table(table: Node, file: ConfigFile) -> Iterator[Expectation]:
    if not table.is_table:
        raise kinds.mismatch(table, "an [[expect]] table")
    given = _settings(table, file)
    title, tool, rule = (given.pop(key, None) for key in ("name", "tool", "rule"))
    steps = table.get("calls")
    scenario = Scenario(**given, sequence=table.line if steps else None)
    claims = [(wanted, node) for key, node in table.entries for wanted in _CLAIMS if wanted == key]
    has_calls = any(wanted in VERDICTS for wanted, _ in claims)
    if not (claims or (steps and steps.items)):
        raise Malformed("this table expects nothing", table.line, f"add one of {', '.join(_CLAIMS)}")
    if has_calls and tool is None:
        raise Malformed("the inputs are for no tool", table.line, 'add its name, such as tool = "Bash"')
    if (tool or rule) and not has_calls:
        raise Malformed("`tool` and `rule` have no inputs to go with", table.line, "add allow, ask or deny")
    yield from (_step(step, title, scenario, file) for step in (steps.items if steps else ()))
    for wanted, node in claims:
        if not node.items:
            raise Malformed(f"`{wanted}` is empty, so it checks nothing", node.line, "fill it, or remove it")
        for item in node.items:
            subject = (_text(item, file),) if wanted in _STATES else (tool, _input(item), rule)
            yield Expectation(file.at(item.line), title, scenario, wanted, *subject)


def _step(step: Node, title: str | None, scenario: Scenario, file: ConfigFile) -> Expectation:
    given = dict(step.entries) if step.is_table else {}
    verdicts = [verdict for verdict in VERDICTS if verdict in given]
    if len(verdicts) != 1 or "tool" not in given or given.keys() - {"tool", "result", *verdicts}:
        remedy = f"write each as {_STEP}, with one of allow, ask and deny"
        raise Malformed("a step of `calls` needs a tool, and its input under the verdict", step.line, remedy)
    tool, input = _text(given["tool"], file), _input(given[verdicts[0]])
    result = given["result"].plain() if "result" in given else ""
    return Expectation(file.at(step.line), title, scenario, verdicts[0], tool, input, result=result)


def _settings(table: Node, file: ConfigFile) -> dict[str, Any]:
    for key, node in table.entries:
        if key not in _KEYS:
            near = did_you_mean(key, _KEYS)
            remedy = f"did you mean `{near}`?" if near else f"the keys are {', '.join(_KEYS)}"
            raise Malformed(f"unknown key `{key}`", node.line, _GUESSES.get(key, remedy))
    return {key: _SETTINGS[key](node, file) for key, node in table.entries if key in _SETTINGS}


def _input(node: Node) -> Json | str:
    if not (node.is_table or isinstance(node.value, str)):
        raise kinds.mismatch(node, "an input", "write text for the tool's main field, or a table of fields")
    given: Json | str = node.plain()
    return given
