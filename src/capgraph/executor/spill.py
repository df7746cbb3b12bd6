"""A result that is too large for a model is saved to a file, and the model gets its start, its end and the path."""

import asyncio
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import json
from msgspec.structs import replace

from capgraph.core.graph import plain_name
from capgraph.core.messages import Text, ToolResult
from capgraph.core.text import encodable
from capgraph.core.tools import ToolInfo

LIMIT = 50_000
_HIGHEST_LIMIT = 500_000
_HEAD = 7_000
_TAIL = 2_000
"""A test run or a build sums itself up at the end."""
KEPT_SECONDS = 30 * 24 * 3600
KEPT_BYTES = 2**30
KEPT_FILES = 2_000
_ASK_FOR_LESS = "The rest is too long to show: call again and ask for less, with a filter or a page."
_SAVED = re.compile(r"-[0-9a-f]{12}\.(txt|json)$")


async def fit_result(result: ToolResult, tool: ToolInfo, find_folder: Callable[[], str | None]) -> ToolResult:
    """With no folder nothing is saved, and the model is told to ask for less."""
    limit = _limit_of(tool)
    texts = [part.text for part in result.content if isinstance(part, Text)]
    data = b"" if result.structured is None else json.encode(result.structured)
    long_text, long_data = sum(map(len, texts)) > limit, len(data) > limit and len(data.decode()) > limit
    if long_text or long_data:
        folder = find_folder()
        stem = folder and os.path.join(folder, f"{plain_name(tool.name)[:64]}-{os.urandom(6).hex()}")
        return await asyncio.to_thread(_spill, result, stem, long_text, data if long_data else None)
    if all(map(str.isascii, texts)):
        return result
    parts = (Text(encodable(part.text)) if isinstance(part, Text) else part for part in result.content)
    return replace(result, content=tuple(parts))


def _limit_of(tool: ToolInfo) -> int:
    meta = tool.passthrough.get("_meta") if tool.passthrough else None
    asked = meta.get("anthropic/maxResultSizeChars") if isinstance(meta, dict) else None
    return max(LIMIT, min(asked, _HIGHEST_LIMIT)) if isinstance(asked, int) else LIMIT


def _spill(result: ToolResult, stem: str | None, long_text: bool, data: bytes | None) -> ToolResult:
    if stem:
        _remove_old(os.path.dirname(stem))
    text = result.text
    shown = [text[:_HEAD] if long_text else text] if text else []
    if long_text:
        where = _save(f"{stem}.txt", text.encode(errors="replace")) if stem else _ASK_FOR_LESS
        shown.append(f"[That is the first {_HEAD:,} of {len(text):,} characters. {where} The last {_TAIL:,} follow.]")
        shown.append(text[-_TAIL:])
    if data:
        where = _save(f"{stem}.json", json.format(data, indent=1)) if stem else _ASK_FOR_LESS  # in lines, for Read
        shown += [] if text else [data[:_HEAD].decode(errors="ignore")]
        shown.append(f"[The structured result has {len(data):,} bytes. {where}]")
    images = (part for part in result.content if not isinstance(part, Text))
    content = (Text(encodable("\n".join(shown))), *images)
    return replace(result, content=content, structured=None if data else result.structured)


def _save(path: str, data: bytes) -> str:
    """The sentence that says where the data went. The call has happened, so a failure here must not fail it."""
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(path, "xb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
            file.write(data)
    except OSError as error:
        with suppress(OSError):
            os.unlink(path)  # a partly written file would keep the disk full
        return f"The rest could not be saved: {error.strerror}."
    return f"The whole is in {path} to search or to read in parts."


def _remove_old(folder: str) -> None:
    """Delete saved results beyond the limits on age, number and size. Other processes may be deleting them too."""
    saved = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if _SAVED.search(entry.name):
                    saved.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total, long_ago = 0, time.time() - KEPT_SECONDS
    for count, (written, size, path) in enumerate(sorted(saved, reverse=True), 1):
        total += size
        if written < long_ago or count > KEPT_FILES or total > KEPT_BYTES:
            with suppress(OSError):
                os.unlink(path)
