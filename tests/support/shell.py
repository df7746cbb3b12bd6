"""The folder and the policies of the labelled shell cases, and the verdict on a command there."""

import json
from pathlib import Path

from capgraph.core.agents import Launch
from capgraph.core.calls import PreparedCall
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.core.workspace import Workspace
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.policy import Policy
from capgraph.shell.analysis import analyse
from capgraph.system.files import LocalFiles

CASES = json.loads((Path(__file__).parents[1] / "shell/cases.json").read_text())
POLICIES = {name: Policy(**rules) for name, rules in CASES["policies"].items()}
BASH = ToolInfo(spec=ToolSpec("Bash", "", {}), access="actions", main_field="command")


def furnish(folder):
    """A workspace that holds the files which the cases speak of."""
    root = Path(folder).resolve() / "project"
    for name in [*CASES["files"], ".git/config"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x\n")
    return Workspace(str(root), str(root.parent / "home"), LocalFiles())


def decision(command, policy, workspace, *, mode="default", programs=None):
    actions = analyse(command, cwd=workspace.root, workspace=workspace, programs=programs or {})
    context = AgentContext(policy=policy, launch=Launch(mode=mode), workspace=workspace)
    return decide(PreparedCall(BASH, {"command": command}, actions), context)
