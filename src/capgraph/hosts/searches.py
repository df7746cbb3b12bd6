"""Keeping denied files out of a host's own search, which knows nothing of our rules.

Asking would stop nearly every search of a project that has a `.env`. So the hook either names the files to skip
beforehand, or takes them out of the result, whichever the host allows.
"""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from capgraph.core.actions import Reads
from capgraph.executor.read_filter import ReadFilter
from capgraph.hosts.host import Matches
from capgraph.hosts.judging import Judgement
from capgraph.policy.decide import decide
from capgraph.policy.judges.check import CallCheck


def reaches_withheld(judged: Judgement) -> bool:
    everything = Reads(judged.call.arguments["path"], recursive=True)
    return decide(replace(judged.call, actions=[everything]), judged.context).verdict != "allow"


def withheld_paths(judged: Judgement) -> Iterator[str]:
    """The files and folders to skip, from the folder that is searched. Searches follow no links."""
    screen, top = _screen(judged), judged.call.arguments["path"]
    for folder, folders, files in os.walk(top):
        closed = [name for name in (*folders, *files) if not screen.passes(os.path.join(folder, name))]
        yield from (os.path.relpath(os.path.join(folder, name), top) for name in closed)
        folders[:] = [name for name in folders if name not in closed and name != ".git"]


def screened(judged: Judgement, matches: Matches) -> list[str]:
    """The result is rebuilt even when nothing is dropped, so its wording never tells that a denied file matched."""
    screen, top = _screen(judged), judged.call.arguments["path"]
    folder = top if os.path.isdir(top) else os.path.dirname(top)
    found = ((os.path.normpath(os.path.join(folder, path)), text) for path, text in matches)
    return [text for path, text in found if os.path.lexists(path) and screen.passes(path)]


def _screen(judged: Judgement) -> ReadFilter:
    return ReadFilter(CallCheck(judged.call, judged.context), judged.decision)
