"""What people write when they guess, or slip: it is understood, or else it is named. It never allows more."""

import pytest

from tests.support.config import load, only, reported, servers, texts

FIELDS = "name: a\ndescription: d\ntools: Read\n"


@pytest.mark.parametrize(
    "text",
    [
        f"# Title\n\n---\n{FIELDS}---\nPrompt",
        f"{FIELDS}---\nPrompt",
        f"{FIELDS}\nPrompt",
        f"```yaml\n---\n{FIELDS}---\nPrompt",
        f"—\n{FIELDS}—\nPrompt",
        '+++\nname = "a"\ndescription = "d"\ntools = ["Read"]\n+++\nPrompt',
    ],
)
def test_a_header_without_its_opening_line_is_found(project, text):
    project.write(".claude/agents/file.md", text)
    config = load(project)
    assert (texts(config.agents["a"].tools), config.agents["a"].prompt) == (["Read"], "Prompt")
    assert "two --- lines" in only(config, "warning")


def test_a_quoted_header_makes_no_agent(project):
    project.write(".claude/agents/README.md", f"# Agents\n\n```yaml\n---\n{FIELDS}---\n```")
    project.write(".claude/agents/guide.md", f"Write this:\n\n---\n{FIELDS}---\n")
    assert load(project).agents == {}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("bash(rm *)", "Bash(rm *)"),
        ("Bsah(rm *)", "Bash(rm *)"),
        ("write", "Write"),
        (".env", "Read(.env)"),
        ("secrets/**", "Read(secrets/**)"),
        ("Read($HOME/.ssh/**)", "Read(~/.ssh/**)"),
        ("Edit(${CLAUDE_PROJECT_DIR}/a)", "Edit(./a)"),
        (r"Read(%USERPROFILE%\.ssh\**)", "Read(~/.ssh/**)"),
        (r"Read(keys\prod.pem)", "Read(keys/prod.pem)"),
    ],
)
def test_a_slip_restricts_as_it_was_meant_and_grants_nothing(project, written, meant):
    project.permissions(deny=[written], ask=[written], allow=[written])
    project.agent("a", disallowedTools=[written])
    config = load(project)
    for rules in (config.policy.deny, config.policy.ask, config.agents["a"].disallowed):
        assert texts(rules) == [written, meant]
    assert meant not in texts(config.policy.allow)
    assert reported(config, "warning") and not reported(config, "error")


def test_a_misspelt_ban_holds(project):
    project.write("capgraph.toml", '[roles]\nsubagent_banned = ["bash"]')
    assert "Bash" in load(project).roles.subagent_banned


def test_what_may_be_meant_as_written_is_left_alone(project):
    deny = ["Cash", "github/*", r"Read(a\*b)", "Read($HOMEWORK/a)", r"Read(C:\keys\**)", r"Read(!keys\a)"]
    project.permissions(deny=deny)
    config = load(project)
    assert texts(config.policy.deny) == deny
    assert "did you mean Bash?" in only(config, "warning")


def test_a_sandbox_path_may_start_at_home_and_at_no_other_variable(project):
    project.write("capgraph.toml", '[sandbox]\ndeny_read = [\n"$HOME/.ssh",\n"$KEYS/a"]')
    config = load(project)
    assert config.sandbox.deny_read == (f"{config.workspace.home}/.ssh",)
    assert only(config, "error").startswith("capgraph.toml:4")


def test_likely_guesses_at_keys_work(project):
    text = """
        [tool_search]
        enabled = false
        [roles.subagent]
        banned = ["Bash"]
        [mcp.servers.db]
        command = "db"
        disabled_tools = "drop, purge"
        [agents.a]
        description = "d"
        system_prompt = "p"
    """
    project.write("capgraph.toml", text)
    config = load(project)
    assert config.diagnostics == ()
    assert (config.search.mode, config.roles.subagent_banned, config.agents["a"].prompt) == ("off", {"Bash"}, "p")
    assert servers(config)["db"].disabled_tools == ("drop", "purge")


@pytest.mark.parametrize(
    ("text", "level", "remedy"),
    [
        ("[agents]\nconfine_children = true", "error", "move it to `roles.confine_children`"),
        ('[roles]\nbanned_tools = ["Bash"]', "error", "the keys of [roles] are subagent_banned, "),
        ("[tool_search]\nmost = 3", "warning", "the keys of [tool_search] are mode, "),
        ('[mcp.servers.db]\ncommand = "db"\ndeny = ["Bash"]', "error", "move it under [permissions]"),
        ('[roles]\nbackground_allowed = ["read"]', "warning", "did you mean Read?"),
        ('[[hooks.PreToolUse]]\nmatcher = "Edit|bash"\ncommand = "guard"', "warning", "did you mean Bash?"),
        ('[[hooks.PreToolUse]]\nif = "bash(rm *)"\ncommand = "guard"', "warning", "did you mean Bash?"),
        ("[sandbox]\nnetwork = false", "error", "allowed_domains"),
        ('[sandbox.filesystem]\nwritable = ["out"]', "warning", "the keys of [sandbox] are enabled, "),
    ],
)
def test_a_wrong_guess_is_told_the_right_keys(project, text, level, remedy):
    project.write("capgraph.toml", text)
    assert remedy in only(load(project), level)
