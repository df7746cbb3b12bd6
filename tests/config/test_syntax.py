import json
import os
import random
import tomllib

import pytest
import yaml

from capgraph.config.agents import is_agent_key
from capgraph.config.spelling import near_miss
from capgraph.config.syntax.frontmatter import parse_frontmatter
from capgraph.config.syntax.jsonc import parse_json
from capgraph.config.syntax.nodes import Malformed
from capgraph.config.syntax.toml import parse_toml
from capgraph.config.syntax.yaml import parse_yaml

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
WORDS = ["", "a b", "//", "/*", "*/", '"', "\\", "\n", "中文", "😀", ",]", "#", "x: y", "'", "[a]", "a.b", "="]


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 4 else 3)
    if kind == 3:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return {rng.choice(WORDS): random_value(rng, depth + 1) for _ in range(rng.randrange(4))}
    return [rng.choice(WORDS) + rng.choice(WORDS), rng.choice([True, False, None]), rng.choice([0, -7, 1.5e9])][kind]


def loose_json(rng, value):
    def gap():
        return rng.choice(["", " ", "\n", "\t", '// "note", ]\n', "/* { \n */"])

    if isinstance(value, dict):
        parts, ends = [f"{json.dumps(key)}{gap()}:{loose_json(rng, item)}" for key, item in value.items()], "{}"
    elif isinstance(value, list):
        parts, ends = [loose_json(rng, item) for item in value], "[]"
    else:
        return gap() + json.dumps(value, ensure_ascii=rng.random() < 0.5) + gap()
    return ends[0] + gap() + f",{gap()}".join(parts) + rng.choice(["", ","] if parts else [""]) + gap() + ends[1]


def mutated(rng, text):
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice([*"\"'\\{}[],:\n\t -#*&!|>=.", "", "---\n"]) + text[at + rng.randrange(3) :]
    return text


def test_json_with_comments_and_trailing_commas_reads_as_clean_json():
    rng = random.Random(1)
    for _ in range(ROUNDS):
        value = random_value(rng)
        assert parse_json(loose_json(rng, value)).plain() == value


def test_damaged_json_is_refused_with_a_line_or_read_as_the_standard_library_reads_it():
    rng = random.Random(2)
    for _ in range(ROUNDS * 3):
        text = mutated(rng, json.dumps({"a": random_value(rng)}, indent=1, ensure_ascii=False))
        try:
            expected = json.loads(text)
        except ValueError:
            expected = ...
        try:
            found = parse_json(text).plain()
        except Malformed as fault:
            assert expected is ... and 1 <= fault.line <= text.count("\n") + 1, text
        else:
            assert expected in (..., found), text


def test_json_values_know_their_lines():
    table = parse_json('/* one\n two */ {\n"a":\n [\n"x", // y\n\n "z"]}')
    assert [table.line, table.get("a").line, *(item.line for item in table.get("a").items)] == [2, 3, 5, 7]


TOML = '''\
# [not.a.table]
text = """
[neither] # nor this
x = "1"""""
"quoted.key" = 'a#b'
[[hooks.Pre]]
n = 7
[[hooks.Pre]]
n = 9
[[hooks.Pre.inner]]
n = 11
[ table . 'sub' ]
list = [ 13,  # ]
  14, [
  15], {n = 15, m.k = [
  16]},
]
when = 1979-05-27 07:32:00.5
after.dotted = 19
'''


def test_toml_values_know_their_lines():
    def numbers(node):
        children = [child for _, child in node.entries] if node.is_table else node.value
        if isinstance(children, list):
            return [pair for child in children for pair in numbers(child)]
        return [(node.value, node.line)] if isinstance(node.value, int) else []

    table = parse_toml(TOML)
    assert numbers(table) == [(line, line) for line in (7, 9, 11, 13, 14, 15, 15, 16, 19)]
    assert table.get("quoted.key").line == 5


def test_damaged_toml_is_refused_exactly_when_tomllib_refuses_it():
    rng = random.Random(3)
    for _ in range(ROUNDS):
        text = mutated(rng, TOML)
        try:
            keys = list(tomllib.loads(text))
        except ValueError:
            with pytest.raises(Malformed, match="not valid TOML"):
                parse_toml(text)
        else:
            assert [key for key, _ in parse_toml(text).entries] == keys


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_json, "[" * 500_000),
        (parse_json, '{"a":' * 500_000),
        (parse_toml, "a = " + "[" * 500_000),
        (parse_toml, "a." * 500_000 + "a = 1"),
        (parse_toml, "a = " + "{b = " * 500_000),
        (lambda text: parse_yaml(text, 1), "a: " + "[" * 500),
        (
            lambda text: parse_yaml(text, 1),
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        ),
    ],
    ids=range(7),
)
def test_nesting_and_aliases_stop_at_a_named_limit(parse, text):
    with pytest.raises(Malformed, match="limit of"):
        parse(text)


def test_frontmatter_that_is_valid_yaml_reads_as_yaml_reads_it():
    rng = random.Random(4)
    words = ["Read", "Bash(git diff:*)", "Bash(a, b)", "mcp__a__*", "*", "it's", "a #b", "x: y", "中文", 'say "so"']
    for _ in range(ROUNDS // 2):
        fields = {
            "name": rng.choice(words),
            "description": " ".join(rng.choices([*words, "tools: Bash"], k=rng.randrange(1, 30))),
            "tools": rng.choice([rng.choices(words, k=rng.randrange(4)), ", ".join(rng.choices(words, k=9))]),
            "hooks": {"PreToolUse": [{"matcher": rng.choice(words)}]},
        }
        style = {
            "default_flow_style": rng.choice([None, False, True]),
            "default_style": rng.choice([None, None, '"', "'"]),
        }
        text = yaml.safe_dump(fields, width=rng.choice([30, 200]), allow_unicode=rng.random() < 0.7, **style)
        header = parse_frontmatter(f"---\n{text}---\nbody", is_agent_key)
        assert {block.key: block.read().plain() for block in header.blocks} == fields, text
        assert (header.body, header.repairs) == ("body", []), text


def test_damaged_frontmatter_is_read_or_refused():
    rng = random.Random(5)
    text = (
        "---\nname: a\ndescription: |\n  x\ntools: [Read, 'Grep']\nhooks:\n  A:\n  - b: &x \"c\"\n    d: *x\n---\nbody"
    )
    read = 0
    for _ in range(ROUNDS * 2):
        try:
            header = parse_frontmatter(mutated(rng, text), is_agent_key)
            read += len([block.read() for block in (*header.blocks, *header.doubtful)] if header else [])
        except Malformed as fault:
            assert fault.line and fault.remedy
    assert read > ROUNDS


@pytest.mark.parametrize(
    ("word", "meant"),
    [("denny", "deny"), ("dney", "deny"), ("DENY_", "deny"), ("permisions", "permissions"), ("premision", None),
     ("premisions", "permissions"), ("dev", None), ("version", None)],
)  # fmt: skip
def test_near_misses(word, meant):
    assert near_miss(word, ["deny", "permissions"]) == meant
