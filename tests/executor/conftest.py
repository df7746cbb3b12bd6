import inspect
from contextlib import nullcontext

import pytest

from capgraph.core.agents import AgentDefinition, Launch
from capgraph.core.facts import Facts
from capgraph.core.graph import Node, Step, ToolGraph
from capgraph.core.messages import ToolCall, ToolResult
from capgraph.core.ports import Tool
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.executor.audit import AuditLog
from capgraph.executor.context import RunOptions
from capgraph.executor.executor import CallServices, Executor
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.store.store import Store
from capgraph.tools.builtins import builtin_tools
from capgraph.tools.search.tool_search import CallTool
from tests.support.judging import workspace_of


class Scripted(Tool):
    def __init__(self, name, work, schema, **fields):
        self.info = ToolInfo(spec=ToolSpec(name, "", schema), **fields)
        self.work = work
        self.received = []

    def is_concurrent(self, arguments, actions):
        return not arguments.get("alone")

    async def run(self, arguments, context):
        self.received.append(arguments)
        result = self.work(arguments, context)
        result = await result if inspect.isawaitable(result) else result
        return ToolResult.of(result) if isinstance(result, str) else result


class Bench:
    """A `Caller` whose every part a test can set, with the real built-in tools and an executor of its own."""

    history = None

    id, conversation_id = "worker-1", "c1"
    definition = AgentDefinition(name="worker")
    launch = Launch()
    policy = Policy()
    hooks = ()
    approver = user = sandbox = transcript_path = None
    servers = ()

    def __init__(self, root, state):
        self.root, self.spill_folder = root, f"{state}/results"
        self.workspace = workspace_of(root, readable=(f"{state}/results",))
        self.facts = Facts()
        self.tools = {tool.info.name: tool for tool in (*builtin_tools(), CallTool())}
        self.states = {}
        self.events, self.loaded = [], []
        self.audit = AuditLog(f"{state}/audit.jsonl")
        self.executor = Executor(CallServices("s1", self.audit, Store(str(root)), 60), parallel=4)

    def add(self, name, work=lambda arguments, context: "ok", *, schema=None, access="reads", **fields):
        self.tools[name] = Scripted(name, work, schema or {"type": "object"}, access=access, **fields)
        return self.tools[name]

    @property
    def graph(self):
        trail = (Step("pool", "a test's"),)
        nodes = tuple(
            Node(name, self.states.get(name, "loaded"), trail, tool.info) for name, tool in self.tools.items()
        )
        return ToolGraph(nodes, tuple(node.tool for node in nodes if node.state == "loaded"), servers=self.servers)

    async def run(self, *calls, graph=None, **options):
        calls = [ToolCall(f"c{number}", name, arguments) for number, (name, arguments) in enumerate(calls)]
        return await self.executor.run(self, graph or self.graph, calls, RunOptions(**options))

    async def call(self, tool, /, **arguments):
        return (await self.run((tool, arguments)))[0]

    @property
    def context(self):
        parts = {name: getattr(self, name) for name in ("policy", "workspace", "definition", "launch", "facts")}
        return AgentContext(**parts, has_background_approver=True)

    def apply(self, effects):
        self.facts = self.facts.after(effects)

    def running(self, call_id):
        return nullcontext()

    def resolve(self, name):
        return self.tools.get(name)

    def emit(self, event):
        self.events.append(event)

    def load(self, names):
        self.loaded += names

    def switch_mode(self, mode):
        self.launch = Launch(mode=mode or "default")

    def remember(self, rules):
        self.policy |= Policy(allow=rules)


@pytest.fixture
def bench(project, tmp_path):
    made = Bench(project.root, tmp_path / "state")
    yield made
    made.audit.close()
