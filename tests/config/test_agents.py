import os
import random

import pytest

from tests.support.config import load, only, reported, texts
from tests.support.project import Project

EXAMPLE = '<example>\nContext: a review\nuser: "check it"\nassistant: "I will"\n</example>\n'


def agent(project, header, *, whole=False):
    project.write(".claude/agents/a.md", (header if whole else f"---\nname: a\n{header}\n---\nDo it.\n").encode())
    config = load(project).require_sound()
    return config.agents["a"], config


def test_every_field(project):
    found, config = agent(
        project,
        "description: Reviews PR #12.\ntools: Read, Bash(git diff *)\ndisallowedTools:\n  - mcp__db\n  - Bash(rm *)\n"
        "permissionMode: plan\nreadOnly: yes\nmodel: haiku\nmaxTurns: 7\nbackground: true\ncolor: red\n"
        "requiredMcpServers: [git, time]\nmcpServers:\n  - git\n  - db: {command: db, args: [-p, 80]}\n"
        "hooks:\n  PreToolUse:\n    - matcher: Bash\n      hooks:\n        - command: ./guard",
    )
    assert config.diagnostics == ()
    assert (found.description, found.prompt, found.model, found.max_turns) == ("Reviews PR #12.", "Do it.", "haiku", 7)
    assert (texts(found.tools), texts(found.disallowed)) == (["Read", "Bash(git diff *)"], ["mcp__db", "Bash(rm *)"])
    assert (found.mode, found.read_only, found.background) == ("plan", True, True)
    assert (found.required_servers, found.shared_servers) == (("git", "time"), ("git",))
    assert (found.inline_servers[0].command, found.hooks[0].command) == (("db", "-p", "80"), "./guard")
    placed = (found.tools[0], found.disallowed[1], found.inline_servers[0], found.hooks[0])
    assert [found.tools_source.line, *(value.source.line for value in placed)] == [4, 4, 7, 17, 22]


def test_an_agent_in_toml(project):
    project.write(
        "capgraph.toml",
        '[agents.a]\ndescription = "A"\nprompt = "P"\ntools = []\ndisallowedTools = ["Bash"]\nread_only = true\n'
        '[agents.a.mcp_servers.db]\ncommand = "db"\n',
    )
    found = load(project).agents["a"]
    assert (found.prompt, found.tools, texts(found.disallowed), found.read_only) == ("P", (), ["Bash"], True)
    assert (str(found.tools_source), str(found.inline_servers[0].source)) == ("capgraph.toml:4", "capgraph.toml:7")


@pytest.mark.spec("R16")
@pytest.mark.parametrize(
    ("header", "tools"),
    [
        *((header, None) for header in ("", "tools: *", 'tools: "*"', "tools: [*]", "tools:\n  - '*'")),
        *((f"tools:{value}", []) for value in ("", " []", " none", " ''", " null", " ~", " # later")),
        *(
            (header, ["Read", "Grep"])
            for header in (
                "tools: Read, Grep,",
                "tools: Read Grep",
                "tools:Read,Grep",
                "tools:\nRead\nGrep",
                "\u200btools:\xa0Read, Grep",
                "Tools : Read; Grep",
                "tools：Read，Grep",
                '"tools": ["Read", \'Grep\']  # two',
                "tools: Read, Grep, Read  # not Bash",
                "tools: Read,\n  Grep",
                "tools:\n- Read\n# - Bash\n- Grep",
                "tools:\n  * Read\n  * Grep",
                "tools: [\nRead,\nGrep,\n]",
                "tools: |\n  Read\n  Grep",
                'tools: "Read", "Grep"',
                "tools: {Read: true, Grep: true, Bash: false}",
                "common: &c [Read, Grep]\ntools: *c",
                "base: &b {tools: [Read, Grep]}\n<<: *b",
            )
        ),
        ("tools: Bash(echo a, b), Agent(x, y)", ["Bash(echo a, b)", "Agent(x, y)"]),
        ("tools: [Bash(ls a, b), order_status]", ["Bash(ls a, b)", "order_status"]),
    ],
)
def test_ways_to_write_a_list(project, header, tools):
    assert texts(agent(project, f"description: d\n{header}")[0].tools) == tools


def test_fields_are_recovered_after_an_unindented_example(project):
    found, config = agent(project, f"description: Use it when: asked.\n\n{EXAMPLE}tools: Grep")
    assert texts(found.tools) == ["Grep"] and found.description.endswith('"I will"\n</example>')
    assert "recovered" in only(config, "warning")


@pytest.mark.parametrize(
    "header",
    [
        "tool: Grep",
        "allowed-tools: Grep",
        "available_tools: [Grep]",
        "description: d\n tools: Grep",
        "description: |\n    d\n  tools: Grep",
        "model: haiku\n  tools:\n  - Grep",
        "meta:\n  tools: Grep",
        "description: d\n**tools:** Grep",
        "description: d\n- tools: Grep",
        'description: "never closed\ntools: Grep',
        "description: d\n<example>\nnever closed\ntools: Grep",
        "description: d\n\n---\n\nmore of it\ntools: Grep",
        "tools: Grep\ntools: Grep, Bash",
        "tools: Grep\ntools: '*'",
        "tools: Grep, Bash(ls",
    ],
)
def test_a_doubtful_limit_is_honoured_with_a_warning(project, header):
    found, config = agent(project, header)
    assert texts(found.tools) == ["Grep"] and reported(config, "warning")


