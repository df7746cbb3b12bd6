"""Real cached tokens on llama.cpp over a run with searches, for each kind of deferral that any model can use.

The model's turns are scripted, so that every strategy has the same conversation. Each request is really sent, asking
for one token, and the figures are the server's own.
"""

import os

from benchmarks.measure import Row, Skip
from capgraph.assembly.assemble import assemble
from capgraph.core.messages import Answer, Prompt, Reply, Text, ToolCall, ToolResult, Usage
from capgraph.core.settings import Abilities, Environment, Model, ModelSettings
from capgraph.core.tools import Catalogue, ServerStatus, ToolInfo, ToolSpec
from capgraph.policy.policy import Policy
from capgraph.providers.http import HttpClient
from capgraph.search.index import Index
from capgraph.tools.builtins import CallTool, ToolSearch
from capgraph.tools.search.indexes import search_result
from capgraph.wire.message_thread import Thread

THINGS = {"calendar": "event", "mail": "message", "tracker": "ticket", "wiki": "page", "billing": "invoice"}
VERBS = ("create", "get", "list", "update", "delete", "archive", "share", "export")
WANTED = ("mcp__tracker__get_ticket", "mcp__wiki__get_page", "mcp__calendar__list_event", "mcp__mail__get_message")
RECORD = "The release is planned for Friday, once the migration has been reviewed and the rollback is rehearsed. " * 8


def catalogue():
    def tool(server, verb, thing):
        fields = {"id": f"The id of the {thing}.", "workspace": f"The workspace that holds the {thing}."}
        properties = {name: {"type": "string", "description": text} for name, text in fields.items()}
        schema = {"type": "object", "properties": properties, "required": ["id"]}
        spec = ToolSpec(f"mcp__{server}__{verb}_{thing}", f"{verb.title()} a {thing} in the {server}.", schema)
        return ToolInfo(spec=spec, origin="mcp", server=server, raw_name=f"{verb}_{thing}")

    tools = [tool(server, verb, thing) for server, thing in THINGS.items() for verb in VERBS]
    servers = tuple(ServerStatus(name, "connected") for name in THINGS)
    return Catalogue((ToolSearch.info, CallTool.info, *tools), servers)


async def run(url, deferral):
    """The usage of each request."""
    abilities, tools = Abilities(deferral=deferral), catalogue()
    # The strategy opens the system prompt, so that no run starts on the cache of the one before.
    thread = Thread(Model("openai-chat", "smollm2", abilities), f"{deferral}: you are an assistant.", max_tokens=1)
    provider, usages = HttpClient("openai-chat", ModelSettings(base_url=f"{url}/v1")), []

    async def ask():
        graph = assemble(tools, Environment(abilities=abilities), Policy(), loaded=thread.found)
        usages.append((await provider.complete(thread.prepare(graph))).usage)
        return graph

    def act(name, arguments, result):
        call = ToolCall(f"call_{len(usages)}", name, arguments)
        thread.append(Reply((call,), "calls"))
        thread.append(Answer(call.id, result))

    thread.append(Prompt((Text("When is the release? Check the ticket, the wiki, the calendar and my mail."),)))
    for name in WANTED:
        if deferral != "none":
            graph, query = await ask(), f"select:{name}"
            indexes = {"deferrable": Index(graph.deferrable), "resident": Index(graph.resident)}
            act("ToolSearch", {"query": query}, search_result(graph, query, [graph.by_name[name].tool], **indexes))
        await ask()
        call = ("CallTool", {"name": name, "arguments": {"id": "7"}}) if deferral == "dispatch" else (name, {"id": "7"})
        act(*call, ToolResult.of(RECORD))
    await ask()
    await provider.aclose()
    return usages


async def rows():
    if not (url := os.environ.get("LOCAL_MODEL_URL")):
        raise Skip("it needs llama.cpp: `scripts/local-model/serve.py python -m benchmarks.run cache`")

    async def figures(deferral):
        usages = await run(url, deferral)
        total = sum(usages, Usage())
        return {"Sent": total.input, "Computed": total.input - total.cached, "Last prompt": usages[-1].input}

    plain = await figures("none")
    for deferral in ("append", "dispatch"):
        for title, tokens in (await figures(deferral)).items():
            yield Row(f"{title}, `{deferral}`", "tokens", tokens, "no deferral", plain[title])
