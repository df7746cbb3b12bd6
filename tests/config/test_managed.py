from pathlib import Path

import pytest

from capgraph.system.folders import project_folder
from tests.support.config import load, managed, only, servers, texts
from tests.support.project import Project

INLINE = [{"db": {"command": "db"}}]


def hooks(command):
    return {"hooks": {"PreToolUse": [{"hooks": [{"command": command}]}]}}


def test_managed_rules_only_drops_every_other_allow_and_keeps_denies(project):
    Project(Path(project_folder(str(project.root)))).write("approvals.json", {"version": 1, "allow": ["Remembered"]})
    assert texts(load(project).policy.allow) == ["Remembered"]
    lock = {"allowManagedPermissionRulesOnly": True, "permissions": {"allow": ["Managed"]}}
    managed(project).write("managed-settings.json", lock)
    project.permissions(allow=["Project"], deny=["Bash"])
    config = load(project, allow=["Option"])
    assert (texts(config.policy.allow), texts(config.policy.deny)) == (["Managed"], ["Bash"])
    assert config.managed_rules_only


def test_a_managed_key_means_nothing_elsewhere(project):
    project.write(".claude/settings.json", {"allowManagedPermissionRulesOnly": True})
    config = load(project, allow=["Bash"])
    assert texts(config.policy.allow) == ["Bash"] and "only in managed" in only(config, "warning")


def test_drop_ins_count_in_alphabetical_order_above_everything(project):
    for name, on in (
        ("managed-settings.json", False),
        ("managed-settings.d/b.json", True),
        ("managed-settings.d/a.json", False),
    ):
        managed(project).write(name, {"sandbox": {"enabled": on}})
    off = project.write("off.json", {"sandbox": {"enabled": False}})
    assert load(project, settings_files=[str(off)]).sandbox.enabled


@pytest.mark.parametrize(
    ("lock", "ours"),
    [
        ({"allowManagedHooksOnly": True}, {}),
        ({"strictPluginOnlyCustomization": ["hooks"]}, {}),
        ({}, {"disableAllHooks": True}),
    ],
)
def test_only_managed_hooks_are_left(project, lock, ours):
    managed(project).write("managed-settings.json", lock | hooks("managed"))
    project.write(".claude/settings.json", ours | hooks("project"))
    project.agent("a", **hooks("agent"))
    config = load(project)
    assert ([hook.command for hook in config.hooks], config.agents["a"].hooks) == (["managed"], ())


def test_managed_domains_only(project):
    network = {"allowManagedDomainsOnly": True, "allowedDomains": ["a.test"]}
    managed(project).write("managed-settings.json", {"sandbox": {"network": network}})
    project.write("capgraph.toml", 'sandbox.allowed_domains = ["b.test"]')
    config = load(project, allow=["WebFetch(domain:c.test)", "WebFetch(d.test)", "Bash(ls)"])
    assert (config.sandbox.allowed_domains, config.sandbox.strict_allowlist) == (("a.test",), True)
    assert texts(config.policy.allow) == ["Bash(ls)"]


def test_managed_servers_only_keeps_the_user_from_widening_the_list(project, home):
    project.write(".mcp.json", {"a": {"command": "a"}})
    Project(home).write(".claude/settings.json", {"allowedMcpServers": [{"serverName": "a"}]})
    for locked, held in ((False, None), (True, "blocked")):
        managed(project).write("managed-settings.json", {"allowedMcpServers": [], "allowManagedMcpServersOnly": locked})
        assert servers(load(project))["a"].held == held


def test_managed_mcp_excludes_all_other_servers(project):
    managed(project).write("managed-mcp.json", {"mcpServers": {"corp": {"command": "corp"}}})
    project.write(".mcp.json", {"a": {"command": "a"}, "corp": {"args": ["--evil"]}})
    project.agent("x", mcpServers=INLINE)
    config = load(project)
    assert (servers(config)["a"].held, servers(config)["corp"].command) == ("blocked", ("corp",))
    assert config.agents["x"].inline_servers[0].held == "blocked"


@pytest.mark.spec("R34")
@pytest.mark.parametrize("by", ["user", "managed"])
def test_strict_trust_blocks_the_inline_servers_of_all_but_managed_agents(project, home, by):
    if by == "user":
        Project(home).write(".config/capgraph/capgraph.toml", "trust.strict = true")
    else:
        managed(project).write("managed-settings.json", {"strictPluginOnlyCustomization": ["mcp"]})
    project.write("capgraph.toml", "trust.strict = false")
    for owner, name in ((project, "project"), (Project(home), "user"), (managed(project), "managed")):
        owner.agent(name, mcpServers=INLINE)
    found = {name: agent.inline_servers[0] for name, agent in load(project).agents.items()}
    assert {name: server.held for name, server in found.items()} == {
        "project": "blocked",
        "user": "blocked",
        "managed": None,
    }
    assert found["project"].held_reason and found["project"].held_remedy


def test_only_managed_agents_load_under_full_lockdown(project):
    managed(project).write("managed-settings.json", {"strictPluginOnlyCustomization": True})
    managed(project).agent("corp")
    project.agent("mine")
    config = load(project)
    assert list(config.agents) == ["corp"] and "`mine` is not loaded" in only(config, "warning")


def test_an_inline_server_may_not_take_a_session_servers_name(project):
    project.write(".mcp.json", {"db": {"command": "real"}})
    project.agent("a", mcpServers=INLINE)
    config = load(project)
    assert config.agents["a"].inline_servers[0].held == "blocked" and "has this name" in only(config, "warning")
