import pytest

from capgraph.core.settings import OAuthSettings
from capgraph.wire.formats.registry import CODECS
from tests.support.config import load, managed, only, reported, servers
from tests.support.project import Project


def server(project, entry, **options):
    project.write(".mcp.json", {"mcpServers": {"a": entry}})
    config = load(project, **options).require_sound()
    return servers(config)["a"], config


def test_a_local_server(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    entry = {
        "command": "run",
        "args": ["${TOKEN}", "${NOPE:-x}", "${NOPE}", 8],
        "env": {"A": "${env:TOKEN}", "B": True},
    }
    found, config = server(project, entry | {"timeout": 90_000, "alwaysLoad": False})
    assert (found.command, found.env) == (("run", "t", "x", "${NOPE}", "8"), {"A": "t", "B": "true"})
    assert (found.cwd, found.call_timeout, found.always_load) == (str(project.root), 90, False)
    assert str(found.source) == ".mcp.json:3" and "NOPE is not set" in only(config, "warning")


def test_the_key_of_every_format_is_withheld_from_remote_servers(project, monkeypatch):
    names = {f"{codec.API.variables}_API_KEY" for codec in CODECS.values() if codec.API.variables}
    for name in names:
        monkeypatch.setenv(name, "secret")
    found, _ = server(project, {"url": "https://a.test/", "headers": {name: f"${{{name}}}" for name in names}})
    assert names and found.headers == dict.fromkeys(names, "")


def test_a_remote_server_is_never_sent_a_providers_key(project, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")
    oauth = {"clientId": "c", "callbackPort": 8123, "authServerMetadataUrl": "https://m.test", "scopes": "a b"}
    entry = {"type": "streamable-http", "url": "https://a.test/?${ANTHROPIC_API_KEY}", "headersHelper": "h"}
    found, config = server(project, entry | {"headers": {"K": "${env:ANTHROPIC_API_KEY}"}, "oauth": oauth})
    assert (found.transport, found.url, found.headers, found.headers_helper) == (
        "http",
        "https://a.test/?",
        {"K": ""},
        "h",
    )
    assert found.oauth == OAuthSettings(client_id="c", callback_port=8123, metadata_url="https://m.test", scopes="a b")
    assert "provider's key" in only(config, "warning")


def test_cursor_and_vs_code(project, monkeypatch):
    project.write("cursor.json", {"mcpServers": {"c": {"url": "https://c.test/sse"}, "d": {"command": "npx -y 'a b'"}}})
    project.write(".env", 'export A="1 # 2"\nB=3 # note\n')
    local = {"command": "${workspaceFolder}/v", "args": ["${input:port}"], "envFile": "${workspaceFolder}/.env"}
    remote = {"type": "http", "url": "https://w.test", "headers": {"K": "${input:api-key}"}}
    project.write("code.json", {"inputs": [{"id": "port", "default": "80"}], "servers": {"v": local, "w": remote}})
    found = servers(load(project, trusted=False, mcp_files=["cursor.json", "code.json"]))
    assert (found["c"].transport, found["c"].held, found["d"].command) == ("sse", None, ("npx", "-y", "a b"))
    assert (found["v"].command, found["v"].env) == ((f"{project.root}/v", "80"), {"A": "1 # 2", "B": "3"})
    assert found["w"].held == "failed" and "CAPGRAPH_INPUT_API_KEY" in found["w"].held_reason
    monkeypatch.setenv("CAPGRAPH_INPUT_API_KEY", "k")
    assert servers(load(project, mcp_files=["code.json"]))["w"].headers == {"K": "k"}


def test_codex(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    project.write(
        "config.toml",
        """
        model = "other"
        [mcp_servers.a]
        command = "a"
        env_vars = ["TOKEN"]
        cwd = "sub"
        required = true
        enabled_tools = ["x"]
        disabled_tools = ["y"]
        startup_timeout_sec = 3
        tool_timeout_sec = 4
        [mcp_servers.b]
        url = "https://b.test"
        bearer_token_env_var = "TOKEN"
        env_http_headers = { K = "TOKEN" }
        [mcp_servers.c]
        command = "c"
        enabled = false
        """,
    )
    a, b, c = load(project, mcp_files=["config.toml"]).servers
    assert (a.env, a.cwd, a.required) == ({"TOKEN": "t"}, f"{project.root}/sub", True)
    assert (a.enabled_tools, a.disabled_tools, a.connect_timeout, a.call_timeout) == (("x",), ("y",), 3, 4)
    assert b.headers == {"K": "t", "Authorization": "Bearer t"}
    assert (c.held, c.held_reason) == ("blocked", "it is switched off (config.toml:18)")


@pytest.mark.spec("R13")
@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({}, "no `command`"),
        ("run", "must be a table"),
        ({"comand": "a"}, "unknown key `comand`"),
        ({"command": "a", "disabled_tool": ["x"]}, "unknown key `disabled_tool`"),
        ({"command": "a", "args": [{"x": 1}]}, "expected text"),
        ({"command": "a", "url": "https://a.test"}, "both"),
        ({"type": "ws", "url": "wss://a.test"}, "stdio, http, sse"),
        ({"type": "http"}, "no `url`"),
        ({"url": "a.test"}, "not an HTTP address"),
        ({"url": "${NOPE}/mcp"}, "NOPE"),
        ({"command": "a", "envFile": "missing"}, "does not exist"),
    ],
)
def test_a_bad_entry_costs_only_its_server(project, entry, said):
    project.write(".mcp.json", {"mcpServers": {"a": entry, "b": {"command": "b"}}})
    config = load(project).require_sound()
    a, b = config.servers
    assert (a.held, b.held) == ("failed", None) and a.held_remedy
    assert said in a.held_reason and said in only(config, "warning")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("{", "not valid JSON"),
        ({"mcpServer": {"a": {"command": "a"}}}, "write `mcpServers`"),
        ({"servers": [1]}, "table"),
    ],
)
def test_a_broken_server_file_is_reported(project, content, said):
    project.write(".mcp.json", content)
    assert said in reported(load(project).require_sound(), "warning")[0]


