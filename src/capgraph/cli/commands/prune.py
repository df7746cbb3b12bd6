"""`capgraph prune`."""

import time
from contextlib import closing

import click

from capgraph.cli.inspection import open_store
from capgraph.cli.options import Project
from capgraph.cli.parameters import pass_project
from capgraph.core.text import counted
from capgraph.executor.audit import AuditLog
from capgraph.system.folders import project_folder


@click.command()
@click.option("--older-than", "days", metavar="DAYS", type=click.IntRange(min=0), required=True, help="What goes.")
@pass_project
def prune(project: Project, days: int) -> None:
    """Delete old conversations, of every principal, and old lines of the audit log and the network log.

    A conversation that is open, or that waits for an approval, stays.
    """
    before = time.time() - days * 24 * 3600
    with closing(open_store(project.config())) as store:
        conversations = store.prune(before)
    lines = 0
    for name in ("audit.jsonl", "network.jsonl"):
        with closing(AuditLog(project_folder(project.root, name))) as audit:
            lines += audit.prune(before)
    print(f"Deleted {counted(len(conversations), 'conversation')} and {counted(lines, 'line')} of the logs.")
