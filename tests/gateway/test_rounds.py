"""An approval that a running call needs, on 2026-07-28, where repeating the call would repeat its effects."""

import json

import pytest

from capgraph.config.load import Config
from capgraph.core.actions import Connects
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Tool
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.gateway.access import Grant
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.protocol import Exchange
from capgraph.gateway.rpc import parse
from capgraph.wiring import wire
from tests.support.gateway import ACCEPT, ASKABLE, envelope, text_of


class Redirected(Tool):
    info = ToolInfo(spec=ToolSpec("Redirected", "Finds out on the way where it must go.", {}), access="actions")
    runs = 0

    async def run(self, arguments, context):
        self.runs += 1
        verdicts = [(await context.authorise(Connects(host))).verdict for host in ("a.example", "b.example")]
        return ToolResult.of(" ".join(verdicts))


@pytest.mark.parametrize(
    ("actions", "verdicts"), [(("accept", "decline"), "allow deny"), (("?", "accept"), "deny allow")]
)
async def test_the_call_waits_and_is_not_run_again(project, actions, verdicts):
    config, tool = Config.empty(project), Redirected()
    gateway = Gateway(wire(config, tools=[tool], builtins=False), lambda: config, print)

    async def call(**more):
        params = {"name": "Redirected", "_meta": envelope(ASKABLE), **more}
        request = parse(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode())
        return (await Exchange(gateway, client, client.grant, request, None).start())["result"]

    async with gateway.running():
        client = gateway.admit("one", "token", Grant(None))
        result = await call()
        for host, action in zip(("a.example", "b.example"), actions, strict=True):
            [(key, question)] = result["inputRequests"].items()
            assert host in question["params"]["message"]
            result = await call(requestState=result["requestState"], inputResponses={key: ACCEPT | {"action": action}})
    assert (text_of(result), tool.runs) == (verdicts, 1)
