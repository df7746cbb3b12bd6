"""A tool on its own, with no policy or executor around it."""

import asyncio

import jsonschema_rs
import pytest

from capgraph.core.agents import Launch
from capgraph.core.facts import Facts
from capgraph.core.messages import ToolResult
from capgraph.core.ports import ToolError
from capgraph.core.rules import Decision
from capgraph.core.workspace import Workspace
from capgraph.system.files import LocalFiles
from capgraph.tools.builtins import builtin_tools

TOOLS = {tool.info.name: tool for tool in builtin_tools()}


class Bench:
    """The `Context` of a call, which records what the tool asks of it."""

    actions = ()
    sandbox = None
    user = None
    direct = True

    def __init__(self, root, home):
        self.workspace = Workspace(str(root), str(home), LocalFiles())
        self.facts = Facts(cwd=str(root))
        self.launch = Launch()
        self.may_read = lambda path: True
        self.allows = lambda action: True
        self.asked, self.modes, self.reports, self.tasks = [], [], asyncio.Queue(), []

    @property
    def cwd(self):
        return self.facts.cwd

    def report(self, effects):
        self.facts = self.facts.after(effects)

    async def authorise(self, action):
        self.asked.append(action)
        return Decision("allow" if self.allows(action) else "deny")

    def progress(self, message=None, done=None, total=None):
        self.reports.put_nowait(message)

    def switch_mode(self, mode):
        self.modes.append(mode)

    def start_task(self, description, work):
        self.tasks.append(asyncio.ensure_future(work(self.reports.put_nowait)))
        return f"task{len(self.tasks)}"

    def describe(self, name, /, **arguments):
        return TOOLS[name].actions(TOOLS[name].normalise(arguments, self), self)

    def preview(self, name, /, **arguments):
        return TOOLS[name].preview(TOOLS[name].normalise(arguments, self), self)

    async def call(self, tool, /, **arguments):
        tool = TOOLS[tool] if isinstance(tool, str) else tool
        arguments = tool.normalise(arguments, self)
        jsonschema_rs.validate(tool.schema, arguments)
        try:
            return await tool.run(arguments, self)
        except ToolError as error:
            return ToolResult.error(str(error))

    async def text(self, tool, /, **arguments):
        result = await self.call(tool, **arguments)
        assert not result.is_error, result.text
        return result.text

    async def error(self, tool, /, **arguments):
        result = await self.call(tool, **arguments)
        assert result.is_error, result.text
        return result.text


@pytest.fixture
def bench(project, home):
    return Bench(project.root, home)


PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000b49444154789c6360000200000500017a5eab3f0000000049454e44ae426082"
)
