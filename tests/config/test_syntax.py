import json
import os
import random
import tomllib

import pytest
import yaml

from tests.support.config import load, only, reported, texts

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


def load_each(project, suffix, contents):
    """Load each content as a settings file, all at once. Gives the configuration, and each file's syntax error."""
    names = [f"{number}.{suffix}" for number in range(len(contents))]
    for name, content in zip(names, contents, strict=True):
        project.write(name, content.encode())
    config = load(project, settings_files=names)
    errors = {found.source.file: found for found in config.diagnostics if found.message.startswith("not valid")}
    return config, [errors.get(name) for name in names]


def holding(name, text):
    """A settings file with this JSON as a value of `model.extra_body`, which takes anything."""
    return f'{{"model": {{"extra_body": {{"{name}": [{text}]}}}}}}'


def test_json_with_comments_and_trailing_commas_reads_as_clean_json(project):
    rng = random.Random(1)
    values = [random_value(rng) for _ in range(ROUNDS)]
    config, _ = load_each(project, "json", [holding("v", ",".join(loose_json(rng, value) for value in values))])
    assert config.model.extra_body["v"] == values


def test_damaged_json_is_refused_with_a_line_or_read_as_the_standard_library_reads_it(project):
    rng = random.Random(2)
    clean = (json.dumps({"a": random_value(rng)}, indent=1, ensure_ascii=False) for _ in range(ROUNDS * 3))
    contents = [holding(number, mutated(rng, text)) for number, text in enumerate(clean)]
    config, errors = load_each(project, "json", contents)
    for number, (text, error) in enumerate(zip(contents, errors, strict=True)):
        try:
            expected = json.loads(text)["model"]["extra_body"][str(number)]
        except ValueError:
            assert error is None or 1 <= error.source.line <= text.count("\n") + 1, text
        else:
            assert (error, config.model.extra_body[str(number)]) == (None, expected), text
    assert ROUNDS < sum(map(bool, errors)) < len(errors)


def test_json_values_know_their_lines(project):
    project.write(".mcp.json", '/* one\n two */ {\n"a": 1}')
    project.write(".claude/settings.json", '/* one\n two */ {\n"a":\n 1, "disallowedTools": [\n"X", // y\n\n "Z"]}')
    config = load(project)
    lines = {found.level: found.source.line for found in config.diagnostics}
    assert [lines["warning"], lines["note"], *(rule.source.line for rule in config.policy.deny)] == [2, 3, 5, 7]


TOML = """\
# [not.a.table]
agents.a.prompt = \"""
[neither] # nor this
x = "1\"\"\"""
"quoted.key" = 'a#b'
[[hooks.PreToolUse]]
command = "7"
[[hooks.PreToolUse]]
timeout = "9s"
[[hooks.PreToolUse.hooks]]
command = "11"
[ mcp . 'sub' ]
disabled_tools = [ {},  # ]
  {}, [
  {}]]
when = 1979-05-27 07:32:00.5
oauth.dotted = 17
[agents.b]
hooks.PostToolUse = [ "19", {hooks = [
  "20"]}, {a.b = [
  ], command = "21"},
]
"""


def test_toml_values_know_their_lines(project):
    project.write("capgraph.toml", TOML)
    config = load(project)
    hooks = (*config.hooks, *config.agents["b"].hooks)
    assert [(int(hook.command), hook.source.line) for hook in hooks] == [(line, line) for line in (7, 11, 19, 20, 21)]

    def lines(word):
        return sorted(found.source.line for found in config.diagnostics if word in found.message)

    words = ("quoted.key", "timeout", "disabled_tools", "when", "dotted")
    assert list(map(lines, words)) == [[5], [9], [13, 14, 15], [16], [17]]


def test_damaged_toml_is_refused_exactly_when_tomllib_refuses_it(project):
    rng = random.Random(3)
    contents = [f"model.extra_body.{number} = 1\n{mutated(rng, TOML)}" for number in range(ROUNDS)]
    config, errors = load_each(project, "toml", contents)
    for number, (text, error) in enumerate(zip(contents, errors, strict=True)):
        try:
            tomllib.loads(text)
        except ValueError:
            assert "not valid TOML" in error.message
        else:
            assert error is None and str(number) in config.model.extra_body


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".claude/settings.json", "[" * 500_000),
        (".claude/settings.json", '{"a":' * 500_000),
        ("capgraph.toml", "a = " + "[" * 500_000),
        ("capgraph.toml", "a." * 500_000 + "a = 1"),
        ("capgraph.toml", "a = " + "{b = " * 500_000),
        (".claude/agents/a.md", "---\nhooks: " + "[" * 500 + "\n---"),
        (
            ".claude/agents/a.md",
            "---\nhooks:\n a0: &a0 [x]\n"
            + "".join(f" a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
            + "---",
        ),
    ],
    ids=range(7),
)
def test_nesting_and_aliases_stop_at_a_named_limit(project, name, text):
    project.write(name, text)
    assert any("limit of" in found.message for found in load(project).diagnostics)


