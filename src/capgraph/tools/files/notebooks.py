"""Jupyter notebooks: NotebookEdit, and the cells as Read shows them."""

import json
import os
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from capgraph.core.encoding import Encoding, decode, encoding_of
from capgraph.core.json_values import as_dict, as_list
from capgraph.core.messages import Content, Text
from capgraph.core.ports import ToolError
from capgraph.core.text import encodable
from capgraph.core.tools import Json
from capgraph.tools.files.changes import FileChanger, NewContent, saved_like
from capgraph.wire.images import as_image

_MAX_OUTPUT = 4_000


class NotebookEdit(FileChanger):
    field = "notebook_path"

    def change(self, arguments: Json, before: bytes | None) -> NewContent:
        if before is None:
            raise ToolError(f"{arguments['notebook_path']} does not exist.")
        notebook = parse(before)
        cells, wanted = notebook["cells"], arguments.get("cell_id")
        match arguments.get("edit_mode", "replace"):
            case "insert":
                index = _position(cells, wanted) + 1 if wanted else 0
                cells.insert(index, _filled(_blank(notebook), arguments))
                summary = f"inserted cell {cell_id(cells[index], index)}."
            case "delete":
                del cells[_position(cells, wanted)]
                summary = f"deleted cell {wanted}."
            case _:
                index = _position(cells, wanted)
                cells[index] = _filled(cells[index], arguments)
                summary = f"replaced cell {wanted}."
        return NewContent(_serialised(notebook, like=before), summary)


def _position(cells: list[Json], wanted: str | None) -> int:
    ids = [cell_id(cell, index) for index, cell in enumerate(cells)]
    for names in (ids, [f"cell-{index}" for index in range(len(cells))]):
        if wanted in names:
            return names.index(wanted)
    problem = f"There is no cell {wanted}" if wanted else "Give a cell_id"
    raise ToolError(f"{problem}. The cells are: {', '.join(ids[:100]) or 'none'}.")


def _blank(notebook: Json) -> Json:
    minor = notebook.get("nbformat_minor")
    has_ids = isinstance(minor, int) and minor >= 5
    return {"cell_type": "code", "metadata": {}} | ({"id": os.urandom(4).hex()} if has_ids else {})


def _filled(cell: Json, arguments: Json) -> Json:
    """The cell with its new source, and exactly the fields that its type may have, in Jupyter's order."""
    kind = arguments.get("cell_type", cell.get("cell_type"))
    dropped = ("attachments",) if kind == "code" else ("outputs", "execution_count")
    cell = cell | {"outputs": [], "execution_count": None, "cell_type": kind}
    cell["source"] = arguments["new_source"].splitlines(keepends=True)
    return {key: cell[key] for key in sorted(cell) if key not in dropped}


def _serialised(notebook: Json, *, like: bytes) -> bytes:
    """Laid out as the file was, so that version control shows only the cell."""
    encoding = encoding_of(like) or Encoding()
    old = encoding.decode(like)
    indent = re.match(r"\s*\{\r?\n([ \t]*)", old)
    escaped = old.isascii() and re.search(r"(?<!\\)\\u(?!00[01])", old) is not None
    text = json.dumps(notebook, indent=indent[1] if indent else None, ensure_ascii=escaped)
    if old.endswith("\n"):
        text += "\n"
    return saved_like(text, like, encoding)


def parse(data: bytes) -> Json:
    try:
        notebook = json.loads(decode(data))
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The notebook is not valid JSON: {error}") from None
    cells = as_dict(notebook).get("cells")
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise ToolError("This is not a notebook of format 4: it has no list of cells.")
    return dict(notebook)


def cell_id(cell: Json, index: int) -> str:
    """Cells before format 4.5 have no id, and go by position."""
    return str(cell.get("id") or f"cell-{index}")


def render(cell: Json, index: int) -> Iterator[Content]:
    yield Text(f"[{cell.get('cell_type')} cell, id {cell_id(cell, index)}]\n{_joined(cell.get('source'))}")
    for output in as_list(cell.get("outputs")):
        yield from _output(as_dict(output))


def _output(output: Json) -> Iterator[Content]:
    data = as_dict(output.get("data"))
    text = _joined(output.get("text") or data.get("text/plain")) or _joined(output.get("traceback"), "\n")
    if not text and "ename" in output:
        text = f"{output['ename']}: {output.get('evalue')}"
    if text := re.sub(r"\x1b\[[0-9;]*m", "", text):
        cut = "\n[output cut]" if len(text) > _MAX_OUTPUT else ""
        yield Text(f"[output]\n{text[:_MAX_OUTPUT]}{cut}")
    with suppress(ValueError, ToolError):
        if image := as_image(b64decode(_joined(data.get("image/png") or data.get("image/jpeg")))):
            yield image


def _joined(value: Any, separator: str = "") -> str:
    text = separator.join(map(str, value)) if isinstance(value, list) else str(value or "")
    return encodable(text)
