"""The header of an agent file, which is often not quite YAML.

The header is split into one block for each top-level key, and each block is read by itself. So a description that no
YAML parser accepts cannot take the `tools` line down with it, and ordinary headers need no YAML parser at all.

Splitting can go wrong in two ways: prose may look like a key, and a key may look like prose. A key in a doubtful
place is therefore reported apart from the rest, for the caller to honour only where that takes something away.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count, pairwise

from msgspec import DecodeError, Struct, json

from capgraph.config.syntax.nodes import Malformed, Node, check_depth, check_length, too_deep
from capgraph.core.text import encodable

KeyTest = Callable[[str], object]
"""True for a word that is one of the caller's keys, and so must not be mistaken for prose."""

MAX_LINES = 5_000
MAX_VALUES = 10_000

# Patterns are left for `re` to compile on first use: all of them take 2 ms, and most headers need few.
_OPENING = r"(?s)\s*+(?:<!--.*?-->\s*+)?-{3,}+[^\S\n]*+(?:yaml)?\n"
_MISPLACED = (
    r"(?:[^\S\n]*+(?:#[^\n]*+|```\w*+|[-+—–]++|<!--[^\n]*+)?[^\S\n]*+\n)*+(?=(?:name|description|tools) *+[:：=])"
)
"""What is accepted in place of the opening `---`: titles, code fences, other rules or nothing, but never prose."""
_FENCE = r"(?:-{3,}+|\.\.\.|\+\+\+|[—–]++-*+)\s*+(?:#.*)?"
_KEY = r"""(\s*+)["']?([A-Za-z_<][\w.<-]*+(?: [A-Za-z]++)?)["']?\s*+[:：=](?!//)\s*+(.*)"""
_QUOTED = r"""(?s)("(?:[^"\\]++|\\.)*+"|'(?:[^']++|'')*+')[^\S\n]*+(?:#[^\n]*+)?(?=\n|\Z)"""
_BLOCK_SCALAR = r"([|>])[-+0-9]{0,2}\s*+(?:#.*)?"
_FLOW_ITEM = r"""\s*+("[^"\\]*+"|'[^']*+'|(?:[^\s,\[\]{}"'#&(]|\([^()]*+\)| (?!#))++)\s*+(?:,|\Z)"""
_SPACING = r"^\s+|(?<=[-:,])\t"
_INVISIBLE = r"\x1b\[[0-9;]*+m|[\u200b\u2060\ufeff]"
_MARKED_UP = r"(?:[-*] )?[*`]*+(\w++)[*`]*+:[*`]*+ (.*)"
_COMMENT = r"(?:^|\s)#.*"
_NESTED = r"""[\[{&!]|[-*]\s|["']?[\w.-]++["']?:(?:\s|$)"""
_NOT_PLAIN = r"""^[*@`%"'\[{]|:(?:\s|$)"""
_WHOLE_DOCUMENT = r"(?m)\A\s*+\{|^(?:<<|\?)[\s:]|[:-] ++[&*]\w"
_LIMITING = r"(?i)tool|read.?only|permission"
_BARE_NAMES = r"(?:[\w*-]++(?:\([^()]*+\))?(?:, *+|$))++"
_SPEAKERS = frozenset({"user", "assistant", "context", "commentary", "example", "examples"})
_HEADINGS = frozenset({"Background", "Description", "Mode", "Prompt", "Tool"})
_PROSE_KEY = "description"

_FENCE_IT = "put the fields between two --- lines"
_QUOTE_IT = "put long text in quotes, or indent it under `description: |`"


class KeyBlock(Struct):
    """A top-level key and the lines that belong to it, the first being what follows the colon."""

    key: str
    line: int
    lines: list[str]
    parsed: Node | None = None

    def read(self) -> Node:
        """The value. Raises `Malformed`."""
        if self.parsed is not None:
            return self.parsed
        first, text = self.lines[0], "\n".join(self.lines).strip()
        check_length(text, self.line)
        if style := re.fullmatch(_BLOCK_SCALAR, first):
            return Node(_block_scalar(self.lines[1:], folded=style[1] == ">"), self.line)
        if re.fullmatch(_QUOTED, text) or self.key == _PROSE_KEY:
            return Node(_unquote(text), self.line)
        rows = [(row, number) for number, line in enumerate(self.lines, self.line) if (row := _uncommented(line))]
        if not rows:
            return Node(None, self.line)
        if not re.match(_NESTED, rows[0][0]):
            plain = " ".join(row for row, _ in rows)
            return Node(None if plain in ("~", "null") else plain, self.line)
        items = _dash_list(rows) or _flow_list(rows)
        return self._read_nested() if items is None else Node(items, self.line)

    def _read_nested(self) -> Node:
        spaced = [re.sub(_SPACING, lambda gap: " " * len(gap[0].expandtabs(2)), line) for line in self.lines]
        entries = _parse_yaml("value: " + "\n".join(spaced), self.line).entries
        if len(entries) != 1:
            raise Malformed("not valid YAML: a line is not indented", self.line, "indent all of the value")
        return Node(entries[0][1].value, self.line)


