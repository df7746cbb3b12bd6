"""An agent file, turned into the same table that `[agents.NAME]` is."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from capgraph.config.agent_keys import LIMITS, field_of, is_agent_key, is_exact
from capgraph.config.agents import AgentDraft
from capgraph.config.files import ConfigFile
from capgraph.config.spelling import fold
from capgraph.config.syntax.frontmatter import Frontmatter, KeyBlock, parse_frontmatter
from capgraph.config.syntax.nodes import Node
from capgraph.config.syntax.text import read_text
from capgraph.core.diagnostics import Level, Topic


def read_agent_file(file: ConfigFile) -> AgentDraft | None:
    """A file that cannot be read still defines its agent, so that no other of that name takes its place."""
    stem = os.path.basename(file.path)[: -len(".md")]
    expected = not stem.isupper()  # README.md and its like are no agents
    own = replace(file, diagnostics=[])
    entries: list[tuple[str, Node]] = []
    with own.reporting("error"):
        header = parse_frontmatter(read_text(file.path, legacy=True) or "", is_agent_key, expected=expected)
        if header is None:
            level: Level = "warning" if expected else "note"
            named = replace(file, about=Topic("agent", stem))
            named.report(level, "no frontmatter, so this is not an agent", 1, "start the file with a --- line")
            return None
        if header.repairs:
            repair = header.repairs[0]
            message = f"the frontmatter is not valid YAML ({repair.problem}); its fields were recovered"
            own.report("warning", message, repair.line, repair.remedy)
        entries += _entries(header, own)
        if header.body:
            entries.append(("prompt", Node(header.body)))
    return AgentDraft(stem, Node(tuple(entries), 1), file, own.diagnostics)


def _entries(header: Frontmatter, file: ConfigFile) -> Iterator[tuple[str, Node]]:
    given = {field_of(block.key) for block in header.blocks}
    for block in header.blocks:
        if field_of(block.key):
            yield from _entry(block, file)
        elif block.key != "meta":
            yield block.key, Node(None, block.line)  # never parsed, so it cannot fail
    for block in header.doubtful:
        key, owner = field_of(block.key), _owner(block, header)
        if _narrows(block, given) and owner not in ("hooks", "mcp_servers", "permission"):
            message = f"`{block.key}` stands inside another value, and is taken as the agent's own to be safe"
            file.report("warning", message, block.line, "start the line with it, outside any example")
            yield from _entry(block, file)
        elif key in ("name", "description") and key not in given and owner == "meta":
            yield from _entry(block, file)


def _narrows(doubtful: KeyBlock, given: set[str | None]) -> bool:
    """Whether honouring it could only take something away that the author may have meant to take."""
    key = field_of(doubtful.key)
    if key == "permission_mode":
        return doubtful.lines[0].strip("\"'") in ("plan", "dontAsk")
    if key == "tools":
        return key not in given and (is_exact(doubtful.key) or fold(doubtful.key) == "tool")
    return key in LIMITS


def _owner(doubtful: KeyBlock, header: Frontmatter) -> str:
    key = next((block.key for block in reversed(header.blocks) if block.line < doubtful.line), "")
    return field_of(key) or key.removesuffix("data")


def _entry(block: KeyBlock, file: ConfigFile) -> Iterator[tuple[str, Node]]:
    harmless = field_of(block.key) in ("name", "description", "prompt", "model", "background")
    with file.reporting("warning" if harmless else "error", f"`{block.key}`"):
        yield block.key, block.read()
