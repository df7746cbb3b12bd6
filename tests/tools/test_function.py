import asyncio
import datetime
import enum
import functools
import inspect
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jsonschema_rs
import msgspec
import pydantic
import pytest

from capgraph import tool
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.messages import Image, Text, ToolResult
from capgraph.core.ports import ToolError
from tests.support.bench import PNG


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclass
class Point:
    x: int
    y: int = 0


class Filter(TypedDict):
    word: str
    exact: NotRequired[bool]


class Tree(msgspec.Struct):
    children: "list[Tree]"


class Order(pydantic.BaseModel):
    size: Size
    count: int = pydantic.Field(gt=0)
    parts: "list[Order]" = []


def taking(annotation):
    def function(value):
        function.got = value

    function.__annotations__ = {"value": annotation}
    return function


@pytest.mark.parametrize(
    ("annotation", "given", "received", "wrong"),
    [
        (int, 2.0, 2, "2"),
        (str | None, None, None, 1),
        (int | str, "1", "1", []),
        (Literal["a", "b"], "a", "a", "c"),
        (Size, "l", Size.LARGE, "LARGE"),
        ("list[Point]", [{"x": 1}], [Point(1)], [{"y": 1}]),
        (dict[int, Any], {"1": []}, {1: []}, []),
        (tuple[int, str], [1, "a"], (1, "a"), [1]),
        (Filter, {"word": "w"}, {"word": "w"}, {}),
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])]), {"children": [1]}),
        (Order | None, {"size": "s", "count": 1}, Order(size=Size.SMALL, count=1), {"size": "s", "count": 0}),
        (list[Order], [{"size": "s", "count": 1}], [Order(size=Size.SMALL, count=1)], [{"size": "x", "count": 1}]),
        (Order | Point, {"x": 1}, Point(1), {"y": 1}),
        (Annotated[list[Order], pydantic.Field(max_length=0)], [], [], [{"size": "s", "count": 1}]),
        (Path, "a/b", Path("a/b"), 1),
        (datetime.date, "2030-01-02", datetime.date(2030, 1, 2), 1),
        (Annotated[int, msgspec.Meta(le=3)], 3, 3, 4),
        (Annotated[int | None, pydantic.Field(le=3)], 3, 3, 4),
        (pydantic.HttpUrl, "http://localhost/", pydantic.HttpUrl("http://localhost/"), 1),
        (Annotated[int, pydantic.AfterValidator(lambda number: number + 1)], 1, 2, "1"),
        (Annotated[str, pydantic.StringConstraints(strip_whitespace=True)], " a ", "a", 1),
    ],
)
async def test_types_are_described_and_converted(bench, annotation, given, received, wrong):
    function = taking(annotation)
    made = tool(function)
    await bench.text(made, value=given)
    assert function.got == received and type(function.got) is type(received)
    assert not jsonschema_rs.is_valid(made.schema, {"value": wrong})


@pytest.mark.parametrize(
    "docstring",
    [
        "Find it.\n\nArgs:\n    value (int): The\n        number.\n\nMore.",
        "Find it.\n\n参数：\n    value（整数）：The number.\n\nMore.",
        "Find it.\n\nMore.\n\nParameters\n----------\nvalue : int\n    The\n    number.\n",
        "Find it.\n\n:param int value: The\n    number.\n:type value: int\n\nMore.",
    ],
)
def test_docstring_styles(docstring):
    function = taking(int)
    function.__doc__ = docstring
    spec = tool(function).info.spec
    assert spec.description == "Find it.\n\nMore."
    assert spec.input_schema["properties"] == {"value": {"type": "integer", "description": "The number."}}


@pytest.mark.spec("R45")
async def test_it_is_still_the_function_and_its_defaults_are_spelt_out(bench):
    @tool(read_only=True, defer=True, background=True)
    def ship(to: Annotated[str, "Where."], /, size: Size = Size.SMALL, *, n: int = pydantic.Field(2, description="N.")):
        """Send it."""
        return f"{to} {size.name} {n}"

    assert ship("Oslo", n=1) == "Oslo SMALL 1" and ship.__doc__ == "Send it."
    assert list(inspect.signature(ship).parameters) == ["to", "size", "n"]
    assert ship.normalise({"to": "Oslo"}, bench) == {"to": "Oslo", "size": "s", "n": 2}
    assert await bench.text(ship, to="Oslo") == "Oslo SMALL 2"
    assert [ship.schema["properties"][name]["description"] for name in ("to", "n")] == ["Where.", "N."]
    info = ship.info
    assert (info.access, info.should_defer, info.background, info.main_field) == ("reads", True, True, "to")
    assert ship.is_concurrent({}, ()) and not tool(taking(int)).is_concurrent({}, ())