def test_whole_entries_win_from_local_to_project_to_user(project, home):
    def entries(scope, names):
        return {"mcpServers": {name: {"command": scope, "env": {scope: "1"}} for name in names}}

    mine = entries("local", "c") | {"disabledMcpServers": ["d"], "history": [{"x": ["y"]}] * 100}
    projects = {str(project.root): mine, "/other": entries("other", "e")}
    Project(home).write(".claude.json", {"projects": projects} | entries("user", "abcd"))
    project.write(".mcp.json", entries("project", "bc"))
    config = load(project)
    assert [(*found.command, *found.env, found.held) for found in config.servers] == [
        ("user", "user", None),
        ("project", "project", None),
        ("local", "local", None),
        ("blocked",),
    ]
    lines = (home / ".claude.json").read_text().split("\n")
    assert '"a"' in lines[config.servers[0].source.line - 1] and config.diagnostics == ()


def test_toml_amends_a_server_that_another_file_defines(project):
    project.write("capgraph.toml", "[mcp.a]\nlazy = true\npinned = true\nsandbox = true\ntrust_hints = true")
    found, _ = server(project, {"command": "a"})
    assert (found.command, found.lazy, found.pinned, found.sandbox, found.trust_hints) == (("a",), *[True] * 4)


@pytest.mark.parametrize(
    ("lists", "admitted"),
    [
        ({}, "abcd"),
        ({"allowedMcpServers": []}, ""),
        ({"allowedMcpServers": [{"serverName": "a"}, {"serverName": "c"}]}, "ac"),
        ({"allowedMcpServers": [{"serverName": "a"}, {"serverName": "c"}, {"serverCommand": ["b", "-x"]}]}, "bc"),
        ({"allowedMcpServers": [{"serverName": "d"}, {"serverUrl": "https://*.corp.test/*"}]}, "c"),
        ({"allowedMcpServers": [{"serverName": "a"}], "deniedMcpServers": [{"serverCommand": ["a"]}]}, ""),
        ({"deniedMcpServers": [{"serverUrl": "*://x.corp.test"}]}, "abd"),
    ],
)
def test_server_allow_and_deny_lists(project, lists, admitted):
    remote = {"c": {"url": "https://X.corp.test:443/mcp"}, "d": {"url": "https://d.test/.corp.test/"}}
    project.write(".mcp.json", {"a": {"command": "a"}, "b": {"command": "b", "args": ["-x"]}} | remote)
    managed(project).write("managed-settings.json", lists)
    held = {found.name: found.held for found in load(project).servers}
    assert held == {name: None if name in admitted else "blocked" for name in "abcd"}