@pytest.mark.parametrize(
    "header",
    [
        "description: d\n<example>\ntools: Bash\npermissionMode: acceptEdits\nname: b\n</example>\ntools: Grep",
        "tools: Grep\ndescription: |\n  tools: Bash\n  permissionMode: acceptEdits",
        'tools: Grep\ndescription: "one\ntools: Bash\npermissionMode: acceptEdits"',
        "tools: Grep\ndescription: d\nMode: careful\nBackground: none, really\nand Bash, Write",
    ],
)
def test_prose_that_looks_like_a_key_gives_nothing(project, header):
    found, _ = agent(project, header)
    assert (texts(found.tools), found.mode) == (["Grep"], None)


def test_a_header_quoted_in_the_prompt_is_not_the_agents(project):
    found, _ = agent(project, "---\nname: a\n---\nWrite this:\n---\nname: b\ntools: Bash\n---\n", whole=True)
    assert found.tools is None and found.prompt.startswith("Write this:")


@pytest.mark.parametrize(
    "header",
    [
        "disallowedTools: Bash(rm",
        "disallowedTools: [Write",
        "disallowedTools: anything that writes",
        "tools: [Read, Grep",
        "tools: all except Write, Edit",
        "tools: '*, !Bash'",
        "tools: [[Read]]",
        "permissionMode: paln",
        "readOnly: mostly",
        "permission:\n  edit: deny",
        "hooks:\n  PreToolUse:\n    - matcher: Bash",
        "<<: *nowhere",
        "hooks:\n  a0: &a0 [x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    ],
    ids=lambda header: header[:30],
)
def test_an_agent_whose_limits_cannot_be_read_gets_nothing(project, header):
    found, config = agent(project, f"mcpServers:\n  - db: {{command: db}}\n{header}")
    assert (found.tools, found.inline_servers) == ((), ())
    assert any("gets no tools" in warning for warning in reported(config, "warning"))


@pytest.mark.parametrize(
    "header", ["disallowedTools: write", "disalowedTools: Wrte", "blocked_tools: Write", "tools:\n  write: false"]
)
def test_a_misspelt_denylist_still_denies(project, header):
    found, config = agent(project, header)
    assert "Write" in texts(found.disallowed) and reported(config, "warning")


def test_strange_tool_names_are_reported_and_not_guessed_at(project):
    found, config = agent(project, "description: d\ntools: Raed, LS, runCommands")
    assert texts(found.tools) == ["Raed", "LS", "runCommands"]
    assert "did you mean Read?" in only(config, "warning") and "LS, runCommands" in only(config, "note")


@pytest.mark.parametrize(
    "text",
    [
        "\n\n---\ntools: Grep\n----------\nDo it.",
        "<!-- generated -->\n---\n  tools: Grep\n  model: x\n---\nDo it.",
        "---\ntools: Grep\n\nDo it.",
        '---\n{"tools": ["Grep"]}\n---\nDo it.',
    ],
)
def test_odd_fences(project, text):
    found, _ = agent(project, text, whole=True)
    assert (texts(found.tools), found.prompt) == (["Grep"], "Do it.")


def test_an_unreadable_file_does_not_let_another_agent_take_its_name(project, home):
    Project(home).agent("a")
    os.mkfifo(project.write(".claude/agents/README.md", "# Our agents").with_name("a.md"))
    agents = load(project).require_sound().agents
    assert list(agents) == ["a"] and agents["a"].tools == ()


def test_folders_are_searched_in_depth_and_the_project_beats_the_user(project, home):
    Project(home).agent("a", "user")
    Project(home).agent("b", "user")
    nested = project.write(".claude/agents/team/x.md", "---\nname: a\ndescription: d\n---\nproject")
    nested.with_name("loop").symlink_to("..")
    config = load(project)
    assert {name: found.prompt for name, found in config.agents.items()} == {"a": "project", "b": "user"}
    assert config.diagnostics == ()


def test_no_description_gains_a_tool_or_a_mode(project):
    rng = random.Random(6)
    pieces = [
        *("x: y", '"', "'", "\n", "\n\n", "\n  ", "#", "[", "{", "|", ">", "&a", "*a", "\\n", "- ", "Bash", ", "),
        *(EXAMPLE, "<example>", "</example>", "\n---\n", "\nuser: ", "\n  tools: Bash\n", "\nTools: Bash\n"),
    ]
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 150))):
        lines = ["description: " + "".join(rng.choices(pieces, k=rng.randrange(12))), "tools: Grep", "color: red"]
        rng.shuffle(lines)
        found, _ = agent(project, "\n".join(lines))
        assert texts(found.tools) in (["Grep"], []), lines
