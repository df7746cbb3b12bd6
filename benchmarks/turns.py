"""What building one request costs, beside the official anthropic SDK preparing the same body in the same run.

    python benchmarks/turns.py [TURNS]

Nothing is sent: the SDK's time is that of `messages.create` over a transport that answers at once.
"""

import statistics
import sys
import time

import anthropic
import httpx2
from msgspec import json

from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer, Prompt, Reply, Text, ToolCall, ToolResult
from capgraph.core.settings import Abilities, Model
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.wire.thread import Thread

MODEL = Model("anthropic", "a-model", Abilities(deferral="reference"))
ANSWER = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": {}}


def tools(count):
    properties = {name: {"type": "string", "description": f"The {name} to use."} for name in ("id", "path", "query")}
    schema = {"type": "object", "properties": properties, "required": ["id"]}
    specs = (ToolSpec(f"mcp__s{n // 50}__tool_{n}", f"Does job {n}, and reports on it.", schema) for n in range(count))
    return tuple(ToolInfo(spec=spec, origin="mcp", server=spec.name.split("__")[1]) for spec in specs)


def ours(graph, turns):
    """The milliseconds of each turn, and the last body."""
    thread, times = Thread(MODEL, "Be brief."), []
    thread.append(Prompt((Text("Begin."),)))
    for turn in range(turns):
        started = time.process_time()
        body = thread.prepare(graph).body
        thread.append(Reply((ToolCall(f"call_{turn}", "Read", {"file_path": "a.txt"}),), "calls"))
        thread.append(Answer(f"call_{turn}", ToolResult.of("A line of the file.\n" * 20)))
        times.append((time.process_time() - started) * 1000)
    return times, body


def sdk(body):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=ANSWER))
    client = anthropic.Anthropic(api_key="none", http_client=httpx2.Client(transport=transport))
    arguments, times = {**json.decode(body), "stream": False}, []
    for _ in range(5):
        started = time.process_time()
        client.messages.create(**arguments)
        times.append((time.process_time() - started) * 1000)
    return statistics.median(times)


def main(turns=1000):
    graphs = {
        "1,000 loaded": ToolGraph(resident=tools(1000)),
        "10,000 deferred": ToolGraph(resident=tools(1), deferrable=tools(10_000), deferral="reference"),
    }
    print(f"{'CPU ms a turn':16}{'first':>8}{'early':>8}{f'at {turns}':>9}{'SDK then':>10}{'ratio':>8}")
    for name, graph in graphs.items():
        times, body = ours(graph, turns)
        early, late, theirs = statistics.median(times[1:21]), statistics.median(times[-20:]), sdk(body)
        print(f"{name:16}{times[0]:8.2f}{early:8.3f}{late:9.3f}{theirs:10.1f}{theirs / late:7.0f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