class HeaderRepair(Struct, frozen=True):
    """Something that a YAML parser would refuse or misread."""

    line: int
    problem: str
    remedy: str


class Frontmatter(Struct):
    blocks: list[KeyBlock]
    doubtful: list[KeyBlock]
    """Lines that look like keys, inside an example, a quotation or another value."""
    body: str
    repairs: list[HeaderRepair]


def parse_frontmatter(text: str, is_key: KeyTest, *, expected: bool = True) -> Frontmatter | None:
    """None if the text has no header. A header that is `expected` is found even without its opening line."""
    opening = re.match(_OPENING, text) or (expected and re.match(_MISPLACED, text))
    if not opening:
        return None
    first_line = opening[0].count("\n") + 1
    lines = text[opening.end() :].split("\n")
    found = Frontmatter([], [], "", [])
    if opening.re.pattern != _OPENING:
        found.repairs.append(HeaderRepair(1, "the file does not start with ---", _FENCE_IT))
    end = _closing_fence(lines[:MAX_LINES], is_key)
    if end is None:
        if len(lines) > MAX_LINES:
            raise Malformed(f"the frontmatter does not end within {MAX_LINES:,} lines", 1, "close it with ---")
        found.repairs.append(HeaderRepair(max(first_line - 1, 1), "it has no closing ---", _FENCE_IT))
        last = max((index for index, line in enumerate(lines) if _starts_key(line, is_key)), default=0)
        end = next((index for index in range(last, len(lines)) if not lines[index].strip()), len(lines))
    found.body = "\n".join(line.rstrip() for line in lines[end + 1 :]).strip()
    header = _dedent([re.sub(_INVISIBLE, "", line) for line in lines[:end]])
    found.blocks = _as_one_document(header, first_line)
    if not found.blocks:
        _split_into_blocks(header, first_line, is_key, found)
        found.repairs += _unquoted_values(found.blocks)
    return found


def _starts_key(line: str, is_key: KeyTest) -> str | None:
    key = re.fullmatch(_KEY, line)
    return key[2] if key and not key[1] and is_key(key[2]) else None


def _closing_fence(lines: list[str], is_key: KeyTest) -> int | None:
    """The line that ends the header: the first `---`, unless that is a horizontal rule with more keys after it."""
    fences = [index for index, line in enumerate(lines) if re.fullmatch(_FENCE, line)]
    if not fences:
        return next((index for index, line in enumerate(lines) if re.fullmatch(_FENCE, line.strip())), None)
    end, in_code = fences[0], False
    seen = {_starts_key(line, is_key) for line in lines[:end]}
    for previous, fence in pairwise(fences):
        between = lines[previous + 1 : fence]
        keys = {key for line in between if (key := _starts_key(line, is_key)) and key[0].islower()}
        in_code ^= sum(line.startswith(("```", "~~~")) for line in between) % 2 == 1
        if keys & seen or in_code:
            break  # this is the prompt, which may well quote a header
        if any(re.search(_LIMITING, key) for key in keys):
            end = fence
    return end


def _as_one_document(header: list[str], first_line: int) -> list[KeyBlock]:
    """Anchors and flow tables tie keys together, so such a header cannot be read block by block."""
    text = "\n".join(header)
    if not re.search(_WHOLE_DOCUMENT, text):
        return []
    try:
        return [KeyBlock(key, node.line or first_line, [], node) for key, node in _parse_yaml(text, first_line).entries]
    except Malformed:
        if re.search(r"\A\s*\{|^(?:<<|\?)[\s:]", text, re.MULTILINE):
            raise  # a flow table, a merge key or a complex key could hide a restriction
        return []


