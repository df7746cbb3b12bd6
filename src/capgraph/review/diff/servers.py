"""Servers that came, went or changed, and recorded tools whose definitions did."""

import shlex
from collections.abc import Iterator
from typing import Any

from msgspec import json
from msgspec.structs import asdict, replace

from capgraph.config.mcp_files import ENTRY
from capgraph.config.variables import referenced
from capgraph.core.keys import Key
from capgraph.core.redaction import Redactor
from capgraph.core.settings import ServerConfig
from capgraph.core.text import shared_start
from capgraph.mcp.drift import ServerRecord
from capgraph.review.diff.changes import Change, Effect, declared, field_changes
from capgraph.review.diff.sides import Side
from capgraph.review.reach import Owner, servers_by_owner
from capgraph.review.recording import record_in

_CONTEXT = 40

_KEYS = declared(ENTRY, skip=("name", "source", "held", "held_reason", "held_remedy", "command", "url", "project")) | {
    "oauth": Key("", "changed", secret=True),
    "variables": Key("", "more"),
}


def in_force(side: Side, owner: Owner) -> dict[str, ServerConfig]:
    servers = servers_by_owner(side.config).get(owner, ())
    return {server.name: server for server in servers if server.held != "blocked"}


def server_changes(before: Side, after: Side, owner: Owner) -> Iterator[Change]:
    old, new = in_force(before, owner), in_force(after, owner)
    for name in sorted({*old, *new}):
        subject = f"server {name}"
        if name not in old:
            yield Change("server", subject, None, _target(new[name]), "widens", new[name].source, _traits(new[name]))
        elif name not in new:
            yield Change("server", subject, _target(old[name]), None, "narrows", old[name].source)
        else:
            was, now = old[name], new[name]
            if (was.command, was.url) != (now.command, now.url):
                yield Change("server", subject, _target(was), _target(now), "widens", now.source)
            fields = _fields(before, was, owner), _fields(after, now, owner)
            yield from field_changes(f"{subject}: ", *fields, _KEYS, kind="server", source=now.source)
            yield from _record_changes(now, *(record_in(side.snapshot, owner, name) for side in (before, after)))


def _record_changes(server: ServerConfig, old: ServerRecord, new: ServerRecord) -> Iterator[Change]:
    """Tools that came or went are left out: they show among each agent's tools."""
    subject = f"server {server.name}"
    # New wording is neutral, except on a pinned server, where recording it releases a tool that was withheld.
    wording = ("title", "description") if server.trust_hints else ("title", "description", "annotations")
    for name, fields in old.changes(new).items():
        is_tool = name in old.tools and name in new.tools
        was, now = (side.tools[name] if is_tool else side.items[name].definition for side in (old, new))
        for field in fields:
            effect: Effect = "widens" if server.pinned or (is_tool and field not in wording) else "neutral"
            texts = _excerpts(_text(was.get(field)), _text(now.get(field)))
            yield Change("definition", f"{subject}: {field} of {name}", *texts, effect)
    if old.exists and new.exists:
        yield from (
            Change("definition", subject, None, label, "widens") for label in new.items if label not in old.items
        )
        yield from (
            Change("definition", subject, label, None, "narrows") for label in old.items if label not in new.items
        )


def _target(server: ServerConfig) -> str | None:
    if not (server.command or server.url):
        return f"not usable: {server.held_reason}"
    # Do not mask the values of `env` and `headers`, or a pull request could set one so as to hide the command.
    redactor = Redactor(servers=[replace(server, env={}, headers={})], for_review=True)
    return redactor.text(server.url) if server.url else shlex.join(redactor.value(server.command))


def _traits(server: ServerConfig) -> str | None:
    return ", ".join(name for name in ("trust_hints", "pinned", "sandbox", "lazy") if getattr(server, name)) or None


def _fields(side: Side, server: ServerConfig, owner: Owner) -> dict[str, Any]:
    """The server's fields, and from its entry as written, the variables and the file that it takes secrets from."""
    what = f"mcp.{server.name}" if owner is None else f"agents.{owner}.mcp.{server.name}"
    claims = {claim.what: claim.content for claim in side.config.trust.claims}
    written = [content for key, content in claims.items() if f"{key}.".startswith(f"{what}.")]
    entry = claims.get(what, {})
    return asdict(server) | {
        "oauth": asdict(server.oauth),
        "enabled_tools": None if server.enabled_tools is None else frozenset(server.enabled_tools),
        "variables": referenced(str(written)),
        "env_file": claims.get(f"{what}.env_file", entry.get("env_file")),
    }


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.encode(value).decode()


def _excerpts(old: str, new: str) -> tuple[str, str]:
    """The part of each text that differs, with a little context on both sides."""
    head = shared_start(old, new)
    tail = shared_start(old[head:][::-1], new[head:][::-1])
    start, cut = max(0, head - _CONTEXT), max(0, tail - _CONTEXT)
    before, after = ("…" * bool(start) + text[start : len(text) - cut] + "…" * bool(cut) for text in (old, new))
    return before, after