@pytest.mark.parametrize(
    ("value", "text", "structured"),
    [
        (None, "Done.", None),
        (False, "false", None),
        ([Point(1), Path("p")], '[{"x":1,"y":0},"p"]', None),
        ({"世": Size.SMALL}, '{"世":"s"}', {"世": "s"}),
        (Order(size="s", count=1), '{"size":"s","count":1,"parts":[]}', {"size": "s", "count": 1, "parts": []}),
        (ToolResult.of("own"), "own", None),
    ],
)
async def test_results(bench, value, text, structured):
    assert await bench.call(tool(lambda: value, name="give")) == ToolResult((Text(text),), structured=structured)


async def test_images_and_results_with_no_json_form(bench):
    (image,) = (await bench.call(tool(lambda: PNG, name="draw"))).content
    assert isinstance(image, Image)
    assert (await bench.call(tool(lambda: ["see", image], name="draw"))).content == (Text("see"), image)
    assert "object has no JSON form" in await bench.error(tool(lambda: object(), name="odd"))


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (KeyError("k"), "KeyError: 'k'"),
        (ToolError("No."), "No."),
        (SystemExit(2), "SystemExit: 2"),
        (StopIteration(), "StopIteration"),
    ],
)
async def test_exceptions_become_error_results(bench, error, text):
    @tool
    def fail():
        raise error

    assert await bench.error(fail) == text


async def test_a_blocking_function_leaves_the_loop_free(bench):
    opened = threading.Event()

    @tool
    def wait():
        return opened.wait(30)

    @tool
    async def release():
        opened.set()

    assert await asyncio.gather(bench.text(wait), bench.text(release)) == ["true", "Done."]


async def test_string_annotations_may_name_local_types(bench):
    class Even(pydantic.BaseModel):
        number: Annotated[int, pydantic.AfterValidator(lambda number: int("odd") if number % 2 else number)]

    @tool
    def half(even: "Even", size: Size = Size.SMALL) -> "Unknown":  # noqa: F821
        return even.number // 2

    assert await bench.text(half, even={"number": 4}) == "2"
    error = await bench.error(half, even={"number": 3})
    assert error.startswith("Invalid even: number: Value error") and "\n" not in error


async def test_methods_and_partials(bench):
    class Shop:
        def price(self, item: str, currency: str):
            """The price."""
            return f"{item} {currency}"

    assert await bench.text(tool(Shop().price), item="tea", currency="NOK") == "tea NOK"
    fixed = tool(functools.partial(Shop().price, currency="EUR"), name="euros")
    assert list(fixed.schema["properties"]) == ["item"] and fixed.info.spec.description == "The price."
    assert await bench.text(fixed, item="tea") == "tea EUR"


async def test_a_plain_schema_with_a_handler(bench):
    schema = {"type": "object", "properties": {"a-b": {"type": "integer"}}}
    made = tool(lambda **arguments: arguments, name="echo", description="Echo.", schema=schema)
    schema["properties"].clear()
    assert await bench.text(made, **{"a-b": 1}) == '{"a-b":1}' and made.schema["properties"]


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (lambda: 1, {}, "'<lambda>' is not 1 to 64"),
        (lambda: 1, {"name": "x" * 65}, "is not 1 to 64"),
        (lambda: 1, {"name": "Bash"}, "reserved for a built-in"),
        (lambda: 1, {"name": "mcp__a__b"}, "reserved for the tools of MCP"),
        (lambda x: 1, {"name": "f"}, "parameter x cannot be described: it has no annotation"),
        (lambda self: 1, {"name": "f"}, "instance.method"),
        (lambda **x: 1, {"name": "f"}, "give schema="),
        (lambda: (yield), {"name": "f"}, "generator"),
        (lambda: 1, {"name": "f", "schema": {"type": "array"}}, '"type": "object"'),
        (taking(threading.Event), {}, "parameter value cannot be described: Event has no JSON form"),
        (taking("Absent"), {}, "'Absent' is not defined"),
    ],
)
def test_what_cannot_be_a_tool_is_explained(function, options, expected):
    with pytest.raises(CapgraphError, match=expected):
        tool(function, **options)


def test_misuse_is_a_type_error():
    with pytest.raises(TypeError, match="no option 'readonly'"):
        tool(readonly=True)(taking(int))
    with pytest.raises(TypeError, match="name="):
        tool("lookup")


def test_defining_tools_imports_nothing_heavy():
    script = """
import sys
from capgraph.tools.builtins import builtin_tools
from capgraph import tool
builtin_tools()
assert not {"asyncio", "difflib", "hashlib", "httpx2", "socket", "subprocess"} & set(sys.modules)
@tool
def add(a: int): ...
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
