"""A policy and a scratch project, for deciding calls without a session."""

import os

from capgraph.core.actions import Reads, Writes
from capgraph.core.agents import AgentDefinition, Launch
from capgraph.core.calls import PreparedCall
from capgraph.core.graph import plain_name
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.core.workspace import Workspace
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.system.files import LocalFiles

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))


def info(name, access="actions", **fields):
    return ToolInfo(spec=ToolSpec(name, "", {}), access=access, **fields)


def mcp_info(server, raw, name=None, **fields):
    fields = {"origin": "mcp", "access": "unknown", **fields}
    return info(name or plain_name(f"mcp__{server}__{raw}"), server=server, raw_name=raw, **fields)


def rules(*texts, **where):
    return tuple(parse_rule(text, **where) for text in texts)


def workspace_of(root, **fields):
    return Workspace(str(root), os.environ["HOME"], LocalFiles(), **fields)


class Judge:
    def __init__(self, root, *, mode="default", read_only=False, tools=None, disallowed=(), folders=None, **policy):
        self.root = root
        self.policy = Policy(**policy)
        self.launch = Launch(mode=mode, read_only=read_only)
        self.agent = AgentDefinition(name="worker", tools=tools and rules(*tools), disallowed=rules(*disallowed))
        self.workspace = workspace_of(root, **(folders or {}))

    def __call__(self, tool, *actions, **arguments):
        tool = info(tool) if isinstance(tool, str) else tool
        return decide(PreparedCall(tool, arguments, actions), self.context)

    @property
    def context(self):
        return AgentContext(policy=self.policy, definition=self.agent, launch=self.launch, workspace=self.workspace)

    def path(self, name):
        return os.path.normpath(os.path.join(self.root, name))

    def read(self, name, tool="Read"):
        return self(tool, Reads(self.path(name))).verdict

    def write(self, name, tool="Write"):
        return self(tool, Writes(self.path(name))).verdict

    def actions(self, command):
        from capgraph.shell.analysis import analyse

        return analyse(command, cwd=str(self.root), workspace=self.workspace)

    def bash(self, command, *more):
        return self("Bash", *self.actions(command), *more, command=command)
