"""The text of a PDF, through poppler's pdftotext."""

import os
import re

from capgraph.core.messages import ToolResult
from capgraph.core.ports import ToolError
from capgraph.system.programs import find_program
from capgraph.tools.capture import Capture, run_captured

_PAGES = 20
_TIME_LIMIT = 60


async def pdf_text(path: str, pages: str | None) -> ToolResult:
    program = find_program("pdftotext")
    if program is None:
        raise ToolError("Reading a PDF needs the pdftotext program, which is part of poppler, and it is not installed.")
    first, last = _range(pages or f"1-{_PAGES}")
    output = Capture()
    argv = [program, "-q", "-layout", "-enc", "UTF-8", "-f", str(first), "-l", str(last), path, "-"]
    if await run_captured(argv, output, cwd=None, env=os.environ, timeout=_TIME_LIMIT) != 0:
        raise ToolError(f"Cannot read {path}: it is damaged or encrypted, or has no page {first}.")
    texts = output.text().removesuffix("\f").split("\f")
    parts = [f"[page {number}]\n{text.rstrip() or '(no text)'}" for number, text in enumerate(texts, first)]
    if not pages and len(texts) == _PAGES:
        parts.append(f'[There may be more. Continue with pages "{_PAGES + 1}-{2 * _PAGES}".]')
    return ToolResult.of("\n\n".join(parts))


def _range(pages: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,5})(?:-([0-9]{1,6}))?", pages.replace(" ", ""))
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ToolError(f'pages is {pages!r}. Give one page or a range, such as "3" or "1-5".')
    return int(match[1]), int(match[2] or match[1])