def _split_into_blocks(header: list[str], first_line: int, is_key: KeyTest, found: Frontmatter) -> None:
    quoted = set(_quoted_lines(header))
    prose: KeyBlock | None = None
    block = KeyBlock("", first_line, [""])
    for index, line in enumerate(header):
        number, key = first_line + index, re.fullmatch(_KEY, line)
        if key and not key[1] and index not in quoted and not (prose and _is_prose(key[2], is_key)):
            block = KeyBlock(key[2].lower() if key[2].lower() == _PROSE_KEY else key[2], number, [key[3]])
            prose = block if block.key == _PROSE_KEY else prose
            found.blocks.append(block)
            continue
        if line.startswith("#") and index not in quoted:
            block.lines.append("")
            continue
        if not key and (marked := re.fullmatch(_MARKED_UP, line)) and is_key(marked[1]):
            found.doubtful.append(KeyBlock(marked[1], number, [marked[2]]))
        if key and is_key(key[2]) and not _inside_block_scalar(block, len(key[1])):
            found.doubtful.append(KeyBlock(key[2], number, [key[3], *_continuation(header, index, len(key[1]))]))
            if key[1] and block is not prose and _is_plain(block.lines[0]):
                continue  # a key indented by mistake is no part of the value above it
        if line[:1].strip() and (block is prose or not _continues_list(block, line)):
            block = prose or KeyBlock("", number, [""])
            if not found.repairs and not block.lines[0].startswith(('"', "'")):
                found.repairs.append(HeaderRepair(number, "this line of text is not indented", _QUOTE_IT))
        block.lines.append(line)


def _is_prose(key: str, is_key: KeyTest) -> bool:
    """Whether a word before a colon more likely continues the description than starts a field."""
    if key in _HEADINGS or key.lower() in _SPEAKERS:
        return True
    return not is_key(key) and (not key[0].islower() or " " in key)


def _quoted_lines(header: list[str]) -> Iterator[int]:
    """The lines that lie inside a closed `<example>`, or inside a quoted description of several lines."""
    opened = None
    for index, line in enumerate(header):
        if opened is not None and "</example>" in line and "<example>" not in line.partition("</example>")[0]:
            yield from range(opened + 1, index + 1)
        if "example>" in line:
            opened = index if line.rfind("<example>") > line.rfind("</example>") else None
    start = next((index for index, line in enumerate(header) if line.startswith(f"{_PROSE_KEY}:")), len(header))
    if quotation := re.match(_QUOTED, "\n".join(header[start:]).partition(":")[2].lstrip(" \t")):
        yield from range(start + 1, start + 1 + quotation[0].count("\n"))


def _continues_list(block: KeyBlock, line: str) -> bool:
    """Whether a line that is not indented still belongs to a list."""
    last = next((row for row in reversed(block.lines) if row), "")
    if line[0] in "-*]}" or last.endswith(("[", "{", ",")):
        return True
    return bool(re.search(_LIMITING, block.key) and re.fullmatch(_BARE_NAMES, line))


def _is_plain(first: str) -> bool:
    return first[:1] not in ("", "{", "|", ">", "&")


def _inside_block_scalar(block: KeyBlock, indent: int) -> bool:
    if not indent or not re.fullmatch(_BLOCK_SCALAR, block.lines[0]):
        return False
    return indent >= next((_indent(line) for line in block.lines[1:] if line), 0)


def _continuation(header: list[str], index: int, indent: int) -> Iterator[str]:
    for line in header[index + 1 :]:
        if re.fullmatch(_KEY, line) or (_indent(line) <= indent and not line.lstrip().startswith(("-", "]"))):
            return
        yield line


def _unquoted_values(blocks: list[KeyBlock]) -> Iterator[HeaderRepair]:
    for block in blocks:
        text = "\n".join(block.lines).strip()
        is_plain = (
            block.lines[0] and not re.fullmatch(_QUOTED, text) and not re.fullmatch(_BLOCK_SCALAR, block.lines[0])
        )
        if is_plain and re.search(_NOT_PLAIN, text if block.key == _PROSE_KEY else text[:1].strip("[{")):
            yield HeaderRepair(block.line, f"the value of `{block.key}` needs quotes", _QUOTE_IT)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _dedent(lines: list[str]) -> list[str]:
    margin = min((_indent(line) for line in lines if line.strip()), default=0)
    return [line[margin:].rstrip() for line in lines]


def _block_scalar(lines: list[str], *, folded: bool) -> str:
    text = "\n".join(_dedent(lines)).strip()
    return _folded(text) if folded else text


