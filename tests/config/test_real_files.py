"""Files from public repositories. They are only parsed: nothing in them is run."""

import json
import re

import yaml

from tests.support.components import shared
from tests.support.config import load, reported, texts


def each(project, kind, name):
    paths = sorted(shared("data", "real-configs", kind).iterdir())
    assert paths
    for path in paths:
        project.write(name, path.read_bytes())
        config = load(project).require_sound()
        assert all(found.source.line and found.remedy for found in config.diagnostics), path
        yield path.name, path.read_text(), config


def strict_json(text):
    return json.loads(re.sub(r",(\s*[]}])", r"\1", re.sub(r"(?m)^\s*//.*", "", text)))


def test_agents_get_exactly_the_tools_that_they_list(project):
    invalid = 0
    for name, text, config in each(project, "agents", ".claude/agents/a.md"):
        (agent,) = config.agents.values()
        header = re.match(r"(?s)---\n(.*?)\n---", text)[1]
        try:
            fields = yaml.safe_load(header)
        except yaml.YAMLError:
            invalid += 1
            fields = dict(re.findall(r'(?m)^(name|tools): "?(.*?)"?$', header))
            assert "recovered" in reported(config, "warning")[0], name
        listed = next((fields[key] for key in ("tools", "allowedTools", "allowed-tools") if key in fields), "*")
        names = [word.strip() for word in listed.split(",")] if isinstance(listed, str) else listed
        names = [word for word in names if not any(repr(word) in found for found in reported(config, "warning"))]
        assert texts(agent.tools) == {("*",): None, ("none",): []}.get(tuple(names), list(dict.fromkeys(names))), name
        assert agent.name == fields.get("meta", fields).get("name", "a") and agent.description and agent.prompt, name
        if "description" in fields:
            assert agent.description.split() == fields["description"].split(), name
    assert invalid == 22


def test_every_rule_is_loaded_or_reported_at_its_line(project):
    for name, text, config in each(project, "settings", ".claude/settings.json"):
        for verdict in ("allow", "ask", "deny"):
            rules = getattr(config.policy, verdict)
            for written in set(strict_json(text).get("permissions", {}).get(verdict, [])) - set(texts(rules)):
                assert verdict == "allow" and any(written in found for found in reported(config, "warning")), name
            lines = text.split("\n")
            assert all(json.dumps(rule.text, ensure_ascii=False) in lines[rule.source.line - 1] for rule in rules), name


def test_every_server_is_loaded_or_held_with_a_reason(project):
    for name, text, config in each(project, "mcp", ".mcp.json"):
        table = strict_json(text)
        entries = table.get("mcpServers", table.get("servers", table))
        assert [server.name for server in config.servers] == list(entries), name
        for server, entry in zip(config.servers, entries.values(), strict=True):
            if server.held:
                assert server.held_remedy and (entry.get("enabled") is False or "${" in entry["url"]), name
            else:
                assert (server.url or server.command[0]) == entry.get("url", entry.get("command")), name
