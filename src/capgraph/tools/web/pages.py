"""A downloaded page as a result: HTML becomes Markdown, with what a reader would not see left out."""

import re
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import urljoin

from capgraph.core.messages import ToolResult
from capgraph.core.ports import ToolError
from capgraph.core.text import encodable
from capgraph.tools.encodings import detect, is_binary
from capgraph.tools.images import as_image
from capgraph.tools.web.download import MAX_BYTES, Page
from capgraph.tools.web.urls import Url

_UNSEEN = frozenset({"script", "style", "template", "svg", "noscript", "iframe", "select", "nav"})
_NEVER_CLOSED = frozenset(
    {"img", "input", "br", "hr", "meta", "link", "source", "area", "col", "embed", "wbr", "track"}
)
_OPTIONALLY_CLOSED = frozenset({"p", "li", "dt", "dd", "tr", "td", "th", "option"})
_BREAKS = {
    **dict.fromkeys(("div", "br", "li", "tr", "dt", "dd", "summary", "figcaption", "caption"), 1),
    **dict.fromkeys(("p", "pre", "table", "blockquote", "section", "article", "header", "footer", "title", "hr"), 2),
    **{f"h{level}": 2 for level in range(1, 7)},
    **dict.fromkeys(("ul", "ol", "dl", "main", "aside", "form"), 1),
}
_AROUND = {"code": "`", "strong": "**", "b": "**", "em": "*"}
_MOST_MARKS = 64
_WIDER = {"gb2312": "gb18030", "gbk": "gb18030", "iso-8859-1": "cp1252", "shift_jis": "cp932"}
"""What browsers take these labels to mean."""


def present(page: Page, requested: Url) -> ToolResult:
    succeeded = 200 <= page.status < 300
    if succeeded and (image := as_image(page.body)):
        return ToolResult((image,))
    if is_binary(page.body) or page.body.startswith(b"%PDF-"):
        kind = page.media_type or "of no stated type"
        raise ToolError(f"{page.url} gave HTTP {page.status} and binary data ({kind}), which cannot be shown.")
    text = _decoded(page)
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


def _decoded(page: Page) -> str:
    encoding = detect(page.body)
    if page.charset and not encoding.mark:
        with suppress(LookupError, ValueError):
            return encodable(page.body.decode(_WIDER.get(page.charset, page.charset), "replace"))
    return page.body[len(encoding.mark) :].decode(encoding.name, "replace")


def to_markdown(html: str, base: str) -> str:
    writer = _Writer(base)
    # The parser is never closed: on unfinished tags some versions take quadratic time. The last `<` flushes the text.
    # It gives up on an unknown `<![section`, which browsers read as a comment, as both do `<?`.
    writer.feed(html.replace("<![", "<?[") + " <")
    return "".join(writer.parts).strip()


class _Writer(HTMLParser):
    def __init__(self, base: str) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._base = base
        self._newlines = 0
        self._space = False
        self._opening = ""
        """Marks that wait for some text to apply to, so that an empty element leaves none."""
        self._unseen: list[str] = []
        self._lists: list[int | None] = []
        self._link: str | None = None
        self._verbatim = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if self._unseen:
            if tag == self._unseen[0]:
                self._unseen.append(tag)
        elif tag in _UNSEEN or ("hidden" in attributes and tag not in _NEVER_CLOSED | _OPTIONALLY_CLOSED):
            self._unseen = [tag]
        elif self._verbatim:
            if tag == "br":
                self.parts.append("\n")
        else:
            self._break(tag)
            self._open(tag, attributes)

    def handle_endtag(self, tag: str) -> None:
        if self._unseen:
            if tag == self._unseen[0]:
                self._unseen.pop()
        elif self._verbatim:
            if tag == "pre":
                self.parts.append("```" if self.parts[-1].endswith("\n") else "\n```")
                self._verbatim = False
                self._break(tag)
        else:
            self._close(tag)
            self._break(tag)

    def handle_data(self, data: str) -> None:
        if self._unseen:
            return
        if self._verbatim:
            self.parts.append(data.removeprefix("\n") if self.parts[-1] == "```\n" else data)
            return
        self._space |= data[:1].isspace()
        if words := data.split():
            self._write(" ".join(words))
            self._space = data[-1].isspace()

    def _open(self, tag: str, attributes: dict[str, str | None]) -> None:
        match tag:
            case "h1" | "h2" | "h3" | "h4" | "h5" | "h6":
                link = "[" if self._link and self._opening.endswith("[") else ""
                self._opening = f"{'#' * int(tag[1])} {link}"
            case "pre":
                self._opening = ""
                self._write("```\n")
                self._verbatim = True
            case "ul" | "ol":
                self._lists.append(0 if tag == "ol" else None)
            case "li":
                self._opening = "  " * min(len(self._lists) - 1, 8) + self._bullet()
            case "td" | "th":
                self._space = True
                self._write("|")
                self._space = True
            case "a" if (href := attributes.get("href")) and not href.startswith(("#", "javascript:", "data:")):
                with suppress(ValueError):
                    self._link = urljoin(self._base, href.strip())
                    self._mark("[")
            case "img" if alt := attributes.get("alt"):
                self.handle_data(f"(image: {alt})")
            case _:
                self._mark(_AROUND.get(tag, ""))

    def _close(self, tag: str) -> None:
        if tag == "a" and self._link:
            self._finish("[", f"]({self._link})")
            self._link = None
        elif tag in _AROUND:
            self._finish(_AROUND[tag], _AROUND[tag])
        elif tag in ("ul", "ol"):
            del self._lists[-1:]
        elif tag == "li" or re.fullmatch("h[1-6]", tag):
            self._opening = ""

    def _mark(self, opening: str) -> None:
        self._opening = self._opening[-_MOST_MARKS:] + opening

    def _finish(self, opening: str, closing: str) -> None:
        if self._opening.endswith(opening):
            self._opening = self._opening.removesuffix(opening)
        else:
            self.parts.append(closing)

    def _bullet(self) -> str:
        if not self._lists or self._lists[-1] is None:
            return "- "
        self._lists[-1] += 1
        return f"{self._lists[-1]}. "

    def _break(self, tag: str) -> None:
        self._newlines = max(self._newlines, _BREAKS.get(tag, 0))

    def _write(self, text: str) -> None:
        space = " " if self._space else ""
        self.parts += ["\n" * self._newlines or space, self._opening, text]
        self._newlines, self._space, self._opening = 0, False, ""
