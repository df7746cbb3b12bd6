"""The working tree against a git ref. Nothing of either is run."""

import os
from collections.abc import Iterator
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from capgraph.config.snapshot import Records, Snapshot
from capgraph.core.diagnostics import ConfigError, Diagnostic, Source
from capgraph.review.diff.agents import agent_states, definition_changes, tool_changes
from capgraph.review.diff.changes import Change, Cost, CostChange, Diff, ToolChange
from capgraph.review.diff.outside import outside_changes
from capgraph.review.diff.servers import in_force, server_changes
from capgraph.review.diff.settings import setting_changes
from capgraph.review.diff.sides import Side, read_side
from capgraph.review.diff.trees import Repository
from capgraph.review.reach import Owner, covering_for, servers_by_owner


async def diff(root: str, ref: str) -> Diff:
    """Raises `ConfigError` if the working tree is broken. A broken ref is reported as a widening instead."""
    root = os.path.realpath(root)
    repository = Repository(root)
    commit = repository.commit(ref)
    with TemporaryDirectory(prefix="capgraph-") as folder:
        scratch = os.path.join(os.path.realpath(folder), "side")
        before, after = read_side(commit, root, scratch), read_side(repository, root, scratch)
    if after.faults:
        raise ConfigError(after.faults)

    diagnostics = tuple(_diagnostics(before, after, ref))
    after = replace(after, snapshot=_with_lost_records(before, after))
    old, new = await agent_states(before), await agent_states(after)
    covering = covering_for(after.config, before.config)
    settings = [
        *_file_changes(before, after),
        *setting_changes(before.config, after.config, covering),
        *server_changes(before, after, None),
        *outside_changes(before.outside, after.outside),
    ]
    tools: list[ToolChange] = []
    costs: list[CostChange] = []
    for name in dict.fromkeys((*new, *old)):
        was, now = old.get(name), new.get(name)
        label = "main" if name is None else "main (agent)" if name == "main" else name
        tools += tool_changes(label, was, now)
        if name is not None:
            own = *definition_changes(was, now, covering), *(server_changes(before, after, name) if now else ())
            settings += (replace(change, agent=label) for change in own)
        cost = CostChange(label, was.cost if was else Cost(), now.cost if now else Cost())
        if cost.before != cost.after:
            costs.append(cost)
    return Diff(ref, commit.id, tuple(tools), tuple(settings), tuple(costs), diagnostics)


def _file_changes(before: Side, after: Side) -> Iterator[Change]:
    """Differences that no setting shows: in broken or unreadable files, in hosts' wiring, and in scripts."""
    for fault in before.faults:
        note = "what it allowed cannot be known"
        yield Change("file", "configuration", f"broken: {fault.message}", "sound", "widens", fault.source, note)
    for name in sorted({*before.unread, *after.unread}):
        old, new = before.unread.get(name), after.unread.get(name)
        if old != new:
            yield Change("file", f"file {name}", old, new, "widens", note="what it says cannot be compared")
    for name, part in sorted(before.wiring - after.wiring):
        yield Change("file", f"file {name}", f"capgraph's {part}", None, "widens", note="that host leaves the policy")
    for name in sorted(before.scripts.keys() & after.scripts.keys()):
        old, new = before.scripts[name], after.scripts[name]
        if old != new:
            yield Change("file", f"script {name}", old, new, "widens", note="a hook or a server runs it")


def _with_lost_records(before: Side, after: Side) -> Snapshot:
    """Restore the records deleted from the snapshot, since a server keeps its tools without one unless it is pinned."""

    def records(owner: Owner) -> Records:
        old, servers = before.snapshot.of(owner), in_force(after, owner).values()
        kept = {server.name: old[server.name] for server in servers if server.name in old and not server.pinned}
        return {**kept, **after.snapshot.of(owner)}

    return Snapshot({owner: records(owner) for owner in servers_by_owner(after.config)}, after.snapshot.items)


def _diagnostics(before: Side, after: Side, ref: str) -> Iterator[Diagnostic]:
    if before.is_empty:
        yield Diagnostic("note", f"{ref} has none of this project's files, so the defaults stand in for it")
    yield from (
        replace(fault, level="warning", message=f"at {ref}: {fault.message}", remedy=None) for fault in before.faults
    )
    for name in after.ignored:
        yield Diagnostic("warning", "not compared: git ignores it", Source(name), "commit it if it is the team's")
    for name, where in {**before.unread, **after.unread}.items():
        yield Diagnostic("warning", f"not read: it is {where}", Source(name), "keep the file in the repository")
    for owner in servers_by_owner(after.config):
        for name, server in in_force(after, owner).items():
            if name not in after.snapshot.of(owner):
                message = f"server {name} is not in the snapshot, so changes to its tools cannot be listed"
                yield Diagnostic("note", message, server.source, "run `capgraph snapshot`")
            elif name in in_force(before, owner) and name not in before.snapshot.of(owner):
                yield Diagnostic("note", f"server {name} was not recorded at {ref}, so all its tools count as gained")
