"""`capgraph snapshot`."""

import os
import sys
from collections import Counter
from collections.abc import Iterator

import click

from capgraph.cli.decorators import json_option
from capgraph.cli.output import FAILED, diagnostic_json, eprint, one_line, print_json
from capgraph.cli.project import Project, pass_project
from capgraph.cli.running import run_async
from capgraph.config.load import Overrides, configure
from capgraph.config.scopes import SNAPSHOT_FILE
from capgraph.config.snapshot import Snapshot, read_snapshot
from capgraph.core.text import counted, some
from capgraph.mcp.protocol import ITEM_LISTS
from capgraph.review.recording import Drift, record
from capgraph.system.files import write_atomic


@click.command()
@click.option("--check", is_flag=True, help="Write nothing, and exit 1 if a server differs from its record.")
@click.option("--all", "personal", is_flag=True, help="Record your own servers too, besides the project's.")
@click.option("--settings", "settings_files", type=click.Path(), multiple=True, help="One more settings file.")
@click.option("--mcp-config", "mcp_files", type=click.Path(), multiple=True, help="One more file of MCP servers.")
@json_option
@pass_project
def command(
    project: Project,
    check: bool,
    personal: bool,
    settings_files: tuple[str, ...],
    mcp_files: tuple[str, ...],
    as_json: bool,
) -> None:
    """Record what every server offers in capgraph.snapshot.json, for --offline, diff, and lazy and pinned servers.

    The file holds no command, URL or secret: commit it. A server that fails keeps its old record, and the exit
    status is then 1.
    """
    overrides = Overrides(settings_files=settings_files, mcp_files=mcp_files)
    config = configure(project.root, overrides, trust=project.trust)
    path = os.path.join(config.workspace.root, SNAPSHOT_FILE)
    recording = run_async(record(config, read_snapshot(path), personal=personal))
    written = not check and bool(recording.drift or (recording.complete and not os.path.exists(path)))
    if written:
        write_atomic(path, recording.snapshot.encode())
    diagnostics = (*config.diagnostics, *recording.diagnostics)
    if as_json:
        print_json({"written": written, "drift": recording.drift, "diagnostics": [*map(diagnostic_json, diagnostics)]})
    else:
        eprint(*diagnostics)
        for drift in recording.drift:
            print(one_line(_describe(drift)))
        if written:
            print(f"Wrote {SNAPSHOT_FILE}: {_size(recording.snapshot)}.")
        elif recording.drift:
            print(f"{SNAPSHOT_FILE} is out of date. Review the change, then run `capgraph snapshot`.")
        elif recording.complete:
            print(f"{SNAPSHOT_FILE} is up to date: {_size(recording.snapshot)}.")
    sys.exit(FAILED if not recording.complete or (check and recording.drift) else 0)


def _describe(drift: Drift) -> str:
    name = drift.server + (f" (of agent {drift.agent})" if drift.agent else "")
    if drift.change == "changed":
        return f"~ {name}: {'; '.join(_differences(drift))}"
    kinds = Counter(
        kind if (kind := label.partition(" ")[0]) in ITEM_LISTS and kind != label else "tool" for label in drift.new
    )
    sizes = [counted(kinds[kind], kind) for kind in ("tool", *ITEM_LISTS) if kinds[kind] or kind == "tool"]
    return f"+ {name}: {', '.join(sizes)}" if drift.change == "added" else f"- {name}"


def _differences(drift: Drift) -> Iterator[str]:
    changed = [f"{tool} ({', '.join(fields)})" for tool, fields in drift.changed.items()]
    for kind, names in (("new", drift.new), ("changed", changed), ("gone", drift.gone)):
        if names:
            yield f"{kind}: {some(list(names))}"


def _size(snapshot: Snapshot) -> str:
    records = [tools for servers in (snapshot.servers, *snapshot.agents.values()) for tools in servers.values()]
    return f"{counted(len(records), 'server')}, {counted(sum(map(len, records)), 'tool')}"
