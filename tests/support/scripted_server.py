"""A stdio MCP server that does what a JSON script says. `servers.py` describes the script.

It shares no code with the SDK or with capgraph, and starts in a few hundredths of a second.
"""

import fcntl
import json
import os
import signal
import sys
import termios
import threading
import time

MODERN = "2026-07-28"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
QUESTION = {
    "mode": "form",
    "message": "What is your name?",
    "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}},
}


class Refusal(Exception):
    """A JSON-RPC error: a code and a message."""


def text(value, **more):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}], **more}


def definition(tool):
    if not isinstance(tool, str):
        return tool
    return {"name": tool, "description": f"The {tool} tool.", "inputSchema": {"type": "object"}}


class Server:
    def __init__(self, script):
        self.script = script
        self.modern = script.get("protocol") == "modern"
        tools = script.get("tools", ["echo"])
        self.tools = [f"tool_{number}" for number in range(tools)] if isinstance(tools, int) else tools
        self.output = threading.Lock()
        self.subscription = None
        self.asking = {}
        self.watching = {}

    def log(self, event, **fields):
        if path := self.script.get("log"):
            with open(path, "a") as file:
                file.write(json.dumps({"event": event, "pid": os.getpid(), **fields}) + "\n")

    def write(self, data):
        with self.output:
            sys.stdout.buffer.write(data.encode())
            sys.stdout.buffer.flush()

    def send(self, **message):
        self.write(self.script.get("junk", "") + json.dumps({"jsonrpc": "2.0", **message}) + "\n")

    def start(self):
        script = self.script
        if script.get("stubborn"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.log("start")
        if script.get("child"):
            self.fork_sleeper()
        print(script.get("stderr", ""), end="", file=sys.stderr, flush=True)
        time.sleep(script.get("delay", 0))
        while "wait_for" in script and not os.path.exists(script["wait_for"]):
            time.sleep(0.005)
        if "exit" in script or os.path.exists(script.get("exit_if", "")):
            sys.exit(script.get("exit", 1))

    def fork_sleeper(self):
        if middle := os.fork():
            os.waitpid(middle, 0)
            return
        os.setsid()
        if sleeper := os.fork():
            self.log("child", pid=sleeper)
        else:
            time.sleep(300)
        os._exit(0)

    def serve(self):
        for line in sys.stdin.buffer:
            message = json.loads(line)
            method, params = message.get("method"), message.get("params") or {}
            if self.script.get("mute"):
                continue
            if method is None:
                if call := self.asking.pop(str(message["id"]), None):
                    self.send(id=call, result=text(message.get("result") or message["error"]))
            elif method == "notifications/cancelled":
                self.log("cancelled", id=params["requestId"])
            elif method == "tools/call" and params["name"] == "sleep":
                threading.Thread(target=self.answer, args=(message["id"], method, params), daemon=True).start()
            elif "id" in message:
                self.answer(message["id"], method, params)
        self.log("eof")
        if self.script.get("stubborn"):
            time.sleep(300)

    def answer(self, id, method, params):
        try:
            if self.modern and params.get("_meta", {}).get(VERSION_KEY) != MODERN:
                raise Refusal(-32022, "Unsupported protocol version", {"supported": [MODERN], "requested": ""})
            result = getattr(self, "on_" + method.replace("/", "_"), self.unknown)(id, params)
        except Refusal as refusal:
            self.send(id=id, error=dict(zip(("code", "message", "data"), refusal.args, strict=False)))
        else:
            if result is not None:
                self.send(id=id, result={"resultType": "complete", **result} if self.modern else result)

    def unknown(self, id, params):
        raise Refusal(-32601, "Method not found")

    def introduction(self):
        capabilities = {"tools": {"listChanged": True}}
        if self.script.keys() & {"resources", "templates", "prompts"}:
            capabilities["resources"] = {"listChanged": True, "subscribe": True}
            capabilities |= {"prompts": {"listChanged": True}, "completions": {}}
        capabilities = self.script.get("capabilities", capabilities)
        return {"capabilities": capabilities, "instructions": self.script.get("instructions", "")}

    def on_server_discover(self, id, params):
        if self.modern:
            return {"supportedVersions": [MODERN], "ttlMs": 0, "cacheScope": "private", **self.introduction()}
        if self.script.get("protocol") == "brittle":
            sys.exit("expected initialize")
        return None if self.script.get("protocol") == "silent" else self.unknown(id, params)

    def on_initialize(self, id, params):
        if reason := self.script.get("unwelcoming"):
            raise Refusal(-32000, reason)
        version = self.script.get("version", "2025-11-25")
        return {"protocolVersion": version, "serverInfo": {"name": "scripted", "version": "1"}, **self.introduction()}

    def on_ping(self, id, params):
        return {}

    def on_subscriptions_listen(self, id, params):
        for uri in (uris := params["notifications"].get("resourceSubscriptions", ())):
            self.watching[uri] = id
        self.subscription = self.subscription if uris else id
        acknowledged = {"notifications": params["notifications"], "_meta": {SUBSCRIPTION_KEY: id}}
        self.send(method="notifications/subscriptions/acknowledged", params=acknowledged)

    def on_tools_list(self, id, params):
        start = int(params.get("cursor") or 0)
        end = start + self.script.get("page", len(self.tools))
        page = {"tools": [definition(tool) for tool in self.tools[start:end]]}
        if self.script.get("endless") or end < len(self.tools):
            page["nextCursor"] = str(end)
        return {"ttlMs": self.script.get("ttl", 0), "cacheScope": "private", **page} if self.modern else page

    def on_resources_list(self, id, params):
        if self.script.get("resources") == "broken":
            raise Refusal(-32603, "the disk is gone")
        return {"resources": [{"uri": uri, "name": uri} for uri in self.script.get("resources", ())]}

    def on_resources_templates_list(self, id, params):
        return {"resourceTemplates": [{"uriTemplate": uri, "name": uri} for uri in self.script.get("templates", ())]}

    def on_prompts_list(self, id, params):
        return {
            "prompts": [{"name": each} if isinstance(each, str) else each for each in self.script.get("prompts", ())]
        }

    def on_resources_read(self, id, params):
        self.log("read", uri=(uri := params["uri"]))
        if uri.endswith("missing"):
            raise Refusal(-32602 if self.modern else -32002, "Resource not found")
        below = [each for each in self.script.get("resources", ()) if uri.endswith("/") and each.startswith(uri)]
        return {
            "contents": [{"uri": each, "text": f"{self.script.get('label')} has {each}"} for each in below or [uri]]
        }

    def on_resources_subscribe(self, id, params):
        self.watching[params["uri"]] = None
        return {}

    def on_resources_unsubscribe(self, id, params):
        self.log("unsubscribed", uri=params["uri"])
        return {}

    def on_prompts_get(self, id, params):
        said = text({"prompt": params["name"], "arguments": params.get("arguments")})["content"][0]
        return {"messages": [{"role": "user", "content": said}]}

    def on_completion_complete(self, id, params):
        return {"completion": {"values": ["public", "secret"], "total": 2}}

    def on_tools_call(self, id, params):
        name, arguments = params["name"], params.get("arguments") or {}
        self.log("call", id=id, tool=name, arguments=arguments)
        if act := getattr(self, f"tool_{name}", None):
            return act(id, params, **arguments)
        return text({"server": self.script.get("label"), "tool": name, "arguments": arguments})

    def tool_echo(self, id, params, **arguments):
        return text(arguments.get("text", arguments))

    def tool_reply(self, id, params, result):
        return result

    def tool_raw(self, id, params, output, cuts):
        data = output.encode("latin-1").replace(b'"@ID"', b"%d" % id)
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            sys.stdout.buffer.write(data[start:end])
            sys.stdout.buffer.flush()
            while end is not None and any(fcntl.ioctl(1, termios.FIONREAD, bytes(4))):  # so each is a read of its own
                os.sched_yield()

    def tool_fail(self, id, params):
        return text("it failed", isError=True)

    def tool_refuse(self, id, params):
        raise Refusal(-32602, "it was refused")

    def tool_die(self, id, params):
        print("dying as asked", file=sys.stderr, flush=True)
        os._exit(3)

    def tool_hang(self, id, params):
        return None

    def tool_sleep(self, id, params, seconds):
        time.sleep(seconds)
        return text("slept")

    def tool_big(self, id, params, size=50_000_000):
        return text("x" * size)

    def tool_flood(self, id, params, count=20_000):
        note = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "flood"}}
        self.write(f"{json.dumps(note)}\nnot a message\n" * count)
        print("noise on stderr\n" * count, file=sys.stderr, flush=True)
        return text("flooded")

    def tool_progress(self, id, params, steps=3, stall_at=None, **_):
        token = params.get("_meta", {}).get("progressToken")
        for step in range(1, steps + 1) if token is not None else ():
            report = {"progressToken": token, "progress": step, "total": steps, "message": f"step {step}"}
            self.send(method="notifications/progress", params=report)
            if step == stall_at:
                return None
        return text("done")

    def tool_image(self, id, params):
        return {"content": [{"type": "image", "data": PIXEL, "mimeType": "image/png"}]}

    def tool_structured(self, id, params, **arguments):
        return text(arguments, structuredContent=arguments)

    def tool_environment(self, id, params):
        return text({"cwd": os.getcwd(), "env": dict(os.environ), "pid": os.getpid()})

    def tool_write(self, id, params, path):
        try:
            with open(path, "w") as file:
                file.write("written")
        except OSError as error:
            return text(str(error), isError=True)
        return text("written")

    def tool_meta(self, id, params):
        return text(params.get("_meta", {}))

    def tool_change(self, id, params, tools=None, **items):
        self.tools = self.tools if tools is None else tools
        self.script |= items
        for feature in items or ["tools"]:
            if not self.modern or self.subscription is not None:
                stamp = {"params": {"_meta": {SUBSCRIPTION_KEY: self.subscription}}} if self.modern else {}
                self.send(method=f"notifications/{feature}/list_changed", **stamp)
        return text("changed")

    def tool_touch(self, id, params, uri):
        if uri in self.watching:
            stamp = {"_meta": {SUBSCRIPTION_KEY: self.watching[uri]}} if self.modern else {}
            self.send(method="notifications/resources/updated", params={"uri": uri, **stamp})
        return text("touched")

    def tool_elicit(self, id, params, **question):
        request = {"method": "elicitation/create", "params": QUESTION | question}
        if not self.modern:
            self.asking[f"ask-{id}"] = id
            return self.send(id=f"ask-{id}", **request)
        if params.get("requestState") == "asked":
            return text(params["inputResponses"]["name"])
        return {"resultType": "input_required", "inputRequests": {"name": request}, "requestState": "asked"}


def main(argument):
    script = json.loads(argument)
    if "tools_file" in script:
        with open(script["tools_file"]) as file:
            script["tools"] = json.load(file)
    server = Server(script)
    server.start()
    server.serve()


if __name__ == "__main__":
    main(sys.argv[1])
