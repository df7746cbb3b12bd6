from pathlib import Path

from capgraph.executor.audit import AuditLog
from capgraph.system.folders import project_folder


def state(project, *parts):
    return Path(project_folder(str(project.root), *parts))


def audited(project):
    return list(AuditLog(str(state(project, "audit.jsonl"))).entries())
