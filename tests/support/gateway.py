"""Running `capgraph serve`, and clients for it: the official SDK's, and bare ones for what the SDK would not send."""

import asyncio
import itertools
import json
import signal
from contextlib import asynccontextmanager
from subprocess import DEVNULL, PIPE

import httpx2

from capgraph.system.folders import project_folder

MODERN, LEGACY = "2026-07-28", "2025-11-25"
ASKABLE = {"elicitation": {"form": {}}}
ACCEPT = {"action": "accept", "content": {"allow": True}}


def envelope(capabilities=None, name="test"):
    fields = {
        "protocolVersion": MODERN,
        "clientCapabilities": capabilities or {},
        "clientInfo": {"name": name, "version": "1"},
    }
    return {f"io.modelcontextprotocol/{key}": value for key, value in fields.items()}


def greeting(capabilities=None):
    return {"protocolVersion": LEGACY, "capabilities": capabilities or {}, "clientInfo": {"name": "t", "version": "1"}}


def text_of(result):
    content = result["content"] if isinstance(result, dict) else [block.model_dump() for block in result.content]
    return "\n".join(block["text"] for block in content if block["type"] == "text")


def audit_lines(project):
    with open(project_folder(str(project.root), "audit.jsonl")) as file:
        return [json.loads(line) for line in file]


class Served:
    """The gateway's process, and what it has said on standard error."""

    def __init__(self, process):
        self.process, self.said, self.url = process, "", None
        self._news = asyncio.Event()
        self._reader = asyncio.create_task(self._read())

    async def _read(self):
        while chunk := await self.process.stderr.read(2**16):
            self.said += chunk.decode()
            self._news.set()
        self._news.set()

    async def says(self, words):
        async with asyncio.timeout(30):
            while words not in self.said:
                assert not self._reader.done(), self.said
                self._news.clear()
                await self._news.wait()

    async def ended(self):
        async with asyncio.timeout(30):
            await self._reader
            return await self.process.wait()


@asynccontextmanager
async def _served(command, **streams):
    served = Served(await asyncio.create_subprocess_exec(*command, stderr=PIPE, limit=2**27, **streams))
    try:
        yield served
    finally:
        if served.process.returncode is None:
            served.process.send_signal(signal.SIGTERM)
        try:
            await served.ended()
        except TimeoutError:
            served.process.kill()
            raise
    assert "Traceback" not in served.said, served.said


@asynccontextmanager
async def over_http(project, *options, trust=True, host="127.0.0.1", port=0, patch=None):
    """`patch` is Python to run in the gateway's process before it starts."""
    command = project.command("serve", "--http", f"{host}:{port}", *options, trust=trust)
    if patch:
        command[1:3] = "-c", f"{patch}; from capgraph.cli.main import main; main()"
    async with _served(command, stdin=DEVNULL) as served:
        await served.says("/mcp\n")
        served.url = served.said.partition("listening on ")[2].split()[0]
        yield served


@asynccontextmanager
async def over_stdio(project, *options, trust=True, capabilities=None):
    async with _served(project.command("serve", *options, trust=trust), stdin=PIPE, stdout=PIPE) as served:
        client = Piped(served)
        await client.request("initialize", **greeting(capabilities))
        yield client


class Calling:
    async def call(self, name, /, **arguments):
        reply = await self.request("tools/call", name=name, arguments=arguments)
        assert "result" in reply, reply
        return reply["result"]

    async def tools(self):
        return {tool["name"]: tool for tool in (await self.request("tools/list"))["result"]["tools"]}


class Piped(Calling):
    """One request at a time. Whatever else arrives is kept in `heard`."""

    def __init__(self, served):
        self.served, self.heard, self._ids = served, [], itertools.count(1)

    def write(self, data):
        self.served.process.stdin.write(data)

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def receive(self, wanted):
        async with asyncio.timeout(30):
            while not wanted(message := json.loads(await self.served.process.stdout.readline())):
                self.heard.append(message)
        return message

    async def request(self, method, **params):
        self.send(id=(id := next(self._ids)), method=method, params=params)
        return await self.receive(lambda message: message.get("id") == id)


class Posting(Calling):
    """A client over HTTP whose requests go to each of `urls` in turn, as they would behind a load balancer."""

    def __init__(self, *urls, version=MODERN, token=None, capabilities=None, name="test"):
        self.urls, self.version, self.heard = itertools.cycle(urls), version, []
        self.headers = {"accept": "application/json, text/event-stream"}
        self.headers |= {"authorization": f"Bearer {token}"} if token else {}
        self.answer = ACCEPT
        self.http = httpx2.AsyncClient(timeout=30, trust_env=False, verify=False)
        self._capabilities, self._name, self._ids = capabilities, name, itertools.count(1)

    async def __aenter__(self):
        if self.version != MODERN:
            response = await self.post(id=0, method="initialize", params=greeting(self._capabilities))
            self.headers["mcp-session-id"] = response.headers["mcp-session-id"]
        return self

    async def __aexit__(self, *_):
        await self.http.aclose()

    def build(self, headers=None, **message):
        params, routing = message.get("params", {}), {"mcp-protocol-version": self.version}
        if self.version == MODERN:
            message["params"] = {**params, "_meta": envelope(self._capabilities, self._name) | params.get("_meta", {})}
            name = params.get("name", params.get("uri"))
            routing |= {"mcp-method": message["method"]} | ({"mcp-name": name} if name and name.isascii() else {})
        headers = {**self.headers, **routing, **(headers or {})}
        return self.http.build_request("POST", next(self.urls), json={"jsonrpc": "2.0", **message}, headers=headers)

    async def post(self, headers=None, **message):
        return await self.http.send(self.build(headers, **message))

    async def request(self, method, **params):
        response = await self.http.send(self.build(id=next(self._ids), method=method, params=params), stream=True)
        try:
            if response.headers["content-type"] == "application/json":
                return json.loads(await response.aread())
            async for message in events(response):
                if "method" not in message:
                    return message
                self.heard.append(message)
                if "id" in message:
                    await self.post(id=message["id"], result=self.answer)
        finally:
            await response.aclose()

    async def repeat(self, asked, name, answer=ACCEPT, **arguments):
        """Answer an `input_required` result."""
        responses = dict.fromkeys(asked["inputRequests"], answer)
        params = {"name": name, "arguments": arguments, "requestState": asked["requestState"]}
        return await self.request("tools/call", inputResponses=responses, **params)


async def events(response):
    async for line in response.aiter_lines():
        if line.startswith("data: "):
            yield json.loads(line.removeprefix("data: "))
