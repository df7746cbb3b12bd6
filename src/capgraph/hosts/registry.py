"""The hosts, by name."""

from capgraph.hosts import claude, codex, gemini, opencode

HOSTS = {host.name: host for host in (claude.HOST, codex.HOST, gemini.HOST, opencode.HOST)}
