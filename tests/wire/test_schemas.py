import copy
import json
import os
import random

import jsonschema_rs
import pytest

from capgraph.wire.schemas import Unfit, basic_schema, fit_schema
from tests.support.model_rules import check_openai_schema, check_schema

STRING = {"type": "string"}


def fitted(schema):
    before = copy.deepcopy(schema)
    result = fit_schema(schema)
    assert schema == before
    check_schema(json.dumps(result))
    assert fit_schema(result) is result
    return result


def with_field(schema):
    return {"type": "object", "properties": {"a": schema}}


def nested(levels):
    schema = STRING
    for _ in range(levels - 1):
        schema = with_field(schema)
    return schema


def test_a_sound_schema_is_left_alone():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"type": {"anyOf": [STRING, {"type": "null"}], "default": {"$ref": "data"}}, "b": True},
        "type": "object",
        "x-vendor": {"required": True},
    }
    assert fit_schema(schema) is schema


def test_a_recursive_reference_is_not_expanded():
    tag = {"type": "object", "properties": {"tags": {"type": "array", "items": {"$ref": "#/$defs/Tag"}}}}
    schema = {**with_field({"$ref": "#/$defs/Tag"}), "$defs": {"Tag": tag}}
    assert fitted(schema) is schema


def test_a_root_union_becomes_an_object_that_says_what_it_needs():
    schema = fitted({"anyOf": [{"required": ["id"]}, {"required": ["slug"]}]})
    assert schema == {"type": "object", "properties": {}, "description": "Give one of: id; slug."}


def test_the_branches_of_a_root_union_keep_their_properties():
    cat = {"properties": {"kind": {"const": "cat"}, "lives": {"type": "integer"}}, "required": ["kind", "lives"]}
    dog = {"properties": {"kind": {"const": "dog"}}, "required": ["kind"]}
    schema = fitted({"oneOf": [{"$ref": "#/$defs/Cat"}, dog], "$defs": {"Cat": cat}})
    assert schema["properties"] == {
        "kind": {"anyOf": [{"const": "cat"}, {"const": "dog"}]},
        "lives": {"type": "integer"},
    }
    assert schema["required"] == ["kind"]


def test_a_root_of_references_that_double_at_each_level_is_quick():
    levels = {f"L{n}": {"allOf": [{"$ref": f"#/$defs/L{n + 1}"}] * 2} for n in range(28)}
    levels["L28"] = {**with_field(STRING), "allOf": [{"$ref": "#"}]}
    assert fitted({"$ref": "#/$defs/L0", "$defs": levels})["properties"] == {"a": STRING}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": "int"}, {"type": "integer"}),
        ({"type": ["String", "None", "str"]}, {"type": ["string", "null"]}),
        ({"type": "any", "description": None}, {}),
        ("string", STRING),
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"items": [STRING], "additionalItems": False}, {"items": False, "prefixItems": [STRING]}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"type": "string", "required": True, "maxLength": "9"}, STRING),
        ({"$ref": "https://example.com/a.json", "title": "A"}, {"title": "A"}),
        ({"$ref": "#/$defs/Missing"}, {}),
    ],
)
def test_common_faults_are_mended(given, expected):
    assert fitted(with_field(given)) == with_field(expected)


def test_a_property_name_that_a_provider_refuses_keeps_its_meaning():
    schema = fitted({"type": "object", "properties": {"$filter[x]": STRING}, "additionalProperties": False})
    assert jsonschema_rs.is_valid(schema, {"$filter[x]": "a"})
    assert not jsonschema_rs.is_valid(schema, {"$filter[x]": 1})
    assert not jsonschema_rs.is_valid(schema, {"$filterx": "a"})


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (list, "not a JSON object"),
        (lambda: STRING, "of type string"),
        (lambda: with_field({"description": "x" * (1 << 20)}), "1 MB"),
        (lambda: nested(65), "64 levels"),
        (lambda: nested(5000), "64 levels"),
        (lambda: with_field({"title": "\ud800"}), "not valid JSON"),
    ],
)
def test_what_cannot_be_fitted_has_a_reason(schema, reason):
    with pytest.raises(Unfit, match=reason):
        fit_schema(schema())


def test_a_root_of_unions_that_double_at_each_level_is_refused():
    def level(n):
        return [{"$ref": f"#/$defs/{side}{n}"} for side in "AB"]

    defs = {f"{side}{n}": {"anyOf": level(n + 1)[::step]} for n in range(30) for side, step in (("A", 1), ("B", -1))}
    defs |= {f"{side}30": {"properties": {f"p{n}": {"const": side} for n in range(300)}} for side in "AB"}
    with pytest.raises(Unfit, match="1 MB"):
        fit_schema({"anyOf": level(0), "$defs": defs})


def test_the_deepest_schema_allowed_is_taken():
    assert fit_schema(nested(64)) == nested(64)


KEYS = ["type", "properties", "required", "items", "anyOf", "oneOf", "allOf", "not", "$ref", "$defs", "enum", "minimum"]
KEYS += ["exclusiveMinimum", "multipleOf", "additionalProperties", "dependencies", "prefixItems", "patternProperties"]
KEYS += ["description", "minItems", "$id", "a", "$b"]
ATOMS = ["object", "array", "x", "#", "#/$defs/a", "#/anyOf/0", "#/properties/a", None, True, False, -1, 2, 0.5]


def junk(rng, depth):
    roll = rng.random()
    if depth == 0 or roll < 0.3:
        return rng.choice(ATOMS)
    if roll < 0.5:
        return [junk(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {rng.choice(KEYS): junk(rng, depth - 1) for _ in range(rng.randrange(6))}


def test_any_json_is_fitted_or_refused():
    rng, taken = random.Random(1), 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 12)) * 150):
        try:
            taken += bool(fitted(junk(rng, 4)))
        except Unfit:
            continue
    assert taken > 100


def random_schema(rng, depth=0):
    values = [
        None,
        True,
        1,
        "string",
        "array",
        "object",
        "#",
        "#/$defs/a",
        "#/default",
        "(?=a)",
        [],
        [1, "a", None],
        {},
    ]
    if depth > 3 or rng.random() < 0.1:
        return rng.choice(values)
    shapes = {
        "properties patternProperties": lambda: {name: random_schema(rng, depth + 1) for name in ("a", "(?!b)")},
        "anyOf oneOf allOf prefixItems": lambda: [random_schema(rng, depth + 1) for _ in range(2)],
        "items default": lambda: random_schema(rng, depth + 1),
        "type $ref enum const required description pattern": lambda: rng.choice(values),
    }
    keywords = [(keyword, make) for names, make in shapes.items() for keyword in names.split()]
    return {keyword: make() for keyword, make in rng.sample(keywords, rng.randint(0, 4))}


def test_any_schema_is_made_portable_and_basic():
    for rng in map(random.Random, range(500)):
        given = with_field(random_schema(rng)) | {"$defs": {"a": random_schema(rng)}, "default": random_schema(rng)}
        portable = fit_schema(given, portable=True)
        for schema, is_gemini in ((portable, False), (basic_schema(portable), True)):
            check_schema(json.dumps(schema))
            check_openai_schema(json.dumps(schema), is_gemini)


def test_references_expand_only_so_far_in_a_basic_schema():
    definitions = {
        str(n): {"description": "x" * 10_000, "properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "abcd"}}
        for n in range(50)
    }
    schema = fit_schema(with_field({"$ref": "#/$defs/0"}) | {"$defs": definitions})
    assert 10_000 < len(json.dumps(basic_schema(schema))) < 200_000
