"""Jupyter notebooks: parsing one, and showing its cells to a model."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from capgraph.core.messages import Content, Text
from capgraph.core.ports import ToolError
from capgraph.core.text import encodable
from capgraph.core.tools import Json
from capgraph.tools.images import as_image

_MAX_OUTPUT = 4_000


def parse(data: bytes) -> Json:
    import json

    try:
        notebook = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The notebook is not valid JSON: {error}") from None
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise ToolError("This is not a notebook of format 4: it has no list of cells.")
    return dict(notebook)


def cell_id(cell: Json, index: int) -> str:
    """Cells before format 4.5 have no id, and go by position."""
    return str(cell.get("id") or f"cell-{index}")


def render(cell: Json, index: int) -> Iterator[Content]:
    yield Text(f"[{cell.get('cell_type')} cell, id {cell_id(cell, index)}]\n{_joined(cell.get('source'))}")
    outputs = cell.get("outputs")
    for output in outputs if isinstance(outputs, list) else ():
        if isinstance(output, dict):
            yield from _output(output)


def _output(output: Json) -> Iterator[Content]:
    from base64 import b64decode

    data = output["data"] if isinstance(output.get("data"), dict) else {}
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
