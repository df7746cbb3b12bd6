"""`capgraph prune`."""

import time
from contextlib import closing

import click

from capgraph.cli.project import Project, pass_project
from capgraph.config.load import Overrides, configure
from capgraph.core.text import counted
from capgraph.executor.audit import AuditLog
from capgraph.store.store import Store
from capgraph.system.folders import project_folder


@click.command()
@click.option("--older-than", "days", metavar="DAYS", type=click.IntRange(min=0), required=True, help="What goes.")
@pass_project
def command(project: Project, days: int) -> None:
    """Delete old conversations, of every principal, and old lines of the audit log and the network log.

    A conversation that is open, or that waits for an approval, stays.
    """
    config, before = configure(project.root, Overrides(), trust=project.trust), time.time() - days * 86_400
    root = config.workspace.root
    with closing(Store(root, config.store_url, config.store.prefix)) as store:
        conversations = store.prune(before)
    lines = 0
    for name in ("audit.jsonl", "network.jsonl"):
        with closing(AuditLog(project_folder(root, name))) as log:
            lines += log.prune(before)
    print(f"Deleted {counted(len(conversations), 'conversation')} and {counted(lines, 'line')} of the logs.")
