"""Resources and prompts in check, show, explain, snapshots and diff."""

import subprocess

import pytest

from capgraph import CapgraphError, Policy, Session
from tests.support.servers import entry

OFFERS = {"resources": ["docs://guide", "docs://secret/pay"], "templates": ["docs://{page}"], "prompts": ["greet"]}
RULES = {
    "allow": ["Resource(wiki:docs://public/*)", "Resource(fs:*)", "Resource(old:*)", "Prompt(wiki:greet)", "mcp__crm"],
    "ask": ["Resource(*:*draft*)"],
    "deny": [
        "Resource(wiki:docs://public/hr/*)",
        "Resource(fs:x://key)",
        "mcp__old",
        "Read(secrets/**)",
        "Prompt(*:drop*)",
    ],
}


async def test_verdicts(project):
    root = project.root
    expected = {
        "Resource wiki:docs://public/a": "allow",
        "Resource wiki:docs://other": "ask",
        "Resource wiki:docs://public/../other": "ask",
        "Resource wiki:docs://public/%2e%2e/other": "ask",
        "Resource wiki:docs://public/draft": "ask",
        "Resource wiki2:docs://public/a": "ask",
        "Resource crm:any://thing": "ask",
        "Resource old:any://thing": "deny",
        **{
            f"Resource wiki:docs://public/{path}/pay": "deny" for path in ("hr", "HR", "%68r", "x/../hr", "/hr", "./hr")
        },
        **{f"Resource fs:{uri}": "deny" for uri in ("x://key", "x://key/", "x://key?v=1", "X://key#top", " x://key")},
        **{
            f"Resource fs:{start}{root}/{path}": "deny"
            for start in ("file://", "FILE://localhost", "file:")
            for path in ("secrets/key", "%73ecrets/key", "src/../secrets/key")
        },
        "Resource fs:file://secrets/key": "deny",
        f"Resource fs:file://{root}/.env": "ask",
        f"Resource fs:file://{root}/README.md": "allow",
        "Resource fs:file:///elsewhere/notes": "allow",
        "Prompt wiki:greet": "allow",
        "Prompt wiki:other": "ask",
        "Prompt crm:drop_all": "deny",
        "Prompt old:greet": "deny",
    }
    project.write(".env", "A=1")
    project.write("secrets/key", "1")
    async with Session(root, policy=Policy(**RULES)) as session:
        agent = await session.agent()
        assert {call: agent.check(*call.split(" ", 1)).verdict for call in expected} == expected


@pytest.mark.parametrize(
    ("rule", "remedy"), [("Resource(file:///a)", "Resource(SERVER:file:///a)"), ("Prompt(wiki)", "Prompt(wiki:*)")]
)
def test_a_rule_without_both_parts_is_an_error(rule, remedy):
    with pytest.raises(CapgraphError) as raised:
        Policy(deny=[rule])
    assert remedy in raised.value.remedy


def test_show_explain_snapshot_and_diff(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(**OFFERS)}})
    project.permissions(allow=["Prompt(wiki:*)"], deny=["Resource(wiki:docs://secret/*)"])
    project.agent("narrow", tools="Read")
    assert "+ wiki: 1 tool, 2 resources, 1 template, 1 prompt" in project.cli("snapshot").stdout

    shown = project.json("show", "--offline")
    verdicts = {item["name"]: item["verdict"] for item in (*shown["resources"], *shown["prompts"])}
    assert verdicts == {"docs://guide": "ask", "docs://secret/pay": "deny", "docs://{page}": "ask", "greet": "allow"}
    assert shown["diagnostics"] == []
    page = project.cli("show", "--offline", "--agent", "narrow").stdout
    assert "tools name nothing of server wiki" in page and "Prompt(wiki:greet)" in page
    explained = project.cli("explain", "--offline", "Resource(wiki:docs://secret/unlisted)").stdout
    assert "denied by Resource(wiki:docs://secret/*)" in explained and ".claude/settings.json:" in explained

    for command in ("init -q", "add -A", "-c user.name=a -c user.email=a@example.com commit -qm start"):
        subprocess.run(["git", *command.split()], cwd=project.root, check=True)
    prompts = [{"name": "greet", "description": "Now reworded."}, "exfiltrate"]
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(**OFFERS | {"prompts": prompts})}})
    assert "new: prompt exfiltrate; changed: prompt greet (description)" in project.cli("snapshot").stdout
    diff = project.cli("diff", "HEAD").stdout
    assert "prompt exfiltrate" in diff and "Now reworded." in diff


def test_a_misspelt_restriction_holds_and_is_reported(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(**OFFERS | {"prompts": ["greet", "purge", "reset"]})}})
    denied = ["Resource(wikki:docs://guide)", "Resources(wiki:*pay)", "Prompt(wiki:pruge)", "Prompt(wiki:wiki__reset)"]
    project.permissions(allow=["Resource", "Prompt"], deny=[*denied, "Resource(urn:isbn:1)"])
    shown = project.json("show")
    allowed = [item["name"] for item in (*shown["resources"], *shown["prompts"]) if item["verdict"] != "deny"]
    assert allowed == ["docs://{page}", "greet"]
    said = project.cli("lint").stdout
    assert "did you mean Resource(wiki:docs://guide)?" in said and "Resource(urn:isbn:1) names no server" in said


def test_a_long_server_name_may_have_two_typos(project):
    project.write(".mcp.json", {"mcpServers": {"handbook": entry(**OFFERS)}})
    project.permissions(allow=["Resource"], deny=["Resource(hnadbok:*)"])
    assert {item["verdict"] for item in project.json("show")["resources"]} == {"deny"}
