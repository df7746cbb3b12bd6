import asyncio
import json
import os
import random

import msgspec
import pytest

from capgraph.mcp.faults import Refusal
from capgraph.mcp.framing import Framer
from capgraph.mcp.peer import RpcPeer

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
JUNK = [
    b"{",
    b"}",
    b'"',
    b"\n",
    b"\r\n",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"log: ",
    b'{"id": 1}',
    b'{"id":',
    b"[",
    b"\\",
    b"\0",
]


def read(*chunks):
    messages = []
    framer = Framer(messages.append, lambda junk: None)
    for chunk in chunks:
        framer.feed(chunk)
    return messages


def test_messages_survive_any_junk_and_any_chunking():
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        sent, stream = [], b""
        for number in range(rng.randint(1, 5)):
            fields = [("jsonrpc", "2.0"), ("id", number), ("result", {"id": 9, "text": '天 {"jsonrpc": "2.0"}\n'})]
            sent.append(dict(rng.sample(fields, 3)))
            stream += b"".join(rng.choices(JUNK, k=rng.randint(0, 4)))
            stream += json.dumps(sent[-1], ensure_ascii=rng.random() < 0.5).encode() + rng.choice(
                [b"\n", b"\r\n", b" bye\n"]
            )
        cuts = sorted(rng.choices(range(len(stream)), k=4))
        chunks = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(*chunks) == sent, seed


@pytest.mark.parametrize(
    ("value", "read_as"),
    [(b"NaN", None), (b"1e999", None), (rb'"\ud800"', "?"), (b'"\xff"', "\ufffd"), (b'"a\tb"', "a\tb")],
)
def test_what_json_forbids_is_made_safe_to_send_on(value, read_as):
    [message] = read(b'{"jsonrpc": "2.0", "id": 1, "result": {"v": %s}}\n' % value)
    assert msgspec.json.decode(msgspec.json.encode(message))["result"] == {"v": read_as}


def test_a_batch_is_taken_apart():
    assert [message["id"] for message in read(b'[{"jsonrpc": "2.0", "id": 1}, {"jsonrpc": "2.0", "id": 2}]\n')] == [
        1,
        2,
    ]


@pytest.mark.parametrize("junk", [b"", b"junk "])
@pytest.mark.parametrize("depth", [900, 50_000])
def test_nesting_too_deep_to_parse_costs_only_itself(junk, depth):
    [message] = read(junk + b'{"jsonrpc": "2.0", "result": [%s, "]kept"]}\n' % (b"[" * depth + b"]" * depth))
    assert message["result"][1] == "]kept"


async def test_no_shape_of_message_upsets_the_peer():
    async def answer(method, params):
        return {}

    peer = RpcPeer(answer, lambda method, params: None)
    peer.send = lambda message, headers: None
    values = [None, True, 1, 1.5, "1", "²", "9" * 5000, [], {}, "notifications/progress", "notifications/cancelled"]
    values += [{key: value} for key in ("progressToken", "requestId", "code") for value in values]
    rng = random.Random(0)
    for _ in range(ROUNDS * 10):
        peer.receive({key: rng.choice(values) for key in rng.sample(["id", "method", "params", "result", "error"], 3)})
    assert not peer.closed.done()


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ({"id": None, "error": {"code": -32700, "message": "Parse error"}}, "error -32700: Parse error"),
        ({"id": 1, "error": "boom"}, "an error: boom"),
        ({"id": 1, "error": {"code": -32042, "data": {"elicitations": [{"url": "https://a.test"}]}}}, "open https://a"),
    ],
)
async def test_an_error_reaches_its_call_with_what_can_be_done(reply, said):
    peer = RpcPeer(None, None)
    peer.send = lambda message, headers: asyncio.get_running_loop().call_soon(peer.receive, reply)
    with pytest.raises(Refusal, match=said):
        await peer.request("tools/call", {}, {}, progress=print)