def test_frontmatter_that_is_valid_yaml_reads_as_the_same_values_in_toml_do(project):
    rng = random.Random(4)
    words = ["Read", "Bash(git diff:*)", "Bash(a, b)", "mcp__a__*", "*", "it's", "a #b", "x: y", "中文", 'say "so"']
    written, toml = {}, ""
    for number in range(ROUNDS // 2):
        fields = {
            "name": f"{rng.choice(words)} {number}",
            "description": " ".join(rng.choices([*words, "tools: Bash"], k=rng.randrange(1, 30))),
            "tools": rng.choice([rng.choices(words, k=rng.randrange(4)), ", ".join(rng.choices(words, k=9))]),
            "hooks": {"PreToolUse": [{"matcher": rng.choice(words), "command": "x"}]},
        }
        style = {
            "default_flow_style": rng.choice([None, False, True]),
            "default_style": rng.choice([None, None, '"', "'"]),
        }
        text = yaml.safe_dump(fields, width=rng.choice([30, 200]), allow_unicode=rng.random() < 0.7, **style)
        project.write(f".claude/agents/{number}.md", f"---\n{text}---\nbody".encode())
        written[str(number)] = fields, text
        toml += f"agents.{number}.tools = {json.dumps(fields['tools'])}\n"
    project.write("capgraph.toml", toml)
    config = load(project)
    for number, (fields, text) in written.items():
        agent = config.agents[fields["name"]]
        assert (agent.description, agent.prompt) == (fields["description"], "body"), text
        assert [hook.matcher for hook in agent.hooks] == [fields["hooks"]["PreToolUse"][0]["matcher"]], text
        assert texts(agent.tools) == texts(config.agents[number].tools), text
    assert not [found for found in reported(config, "warning") if "not valid YAML" in found]


def test_a_yaml_anchor_may_be_defined_again(project):
    project.write(".claude/agents/a.md", "---\nx: &a [Bash]\ny: &a [Read]\ntools: *a\n---\n")
    assert texts(load(project).agents["a"].tools) == ["Read"]


@pytest.mark.parametrize(
    ("header", "line", "said"),
    [
        ("tools: &a [Read, *a]", 2, "found undefined alias 'a'"),
        ("b: &b\n  <<: *b\n<<: *b", 3, "found undefined alias 'b'"),
        ("{tools: Read}\n--- {tools: Bash}", 3, "YAML: found another document"),
    ],
)
def test_yaml_that_is_not_one_finite_value_is_refused_for_that_reason(project, header, line, said):
    project.write(".claude/agents/a.md", f"---\n{header}\n---\n".encode())
    config = load(project)
    assert [found.source.line for found in config.diagnostics if said in found.message] == [line]
    assert config.agents["a"].tools == ()


def test_damaged_frontmatter_is_read_or_refused(project):
    rng = random.Random(5)
    hooks = 'hooks:\n  A:\n  - b: &x "c"\n    d: *x'
    for number in range(ROUNDS * 2):
        text = f"---\nname: a{number}\ndescription: |\n  x\ntools: [Read, 'Grep']\n{hooks}\n---\nbody"
        project.write(f".claude/agents/{number}.md", mutated(rng, text).encode())
    config = load(project).require_sound()
    assert all(found.source.line and found.remedy for found in config.diagnostics)
    assert sum(texts(agent.tools) == ["Read", "Grep"] for agent in config.agents.values()) > ROUNDS / 2


@pytest.mark.parametrize(
    ("key", "meant"),
    [("permissions.denny", "permissions.deny"), ("permissions.dney", "permissions.deny"),
     ("permissions.DENNY_", "permissions.deny"), ("permisions", "permissions"), ("premision", None),
     ("premisions", "permissions"), ("permissions.dev", None), ("version", None)],
)  # fmt: skip
def test_near_misses(project, key, meant):
    project.write("capgraph.toml", f"{key} = 1")
    said = only(load(project), "error" if meant else "warning")
    assert f"did you mean `{meant}`?" in said if meant else "did you mean" not in said
