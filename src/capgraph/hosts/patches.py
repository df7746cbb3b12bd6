"""The patch format of Codex's `apply_patch`, which OpenCode also takes."""

import re
from collections.abc import Sequence

from capgraph.core.diagnostics import CapgraphError
from capgraph.hosts.host import TranslatedCall

_HEADER = re.compile(r"\*\*\* (Add File|Update File|Delete File|Move to):(.*)", re.DOTALL)


def patch_calls(patch: object) -> Sequence[TranslatedCall]:
    """A call for each file that the patch creates, changes, deletes or moves to.

    The hosts accept a header with space around it, so any line that could be one counts.
    """
    if not isinstance(patch, str):
        raise CapgraphError("the patch is missing, or is not text")
    sections: list[tuple[str, str, list[str]]] = []
    for line in patch.split("\n"):
        if header := _HEADER.match(line.strip()):
            sections.append((header[1], header[2].strip(), []))
        elif sections:
            sections[-1][2].append(line)
    if not sections:
        raise CapgraphError("the patch names no file. Each needs a line such as `*** Update File: PATH`")
    return [_call(*section) for section in sections]


def _call(kind: str, path: str, lines: Sequence[str]) -> TranslatedCall:
    old, new = ("\n".join(line[1:] for line in lines if line.startswith((" ", sign))) for sign in "-+")
    if kind == "Update File":
        return TranslatedCall("Edit", {"file_path": path, "old_string": old, "new_string": new})
    return TranslatedCall("Write", {"file_path": path, "content": new})
