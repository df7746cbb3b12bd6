"""A downloaded page as a result: HTML becomes Markdown, with what a reader would not see left out."""

import re
import time
import warnings
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from bs4 import BeautifulSoup, Tag, UnusualUsageWarning
from markdownify import MarkdownConverter

from capgraph.core.encoding import encoding_of
from capgraph.core.messages import ToolResult
from capgraph.core.ports import ToolError
from capgraph.tools.images import as_image
from capgraph.tools.web.download import MAX_BYTES, Page
from capgraph.tools.web.urls import Url

_UNSEEN = frozenset({"script", "style", "template", "svg", "noscript", "iframe", "select", "nav"})
_TIME_LIMIT = 10.0

warnings.filterwarnings("ignore", category=UnusualUsageWarning, module=__name__)  # for XHTML, or a page of one URL


def present(page: Page, requested: Url) -> ToolResult:
    succeeded = 200 <= page.status < 300
    if succeeded and (image := as_image(page.body)):
        return ToolResult((image,))
    encoding = encoding_of(page.body, page.charset)
    if not encoding or page.body.startswith(b"%PDF-"):
        kind = page.media_type or "of no stated type"
        raise ToolError(f"{page.url} gave HTTP {page.status} and binary data ({kind}), which cannot be shown.")
    text = encoding.decode(page.body)
    if "html" in page.media_type or (not page.media_type and re.match(r"(?i)\s*<(!doctype html|html)", text)):
        text = to_markdown(text, str(page.url))
    if not succeeded:
        return ToolResult.error(f"{page.url} gave HTTP {page.status}.\n{text[:2_000]}".rstrip())
    notes = []
    if page.url != requested:
        notes.append(f"[Redirected to {page.url}]")
    if page.cut:
        notes.append(f"[Only the first {MAX_BYTES >> 20} MB were fetched.]")
    return ToolResult.of("\n".join([*notes, text or "(no text)"]))


def to_markdown(html: str, base: str) -> str:
    soup = BeautifulSoup(html, "lxml")  # unlike Python's parser, lxml knows which end tags may be left out
    for tag in soup.find_all(lambda tag: tag.name in _UNSEEN or tag.has_attr("hidden")):
        tag.clear()
    try:
        return _Converter(base).convert_soup(soup).strip()
    except (RecursionError, TimeoutError):  # markdownify recurses, and is quadratic in the length of a list
        return soup.get_text(" ").strip()


class _Converter(MarkdownConverter):
    def __init__(self, base: str) -> None:
        super().__init__(heading_style="atx", bullets="-", escape_asterisks=False, escape_underscores=False)
        self._base = base
        self._deadline = time.monotonic() + _TIME_LIMIT

    def process_tag(self, node: Tag, parent_tags: Any = None) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        return super().process_tag(node, parent_tags)  # type: ignore[misc]

    def convert_a(self, el: Tag, text: str, parent_tags: Any) -> Any:
        href = str(el.attrs.pop("href", "")).strip()
        if href and not href.startswith(("#", "javascript:", "data:")):
            with suppress(ValueError):
                el["href"] = urljoin(self._base, href)
        return super().convert_a(el, text, parent_tags)  # type: ignore[misc]

    def convert_img(self, el: Tag, text: str, parent_tags: Any) -> str:
        return f"(image: {el['alt']})" if el.get("alt") else ""

    def convert_title(self, el: Tag, text: str, parent_tags: Any) -> str:
        return f"{text}\n\n"
