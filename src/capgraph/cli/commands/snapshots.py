"""`snapshot` records the servers' tools, and `diff` compares two revisions by those records."""

import os
import sys
from collections import Counter
from collections.abc import Iterator

import click
from msgspec.structs import asdict

from capgraph.cli.event_loop import run_async
from capgraph.cli.options import Project
from capgraph.cli.output import FAILED, diagnostic_json, eprint, has_colour, location, one_line, print_json
from capgraph.cli.parameters import json_option, mcp_config_option, pass_project, settings_option
from capgraph.config.load import Overrides
from capgraph.config.scopes import SNAPSHOT_FILE
from capgraph.config.snapshot import Snapshot, read_snapshot
from capgraph.core.text import counted, some
from capgraph.core.tools import Json
from capgraph.mcp.protocol import ITEM_LISTS
from capgraph.review.diff.changes import Diff, Effect
from capgraph.review.diff.compare import diff as compare
from capgraph.review.diff.render import as_markdown, as_text
from capgraph.review.recording import Drift, record
from capgraph.system.files import write_atomic

_COLOURS: dict[Effect, str] = {"widens": "red", "narrows": "green", "neutral": "cyan"}


@click.command()
@click.option("--check", is_flag=True, help="Write nothing, and exit 1 if a server differs from its record.")
@click.option("--all", "personal", is_flag=True, help="Record your own servers too, besides the project's.")
@settings_option
@mcp_config_option
@json_option
@pass_project
def snapshot(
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
    config = project.config(Overrides(settings_files=settings_files, mcp_files=mcp_files))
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
    records = [tools for servers in snapshot.tools.values() for tools in servers.values()]
    return f"{counted(len(records), 'server')}, {counted(sum(map(len, records)), 'tool')}"


@click.command()
@click.argument("ref")
@click.option("--format", "form", type=click.Choice(("text", "json", "markdown")), help="Default: text.")
@click.option("--fail-on", type=click.Choice(("widen", "change")), help="Exit 1 if anything gains power, or changes.")
@click.option("--offline", is_flag=True, expose_value=False, help="Always so: it goes by the snapshots.")
@json_option
@pass_project
def diff(project: Project, ref: str, form: str | None, fail_on: str | None, as_json: bool) -> None:
    """Compare what the agents may do in the working tree with what they might at a git REF.

    Both sides are read as if trusted, from the project's files and its snapshot alone. Nothing of either is run.
    """
    if as_json and form not in (None, "json"):
        raise click.UsageError(f"Give either --json or --format {form}.")
    found = run_async(compare(project.root, ref))
    if as_json or form == "json":
        print_json(_diff_json(found))
    else:
        eprint(*found.diagnostics)
        print(as_markdown(found) if form == "markdown" else as_text(found, _painted))
    if (fail_on == "widen" and found.widens) or (fail_on == "change" and found.effects):
        sys.exit(FAILED)


def _painted(effect: Effect, word: str) -> str:
    return click.style(word, fg=_COLOURS[effect], bold=True) if has_colour() else word


def _diff_json(found: Diff) -> Json:
    return {
        "ref": found.ref,
        "commit": found.commit,
        "widens": found.widens,
        "changes": found.tools,
        "settings": [asdict(change) | {"source": location(change.source)} for change in found.settings],
        "tokens": found.costs,
        "diagnostics": [diagnostic_json(diagnostic) for diagnostic in found.diagnostics],
    }
