"""Taking a snapshot: ask every server what it offers, and compare the answers with the last record."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.config.load import Config
from capgraph.config.snapshot import Records, Snapshot
from capgraph.core.diagnostics import Diagnostic
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json, ServerItem, ServerStatus
from capgraph.mcp.definitions import by_name
from capgraph.mcp.drift import Recorder, ServerRecord, differences
from capgraph.mcp.pool import ServerPool
from capgraph.review.reach import Owner, servers_by_owner

DriftKind = Literal["added", "changed", "removed"]


class Drift(Struct, frozen=True):
    """How one server's record differs from the last."""

    server: str
    agent: Owner
    change: DriftKind
    new: tuple[str, ...]
    changed: Mapping[str, Sequence[str]]
    """The fields that differ, by the name of a tool or the label of a resource or prompt."""
    gone: tuple[str, ...]


class Recording(Struct, frozen=True):
    snapshot: Snapshot
    drift: tuple[Drift, ...]
    diagnostics: tuple[Diagnostic, ...]
    complete: bool
    """Whether every server that is switched on answered."""


def record_in(snapshot: Snapshot, owner: Owner, server: str) -> ServerRecord:
    return ServerRecord(snapshot.of(owner).get(server), snapshot.items_of(owner).get(server, ()))


async def record(config: Config, last: Snapshot, *, personal: bool = False) -> Recording:
    """`personal` records the user's own servers too, which the rest of the team does not have."""
    configured = servers_by_owner(config)
    chosen = {
        owner: [server for server in servers if personal or _belongs(server, last.of(owner))]
        for owner, servers in configured.items()
    }
    agents = {name: replace(agent, inline_servers=_eager(chosen[name])) for name, agent in config.agents.items()}
    setup = Setup.of(replace(config, servers=_eager(chosen[None]), agents=agents, snapshot=None), builtins=False)
    records: dict[Owner, dict[str, Sequence[Json]]] = {}
    items: dict[Owner, dict[str, Sequence[ServerItem]]] = {}
    failures: list[Diagnostic] = []
    async with Servers(setup) as running:
        await running.listed(agents.values())
        pools: list[tuple[Owner, ServerPool]] = [(None, running.pool), *running.inline.items()]
        for owner, pool in pools:
            for server, status in zip(chosen[owner], pool.catalogue.servers, strict=True):
                tools, offered = last.of(owner).get(server.name), last.items_of(owner).get(server.name)
                if status.state == "connected":
                    tools, offered = _tools(server, pool, tools or (), owner), _items(server, status)
                elif status.state != "blocked":
                    failures.append(_failure(server, status, owner, kept=tools is not None))
                if tools is not None:
                    records.setdefault(owner, {})[server.name] = tools
                if offered:
                    items.setdefault(owner, {})[server.name] = offered
    snapshot = Snapshot(records, items)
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
        for server in sorted({*before.of(owner), *after.of(owner)}):
            old, new = record_in(before, owner, server), record_in(after, owner, server)
            added, changed, gone = new.beyond(old), old.changes(new), old.beyond(new)
            if changed or added or gone or old.exists != new.exists:
                kind: DriftKind = "added" if not old.exists else "changed" if new.exists else "removed"
                yield Drift(server, owner, kind, added, changed, gone)