def _folded(text: str) -> str:
    return "\n".join(" ".join(line.strip() for line in paragraph.split("\n")) for paragraph in text.split("\n\n"))


def _uncommented(line: str) -> str:
    quoted = re.search(_QUOTED, line) if "#" in line and len(line) < 1_000 else None
    return (
        line[: quoted.end(1)] if quoted and "#" not in line[: quoted.start()] else re.sub(_COMMENT, "", line)
    ).strip()


def _unquote(text: str) -> str:
    quoted = re.fullmatch(_QUOTED, text)
    if not quoted:
        return text if "<example>" in text else _folded(text)
    inner = _folded(quoted[1][1:-1])
    if text[0] == "'":
        return inner.replace("''", "'")
    if "\\" not in inner:
        return inner
    with suppress(DecodeError):
        return json.decode(quoted[1], type=str)
    with suppress(Malformed):  # else a backslash is meant as itself, as in a Windows path
        return str(_parse_yaml(quoted[1], 1).value)
    return inner


def _dash_list(rows: list[tuple[str, int]]) -> list[Node] | None:
    """A list of scalars, one to a line. None if the rows are anything else."""
    items = [(row[1:].strip(), number) for row, number in rows if row[:2] in ("- ", "-\t", "* ")]
    if len(items) < len(rows) or any(re.match(_NESTED, item) for item, _ in items):
        return None
    return [Node(_unquote(item), number) for item, number in items]


def _flow_list(rows: list[tuple[str, int]]) -> list[Node] | None:
    """A list of scalars in brackets. None if the rows are anything else."""
    if not (rows[0][0].startswith("[") and rows[-1][0].endswith("]")):
        return None
    items = []
    for index, (row, number) in enumerate(rows):
        if index == 0:
            row = row.removeprefix("[")
        if index == len(rows) - 1:
            row = row.removesuffix("]")
        inside, at = row.rstrip(), 0
        while at < len(inside):
            item = re.compile(_FLOW_ITEM).match(inside, at)
            if not item or re.match(_NESTED, item[1]):
                return None
            items.append(Node(_unquote(item[1].strip()), number))
            at = item.end()
    return items


def _parse_yaml(text: str, first_line: int) -> Node:
    """Real YAML, for the few values that are nested. Scalars stay text, and no tag is ever acted on."""
    import yaml  # slow to import, and most headers are flat

    check_length(text, first_line)
    visited = count(1)

    def convert(node: yaml.Node, depth: int) -> Node:
        """An alias is converted once for each use, so both limits apply to the expanded tree."""
        line = first_line + node.start_mark.line
        check_depth(depth, line)
        if next(visited) > MAX_VALUES:
            raise Malformed(f"the YAML expands past the limit of {MAX_VALUES:,} values", line, "use fewer aliases")
        if isinstance(node, yaml.ScalarNode):
            return Node(None if node.style is None and node.value in ("", "~", "null") else encodable(node.value), line)
        if isinstance(node, yaml.SequenceNode):
            return Node([convert(item, depth + 1) for item in node.value], line)
        return Node(_merged((convert(key, depth + 1), convert(value, depth + 1)) for key, value in node.value), line)

    class Loader(yaml.BaseLoader):
        def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
            """An anchor counts once its value has ended. So it may be defined again, and no value contains itself."""
            event, anchor = self.peek_event(), None  # type: ignore[no-untyped-call]
            if not isinstance(event, yaml.AliasEvent):
                anchor, event.anchor = event.anchor, None
            node = super().compose_node(parent, index)
            if anchor:
                self.anchors[anchor] = node
            return node

    try:
        document = yaml.compose(text, Loader)
    except RecursionError:
        raise too_deep(first_line) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "a bad character"
        remedy = "put it in quotes" if "undefined alias" in problem else "check the indentation and the quotes"
        line = first_line + (mark.line if mark else 0)
        raise Malformed(f"not valid YAML: {problem.removeprefix('but ')}", line, remedy) from None
    return convert(document, 0) if document else Node(None, first_line)


def _merged(pairs: Iterable[tuple[Node, Node]]) -> tuple[tuple[str, Node], ...]:
    """A table's entries, with each `<<` merge key replaced by the entries that the table does not have itself."""
    given = [(str(key.value), Node(value.value, key.line)) for key, value in pairs]
    own, entries = dict(given), []
    for key, value in given:
        inherited = (pair for table in value.items for pair in table.entries if pair[0] not in own)
        entries += list(inherited) if key == "<<" else [(key, value)]
    return tuple(entries)
