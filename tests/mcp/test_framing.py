"""Whatever bytes a stdio server prints, its messages are found, and nothing else upsets the connection."""

import json
import os
import random

import msgspec
import pytest

from capgraph import ToolError
from tests.support.pools import context, running
from tests.support.servers import ServerLog, config

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
JUNK = [*b'{ } " \n \r\n \xff\xfe \xef\xbb\xbf {"id": [ \\ \0'.split(b" "), b"log: ", b'{"id": 1}']
TEXT = '天 {"jsonrpc": "2.0"}\n'
REPLY = b'{"jsonrpc": "2.0", "id": "@ID", "result": %s}\n'


async def printing(pool, output, cuts=()):
    """The result of a call during which the server prints `output`, and the messages of its progress reports."""
    reports = []
    arguments = {"output": output.decode("latin-1"), "cuts": cuts}
    result = await pool.tool("mcp__s__raw").call(arguments, context(progress=lambda text, *_: reports.append(text)))
    return result, reports


async def test_messages_survive_any_junk_and_any_chunking():
    async with running(config("s", ["raw"])) as pool:
        for seed in range(ROUNDS):
            rng = random.Random(seed)
            reports, result = [f"{number} {TEXT}" for number in range(rng.randint(0, 4))], {"id": 9, "text": TEXT}
            messages = [
                {"method": "notifications/progress", "params": {"progressToken": "@ID", "id": 9, "message": report}}
                for report in reports
            ]
            output = b""
            for message in (*messages, {"id": "@ID", "result": result}):
                shuffled = dict(rng.sample([("jsonrpc", "2.0"), *message.items()], 3))
                output += b"".join(rng.choices(JUNK, k=rng.randint(0, 4)))
                output += json.dumps(shuffled, ensure_ascii=rng.random() < 0.5).encode()
                output += rng.choice([b"\n", b"\r\n", b" bye\n"])
            cuts = sorted(rng.choices(range(len(output)), k=4))
            assert await printing(pool, output, cuts) == (result, reports), seed


async def test_what_json_forbids_is_made_safe_to_send_on():
    cases = {b"NaN": None, b"1e999": None, rb'"\ud800"': "?", b'"\xff"': "\ufffd", b'"a\tb"': "a\tb"}
    async with running(config("s", ["raw"])) as pool:
        for value, read_as in cases.items():
            result, _ = await printing(pool, REPLY % b'{"v": %s}' % value)
            assert msgspec.json.decode(msgspec.json.encode(result)) == {"v": read_as}


async def test_a_batch_is_taken_apart():
    report = {"method": "notifications/progress", "params": {"progressToken": "@ID", "message": "first"}}
    batch = [{"jsonrpc": "2.0", **message} for message in (report, {"id": "@ID", "result": {"v": "second"}})]
    async with running(config("s", ["raw"])) as pool:
        assert await printing(pool, json.dumps(batch).encode() + b"\n") == ({"v": "second"}, ["first"])


@pytest.mark.parametrize("junk", [b"", b"junk "])
async def test_nesting_too_deep_to_parse_costs_only_itself(junk):
    async with running(config("s", ["raw"])) as pool:
        for depth in (900, 50_000):
            result, _ = await printing(pool, junk + REPLY % b'{"v": [%s, "]kept"]}' % (b"[" * depth + b"]" * depth))
            assert result["v"][1] == "]kept"


async def test_no_shape_of_message_upsets_the_connection(tmp_path):
    values = [None, True, 1, 1.5, "1", "²", "9" * 5000, [], {}, "notifications/progress", "notifications/cancelled"]
    values += [{key: value} for key in ("progressToken", "requestId", "code") for value in values]
    rng, keys, log = random.Random(0), ["id", "method", "params", "result", "error"], ServerLog(tmp_path / "log")
    async with running(config("s", ["raw"], log=log)) as pool:
        for _ in range(ROUNDS // 10):
            messages = [
                {"jsonrpc": "2.0"} | {key: rng.choice(values) for key in rng.sample(keys, 3)} for _ in range(100)
            ]
            output = "".join(f"{json.dumps(message)}\n" for message in messages).encode()
            assert await printing(pool, output + REPLY % b"{}") == ({}, [])
    assert log.starts == 1


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ({"id": None, "error": {"code": -32700, "message": "Parse error"}}, "error -32700: Parse error"),
        ({"error": "boom"}, "an error: boom"),
        ({"error": {"code": -32042, "data": {"elicitations": [{"url": "https://a.test"}]}}}, "open https://a"),
    ],
)
async def test_an_error_reaches_its_call_with_what_can_be_done(reply, said):
    async with running(config("s", ["raw"])) as pool:
        with pytest.raises(ToolError, match=said):
            await printing(pool, json.dumps({"jsonrpc": "2.0", "id": "@ID", **reply}).encode() + b"\n")
