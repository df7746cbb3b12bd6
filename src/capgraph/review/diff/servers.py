"""Servers that came, went or changed, and recorded tools whose definitions did."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import json
from msgspec.structs import asdict, replace

from capgraph.config.mcp_files import ENTRY
from capgraph.config.variables import referenced
from capgraph.core.keys import Key
from capgraph.core.redaction import Redactor
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json, ServerItem
from capgraph.mcp.definitions import by_name, differences, item_differences
from capgraph.review.diff.changes import Change, Effect, declared, field_changes
from capgraph.review.diff.sides import Side
from capgraph.review.reach import Owner, servers_by_owner

_CONTEXT = 40
_ONLY_WORDS = ("title", "description")

_FIELDS = declared(
    ENTRY, skip=("name", "source", "held", "held_reason", "held_remedy", "command", "url", "project")
) | {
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
            if (was.command, was.url, _is_broken(was)) != (now.command, now.url, _is_broken(now)):
                yield Change("server", subject, _target(was), _target(now), "widens", now.source)
            facts = _facts(before, was, owner), _facts(after, now, owner)
            yield from field_changes(f"{subject}: ", *facts, _FIELDS, kind="server", source=now.source)
            records = (side.snapshot.of(owner).get(name, ()) for side in (before, after))
            yield from _definition_changes(now, *records)
            if all(name in side.snapshot.of(owner) for side in (before, after)):
                yield from _item_changes(
                    now, *(side.snapshot.items_of(owner).get(name, ()) for side in (before, after))
                )


def _is_broken(server: ServerConfig) -> bool:
    return not (server.command or server.url)


def _target(server: ServerConfig) -> str | None:
    if _is_broken(server):
        return f"not usable: {server.held_reason}"
    # Its variables are left out, or one could be set so as to hide the command.
    redactor = Redactor(servers=[replace(server, env={}, headers={})], for_review=True)
    return redactor.text(server.url) if server.url else shlex.join(redactor.value(server.command))


def _traits(server: ServerConfig) -> str | None:
    return ", ".join(name for name in ("trust_hints", "pinned", "sandbox", "lazy") if getattr(server, name)) or None


def _facts(side: Side, server: ServerConfig, owner: Owner) -> dict[str, Any]:
    """Its fields, and what only the entry as written tells: the variables and the file that it takes secrets from."""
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


def _definition_changes(server: ServerConfig, before: Sequence[Json], after: Sequence[Json]) -> Iterator[Change]:
    """New words give no power, unless they are what a pinned server's tool was withheld for."""
    old, new = by_name(before)[0], by_name(after)[0]
    for name in sorted(old.keys() & new.keys()):
        for field in differences(old[name], new[name]):
            idle = field in _ONLY_WORDS or (field == "annotations" and not server.trust_hints)
            effect: Effect = "neutral" if idle and not server.pinned else "widens"
            texts = _excerpts(_text(old[name].get(field)), _text(new[name].get(field)))
            yield Change("definition", f"server {server.name}: {field} of {name}", *texts, effect)


def _item_changes(server: ServerConfig, before: Sequence[ServerItem], after: Sequence[ServerItem]) -> Iterator[Change]:
    old, new = ({item.label: item for item in items} for items in (before, after))
    for label in sorted({*old, *new}):
        subject = f"server {server.name}"
        if label not in old:
            yield Change("definition", subject, None, label, "widens")
        elif label not in new:
            yield Change("definition", subject, label, None, "narrows")
        for field in item_differences(old[label], new[label]) if label in old and label in new else ():
            texts = _excerpts(*(_text(side[label].definition.get(field)) for side in (old, new)))
            yield Change(
                "definition", f"{subject}: {field} of {label}", *texts, "widens" if server.pinned else "neutral"
            )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.encode(value).decode()


def _excerpts(old: str, new: str) -> tuple[str, str]:
    """All that differs, and a little on each side."""
    head = _shared_start(old, new)
    tail = _shared_start(old[head:][::-1], new[head:][::-1])
    start, cut = max(0, head - _CONTEXT), max(0, tail - _CONTEXT)
    before, after = ("…" * bool(start) + text[start : len(text) - cut] + "…" * bool(cut) for text in (old, new))
    return before, after


def _shared_start(one: str, other: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
