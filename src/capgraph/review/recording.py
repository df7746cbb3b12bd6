"""Taking a snapshot: ask every server what it offers, and compare the answers with the last record."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.config.snapshot import Records, Snapshot
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json, ServerItem, ServerStatus
from capgraph.mcp.definitions import Recorder, by_name, differences, item_differences
from capgraph.mcp.pool import ServerPool
from capgraph.review.reach import Owner, inline_pools, servers_by_owner
from capgraph.wiring import wire


class Drift(Struct, frozen=True):
    """How one server's record differs from the last."""

    server: str
    agent: Owner
    change: Literal["added", "changed", "removed"]
    new: tuple[str, ...]
    changed: Mapping[str, Sequence[str]]
    """The fields that differ, by tool. What is not a tool goes by its label, such as `prompt NAME`."""
    gone: tuple[str, ...]


class Recording(Struct, frozen=True):
    snapshot: Snapshot
    drift: tuple[Drift, ...]
    diagnostics: tuple[Diagnostic, ...]
    complete: bool
    """Every server that is switched on answered."""


async def record(config: Config, last: Snapshot, *, personal: bool = False) -> Recording:
    """`personal` records the user's own servers too, which the rest of the team does not have."""
    configured = servers_by_owner(config)
    chosen = {
        owner: [server for server in servers if personal or _belongs(server, last.of(owner))]
        for owner, servers in configured.items()
    }
    agents = {name: replace(agent, inline_servers=_eager(chosen[name])) for name, agent in config.agents.items()}
    runtime = wire(replace(config, servers=_eager(chosen[None]), agents=agents, snapshot=None), builtins=False)
    records: dict[Owner, dict[str, Sequence[Json]]] = {None: {}}
    items: dict[Owner, dict[str, Sequence[ServerItem]]] = {}
    failures: list[Diagnostic] = []
    runtime.start()
    async with aclosing(runtime), inline_pools(runtime) as inline:
        await runtime.ready()
        pools: dict[Owner, ServerPool] = {None: runtime.pool} if runtime.pool else {}
        for owner, pool in (*pools.items(), *inline.items()):
            for server, status in zip(chosen[owner], pool.catalogue.servers, strict=True):
                before = last.of(owner).get(server.name)
                tools = _tools(server, pool, before or (), owner) if status.state == "connected" else before
                if tools is not None:
                    records.setdefault(owner, {})[server.name] = tools
                kept = _items(server, status) if status.state == "connected" else last.items_of(owner).get(server.name)
                if kept:
                    items.setdefault(owner, {})[server.name] = kept
                if status.state not in ("connected", "blocked"):
                    failures.append(_failure(server, status, owner, kept=before is not None))
    snapshot = Snapshot(records[None], {owner: of for owner, of in records.items() if owner is not None}, items)
    left_out = [server for owner in configured for server in configured[owner] if server not in chosen[owner]]
    return Recording(snapshot, tuple(_drift(last, snapshot)), (*failures, *map(_left_out, left_out)), not failures)


def _belongs(server: ServerConfig, last: Records) -> bool:
    is_personal = server.source is not None and server.source.scope in ("user", "local")
    return not is_personal or server.lazy or server.pinned or server.name in last


def _eager(servers: Sequence[ServerConfig]) -> tuple[ServerConfig, ...]:
    return tuple(replace(server, lazy=False, pinned=False) for server in servers)


def _tools(server: ServerConfig, pool: ServerPool, before: Sequence[Json], owner: Owner) -> Sequence[Json]:
    """The tools to record. An unchanged tool keeps its old JSON, so a server that reorders keys causes no diff."""
    old, live = by_name(before)[0], by_name(map(Recorder(server).record, pool.listed(server.name)))[0]
    tools = {
        name: old[name] if name in old and not differences(old[name], tool) else tool for name, tool in live.items()
    }
    if tools == old:
        return before
    # An agent is shown its inline tools in the server's order (R09), and all others by name.
    return [tools[name] for name in (sorted(tools) if owner is None else tools)]


def _items(server: ServerConfig, status: ServerStatus) -> list[ServerItem]:
    recorded = {(item.kind, item.name): item for item in map(Recorder(server).record_item, status.items)}
    return [recorded[key] for key in sorted(recorded)]


def _failure(server: ServerConfig, status: ServerStatus, owner: Owner, *, kept: bool) -> Diagnostic:
    name = server.name + (f" of agent {owner}" if owner else "")
    outcome = "keeps its old record" if kept else "is not recorded"
    message = f"server {name} {outcome}: {status.detail or status.state}"
    return Diagnostic("warning", Recorder(server).redactor.text(message), status.source, status.remedy)


def _left_out(server: ServerConfig) -> Diagnostic:
    message = f"server {server.name} is yours and not the project's, so it is left out"
    return Diagnostic("note", message, server.source, "pass --all to record it")


def _drift(before: Snapshot, after: Snapshot) -> Iterator[Drift]:
    for owner in (None, *sorted({*before.agents, *after.agents})):
        was, now = before.of(owner), after.of(owner)
        for server in sorted({*was, *now}):
            old, new = by_name(was.get(server, ()))[0], by_name(now.get(server, ()))[0]
            changed = {name: fields for name in new if name in old and (fields := differences(old[name], new[name]))}
            old_items, new_items = (_by_label(side.items_of(owner).get(server, ())) for side in (before, after))
            for label in sorted(old_items.keys() & new_items.keys()):
                if fields := item_differences(old_items[label], new_items[label]):
                    changed[label] = fields
            old_names, new_names = {**old, **old_items}, {**new, **new_items}
            if changed or old_names.keys() != new_names.keys() or (server in was) != (server in now):
                yield Drift(
                    server,
                    owner,
                    "added" if server not in was else "changed" if server in now else "removed",
                    new=tuple(name for name in new_names if name not in old_names),
                    changed=changed,
                    gone=tuple(name for name in old_names if name not in new_names),
                )


def _by_label(items: Sequence[ServerItem]) -> dict[str, ServerItem]:
    return {item.label: item for item in items}
