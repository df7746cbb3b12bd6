"""Whatever happens around a conversation, the strict mock takes the next request."""

import os
import random

import pytest
from msgspec import json

from capgraph.core.messages import Answer, Image, Notice, Prompt, Text, ToolResult
from capgraph.wire.sdk_thread import SdkThread
from tests.support.images import image
from tests.support.models import MockModel, Say, call
from tests.wire.world import KINDS, Talk, World, extends

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 12))
NAMES = [f"mcp__{server}__{tool}" for server in ("cal", "db", "git") for tool in ("add", "get", "put")]
RESULTS = [
    ToolResult(),
    ToolResult.error(" "),
    ToolResult((image(), Text(""))),
    ToolResult((image(),), is_error=True),
    ToolResult((Image("image/svg+xml", "aGk="),), structured={"a": 1}),
]


def new_world():
    world = World(**dict.fromkeys(("cal", "db", "git"), ("add", "get", "put")))
    world.role = "subagent"  # so that plan mode changes its tools
    return world


def disturb(world, rng):
    server = rng.choice(list(world.servers))
    match rng.randrange(9):
        case 0 | 1 | 2:
            world.down ^= {server}
        case 3 | 4:
            world.servers[server][rng.choice(("add", "get", "put"))] = rng.choice(("text", "body", "id"))
        case 5:
            world.denied = set(rng.sample([*NAMES, "ToolSearch", "Read"], rng.randrange(3)))
        case 6:
            world.mode = rng.choice(("plan", "default"))
        case 7:
            world.resident = {server} - world.resident
        case 8:
            world.servers[server].pop(rng.choice(("add", "get", "put")), None)


def findable(graph, rng):
    names = [tool.name for tool in graph.deferrable]
    return tuple(rng.sample(names, min(len(names), rng.randrange(4))))


def check_offer(request, graph):
    removed = {node.name for node in graph.nodes if node.state == "removed"}
    assert not removed & {*request.tools, *request.schemas}
    assert request.tools[: len(graph.resident)] == [tool.name for tool in graph.resident]
    for tool in graph.resident + (() if graph.deferral == "dispatch" else graph.found):
        assert request.schemas[tool.name] == tool.spec.input_schema


def play(talk, rng):
    match rng.randrange(8):
        case 0 | 1 | 2:
            talk.search(*findable(talk.graph, rng))
        case 3:
            talk.use(rng.choice([*NAMES, "no such tool!"]), rng.choice(RESULTS), times=rng.choice((1, 2, 11)))
        case 4:
            talk.use(rng.choice(talk.thread.found or NAMES))
        case 5:
            talk.chat()
        case 6:  # a crash before the results
            talk.ask([call("ToolSearch", query="x"), call("Read", '{"cut')])
        case 7:
            talk.ask(Say(rng.choice(("", "Half")), stop="length"))


def upset(talk, rng):
    match rng.randrange(14):
        case 0:
            talk.lines = []
            talk.thread = talk.thread.fork(record=talk.record)
        case 1 | 2:
            talk.thread = talk.restored()
        case 3:
            talk.thread = talk.restored(rng.choice(list(KINDS)), rng.choice(("Be brief.", "Be kind.")))
        case 4:
            talk.thread.restart([Prompt((Text("So far."),)), *talk.thread.messages[-rng.randrange(1, 5) :]])
        case 5:  # a request that failed
            broke = talk.prepare().broke
            talk.thread.append(Notice("Again."))
            return broke
    return None


@pytest.mark.spec("R42")
@pytest.mark.parametrize("kind", KINDS)
def test_no_request_is_refused_and_no_prefix_breaks_unannounced(kind):
    for seed in range(ROUNDS):
        rng, talk, before = random.Random(f"{kind}{seed}"), Talk(kind, new_world()), None
        for _ in range(20):
            broke = upset(talk, rng)
            if rng.random() < 0.4:
                disturb(talk.world, rng)
            graph = talk.graph
            play(talk, rng)
            check_offer(talk.request, graph)
            assert before is None or broke or talk.broke or extends(before, talk.request), seed
            before = talk.request
        assert talk.prepare().body == talk.restored().prepare(talk.graph).body, seed


@pytest.mark.parametrize("kind", ["reference", "append-bound", "client-search"])
def test_a_transcript_cut_at_any_line_resumes(kind):
    for seed in range(max(1, ROUNDS // 6)):
        rng, talk = random.Random(seed), Talk(kind, new_world())
        for _ in range(10):
            disturb(talk.world, rng)
            play(talk, rng)
        lines = list(talk.lines)
        for end in range(len(lines)):
            talk.thread = talk.restored(lines=lines[:end])
            graph = talk.graph
            check_offer(talk.chat(), graph)


@pytest.mark.parametrize("kind", KINDS)
def test_no_request_of_a_callers_own_loop_is_refused(kind):
    model = KINDS[kind]
    as_sent = {
        "anthropic": lambda reply: [{"role": "assistant", "content": reply["content"]}],
        "openai-responses": lambda reply: reply["output"],
        "openai-chat": lambda reply: [reply["choices"][0]["message"]],
    }[model.format]
    for seed in range(ROUNDS):
        rng, world, overlay, mock = random.Random(f"{kind}{seed}"), new_world(), SdkThread(model), MockModel()
        messages, before = [{"role": "user", "content": "Begin."}], None
        for _ in range(14):
            if rng.random() < 0.4:
                disturb(world, rng)
            if rng.random() < 0.05:
                messages[0] = {"role": "user", "content": f"Begin {rng.random()}."}
            graph = world.graph(model, overlay.found_in(messages))
            body = {**overlay.request(graph, messages), "model": model.id, "max_tokens": 9}
            name = rng.choice(["ToolSearch", "ToolSearch", "Read", *overlay.found_in(messages)[-1:]])
            reply = mock.answer(model.format, json.encode(body), call(name, query="x"))
            request = mock.requests[-1]
            check_offer(request, graph)
            assert before is None or overlay.broke or extends(before, request), seed
            found = findable(graph, rng) if name == "ToolSearch" else ()
            result = ToolResult((Text("Found."),), found=found) if found else rng.choice(RESULTS)
            answers = [Answer(each.id, result) for each in overlay.calls(reply)]
            messages += [*as_sent(reply), *overlay.results(graph, answers)]
            assert set(found) <= set(overlay.found_in(messages))
            before = request
