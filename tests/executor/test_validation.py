"""No schema and no input can make validation run away."""

import pytest

NODE = {"$ref": "#/$defs/node"}
BRANCHES = [
    {"type": "object", "properties": {"args": {"type": "array", "items": NODE}, "op": {"const": op}}} for op in range(8)
]
TREE = {"$defs": {"node": {"anyOf": [*BRANCHES, {"type": "integer"}]}}, "properties": {"tree": NODE}}


def nested(depth, leaf):
    return {"op": 7, "args": [nested(depth - 1, leaf)]} if depth else leaf


@pytest.mark.parametrize("depth", [1, 6, 40])
async def test_a_recursive_union_is_judged_at_any_depth(bench, depth):
    bench.add("walk", schema=TREE)
    assert (await bench.call("walk", tree=nested(depth, 1))).result.text == "ok"
    assert "Invalid input for walk: " in (await bench.call("walk", tree=nested(depth, "x"))).result.text


async def test_large_input_and_backtracking_patterns_still_get_their_fault_named(bench):
    fields = {"ids": {"items": {"type": "integer"}}, "name": {"pattern": "^(?!x)"}}
    bench.add("put", schema={"properties": fields})
    assert (await bench.call("put", ids=[1] * 50_000, name="a")).result.text == "ok"
    assert "ids.50000: " in (await bench.call("put", ids=[1] * 50_000 + ["x"])).result.text
    assert "name: " in (await bench.call("put", name="x")).result.text


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"items": {"enum": [*range(20_000)]}}, ["x"] * 5_000),
        ({"items": {"required": [*map(str, range(5_000))]}}, [{}] * 2_000),
        ({"items": {"type": "string"}}, [1] * 300_000),
    ],
    ids=["enum", "required", "type"],
)
async def test_millions_of_faults_cost_no_more_than_the_first(bench, schema, value):
    bench.add("put", schema={"properties": {"rows": schema}})
    assert "Invalid input for put: rows.0: " in (await bench.call("put", rows=value)).result.text


async def test_a_check_that_would_never_end_is_refused(bench, monkeypatch):
    monkeypatch.setattr("capgraph.executor.validation.TIME_LIMIT", 0.3)
    schema = {"type": "object"}
    for _ in range(40):
        schema = {"anyOf": [schema, {"type": "object"}], "unevaluatedProperties": False}
    received = bench.add("spin", schema=schema)
    assert "takes too long" in (await bench.call("spin", a=1)).result.text
    assert not received


@pytest.mark.parametrize(
    ("more", "arguments", "fits"),
    [
        ({}, {"a": "x", "n": 1}, True),
        ({}, {"n": 1}, False),
        ({}, {"a": ""}, False),
        ({}, {"a": "x", "n": 0}, False),
        ({}, {"a": "x", "n": True}, False),
        ({"additionalProperties": False}, {"a": "x", "b": "y"}, False),
        ({"maxProperties": 1}, {"a": "x", "n": 1}, False),
        ({"properties": {"a": {"type": "string", "minLength": "1"}}}, {"a": "x"}, False),
    ],
)
async def test_plain_input_is_held_to_all_of_its_schema(bench, more, arguments, fits):
    fields = {"a": {"type": "string", "minLength": 1}, "n": {"type": "integer", "minimum": 1}}
    bench.add("plain", schema={"type": "object", "properties": fields, "required": ["a"]} | more)
    assert (await bench.call("plain", **arguments)).result.is_error is not fits


EITHER = [{"required": ["a"]}, {"required": ["b"]}]


@pytest.mark.parametrize(
    ("more", "arguments", "verdict"),
    [
        ({"oneOf": EITHER}, {"a": "x", "b": "y"}, "deny"),
        ({"maxProperties": 1}, {"a": "x", "b": "y"}, "deny"),
        ({"not": {"required": ["a"]}, "required": ["a"]}, {"a": "x"}, "deny"),
        ({"allOf": [{"properties": {"a": {"const": "y"}}}]}, {"a": "x"}, "deny"),
        ({"anyOf": [{"properties": {"a": {"const": "y"}}, "required": ["b"]}]}, {"a": "x"}, "deny"),
        ({}, {"inner": {}}, "deny"),
        ({"oneOf": EITHER}, {}, "allow"),
        ({"anyOf": [{"oneOf": EITHER}, {"type": "array"}]}, {"list": []}, "allow"),
        ({"dependentRequired": {"a": ["b"]}}, {"a": "x"}, "allow"),
        ({"minProperties": 2}, {"a": "x"}, "allow"),
        ({"required": ["b"], "title": "t"}, {"a": "x"}, "allow"),
    ],
)
async def test_check_overlooks_a_missing_field_and_no_other_fault(bench, more, arguments, verdict):
    fields = {"a": {"type": "string"}, "b": {"type": "string"}, "list": {"type": "array"}, "inner": {"required": ["a"]}}
    bench.add("plain", schema={"type": "object", "properties": fields} | more)
    async with bench.agent() as agent:
        assert agent.check("plain", arguments).verdict == verdict
        assert "Invalid input for plain" in (await agent.call("plain", arguments)).text
