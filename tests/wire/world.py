"""Servers that come and go, and a conversation with the strict mock, without HTTP or an event loop."""

import asyncio
import tempfile
from functools import cache

from msgspec import json

from capgraph import Session
from capgraph.assembly.assemble import assemble
from capgraph.core.agents import Launch
from capgraph.core.messages import Answer, Prompt, Text, ToolResult
from capgraph.core.settings import Environment, ModelSettings, SearchSettings
from capgraph.core.tools import Catalogue, ServerStatus, ToolInfo, ToolSpec
from capgraph.policy.policy import Policy
from capgraph.wire.formats.registry import CODECS
from capgraph.wire.message_thread import Entry, Thread
from capgraph.wire.models import resolve_model
from tests.support.models import MockModel, call


def model_of(format, id, **abilities):
    return resolve_model(ModelSettings(abilities={"*": abilities}), SearchSettings(), format=format, id=id)


KINDS = {
    "reference": model_of("anthropic", "claude-opus-5-5"),
    "reference-unbound": model_of("anthropic", "claude-sonnet-4-6"),
    "append-bound": model_of("anthropic", "claude-opus-5-5", deferral="append"),
    "dispatch-bound": model_of("anthropic", "claude-fable-5-2", deferral="dispatch"),
    "client-search": model_of("openai-responses", "gpt-5.6-sol"),
    "append-responses": model_of("openai-responses", "gpt-5"),
    "append": model_of("openai-chat", "local-model"),
    "append-limited": model_of("openai-chat", "gpt-5", max_tools=6),
    "dispatch": model_of("openai-chat", "local-model", deferral="dispatch"),
}


def spec(name, field="text"):
    return ToolSpec(name, f"Does {name}.", {"type": "object", "properties": {field: {"type": "string"}}})


@cache
def search_tools():
    """ToolSearch and CallTool, as a session defines them."""

    async def tools():
        with tempfile.TemporaryDirectory() as root:
            async with Session(root, dispatch=True) as session:
                return {node.name: node.tool for node in (await session.agent()).graph.nodes}

    found = asyncio.run(tools())
    return found["ToolSearch"], found["CallTool"]


class World:
    def __init__(self, **servers):
        self.servers = {server: dict.fromkeys(tools, "text") for server, tools in servers.items()}
        self.down, self.resident, self.denied = set(), set(), set()
        self.purposes = {}
        self.mode, self.role = "default", "main"

    def tools(self):
        yield from (*search_tools(), ToolInfo(spec=spec("Read")), ToolInfo(spec=spec("ExitPlanMode")))
        for server, tools in self.servers.items():
            for name, field in () if server in self.down else tools.items():
                more = {"server": server, "raw_name": name, "always_load": server in self.resident}
                yield ToolInfo(spec=spec(f"mcp__{server}__{name}", field), origin="mcp", **more)

    def graph(self, model, loaded=()):
        states = {server: "failed" if server in self.down else "connected" for server in self.servers}
        servers = tuple(ServerStatus(name, state, purpose=self.purposes.get(name)) for name, state in states.items())
        environment, policy = Environment(abilities=model.abilities), Policy(deny=sorted(self.denied))
        launch = Launch(self.role, self.mode)
        return assemble(Catalogue(tuple(self.tools()), servers), environment, policy, launch=launch, loaded=loaded)


class Talk:
    """After each step, `request` is what the mock made of the last request, and `broke` what the thread said of it."""

    def __init__(self, kind, world, system="Be brief.", **options):
        self.world, self.mock, self.lines = world, MockModel(), []
        self.thread = Thread(KINDS[kind], system, record=self.record, **options)
        self.thread.append(Prompt((Text("Begin."),)))

    def record(self, entry):
        self.lines.append(json.encode(entry))

    @property
    def graph(self):
        return self.world.graph(self.thread.model, self.thread.found)

    def prepare(self):
        return self.thread.prepare(self.graph)

    def ask(self, reply):
        prepared, format = self.prepare(), self.thread.model.format
        self.reply = CODECS[format].read_reply(self.mock.answer(format, prepared.body, reply))
        self.request, self.broke = self.mock.requests[-1], prepared.broke
        self.thread.append(self.reply)
        return self.reply

    def use(self, name="Read", result=None, times=1):
        for each in self.ask([call(name, text="a")] * times).calls:
            self.thread.append(Answer(each.id, result or ToolResult.of("It worked.")))
        return self.request

    def search(self, *names):
        return self.use("ToolSearch", ToolResult((Text(f"{len(names)} found."),), found=names))

    def chat(self):
        self.ask("Done.")
        self.thread.append(Prompt((Text("More."),)))
        return self.request

    def restored(self, kind=None, system=None, lines=None):
        entries = [json.decode(line, type=Entry) for line in (self.lines if lines is None else lines)]
        model = KINDS[kind] if kind else self.thread.model
        return Thread.restore(model, system or self.thread.system, entries, record=self.record)


def extends(before, after):
    """Whether the provider's cache of one request serves all of it in the other."""
    return before.prefixes[-1][0] in {key for key, _, _ in after.prefixes}
