"""A model on loopback that a test plays by hand, in the wire formats of all four hosts.

    result = model.call("Bash", {"command": "ls"})

`call` answers the host's waiting request with that tool call, and returns the result that the next request brings.
"""

import json
import queue
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 90


class Model:
    def __init__(self):
        self._requests, self._calls = queue.Queue(), queue.Queue()
        self._waiting, self._count = None, 0
        self.parent_mark = None
        """Requests that hold this text are left waiting, so that a test can play the subagent of that conversation."""
        self._ended = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model, self._server.daemon_threads = self, True
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    @property
    def request(self):
        """The host's request that has no answer yet."""
        self._waiting = self._waiting or self._requests.get(timeout=PATIENCE)
        return self._waiting

    @property
    def tools(self):
        """The definitions on offer, by name. A tool in one of Codex's namespaces is `NAMESPACE/NAME`."""
        return dict(_tools(self.request))

    def named(self, pattern):
        return next((name for name in self.tools if re.search(pattern, name)), None)

    def send(self, name, given):
        assert self.request
        self._count += 1
        self._waiting = None
        self._calls.put((f"call_{self._count}", name, given))

    def result(self):
        last = list(_results(self.request))[-1]
        return last if isinstance(last, str) else json.dumps(last)

    def call(self, name, given):
        self.send(name, given)
        return self.result()

    def finish(self):
        self._ended.set()
        self._calls.put(None)

    def close(self):
        self.finish()
        self._server.shutdown()
        self._server.server_close()

    def next_call(self, request):
        """None answers with text, which is what a request without tools wants: a title, say."""
        if self.parent_mark and self.parent_mark in json.dumps(request):
            self._ended.wait()
        if self._ended.is_set() or not any(_tools(request)):
            return None
        self._requests.put(request)
        return self._calls.get()


def _tools(request):
    items = request.get("input") if isinstance(request.get("input"), list) else []
    for tool in [*(request.get("tools") or ()), *(tool for item in items for tool in item.get("tools", ()))]:
        if "functionDeclarations" in tool:
            yield from ((each["name"], each) for each in tool["functionDeclarations"])
        elif tool.get("type") == "namespace":
            yield from ((f"{tool['name']}/{each['name']}", each) for each in tool["tools"])
        else:
            yield tool.get("name") or tool.get("function", {}).get("name") or tool.get("type"), tool


def _results(request):
    for message in request.get("messages", ()):
        if message["role"] == "tool":
            yield message["content"]
        elif isinstance(message.get("content"), list):
            yield from (block.get("content") for block in message["content"] if block["type"] == "tool_result")
    for item in request.get("input", ()):
        if item.get("type", "").endswith("_output"):
            yield item.get("output", item.get("tools"))
    for content in request.get("contents", ()):
        yield from (part["functionResponse"]["response"] for part in content["parts"] if "functionResponse" in part)


def _stream(*events):
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    return "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True))


def _anthropic(request, call):
    if call:
        block = {"type": "tool_use", "id": call[0], "name": call[1], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[2])}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "done"}
    usage, ending = {"input_tokens": 10, "output_tokens": 5}, {"stop_reason": "tool_use" if call else "end_turn"}
    message = {"id": f"msg_{id(request)}{call and call[0]}", "type": "message", "role": "assistant", "content": []}
    return _stream(
        {"type": "message_start", "message": message | {"model": request["model"], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": ending, "usage": usage},
        {"type": "message_stop"},
    )


def _responses(request, call):
    match call:
        case None:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "done"}]}
        case id, "tool_search", given:
            item = {"type": "tool_search_call", "call_id": id, "execution": "client", "arguments": given}
        case id, name, str(given):
            item = {"type": "custom_tool_call", "call_id": id, "name": name, "input": given}
        case id, name, given:
            namespace, _, name = name.rpartition("/")
            item = {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(given)}
            item |= {"namespace": namespace} if namespace else {}
    response = {"id": "response", "usage": {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}}
    return _stream(
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response},
    )


def _chat(request, call):
    delta = {"content": "done"}
    if call:
        function = {"name": call[1], "arguments": json.dumps(call[2])}
        delta = {"tool_calls": [{"index": 0, "id": call[0], "type": "function", "function": function}]}
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": "tool_calls" if call else "stop"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    return _stream({"id": "chunk", "model": request["model"], "choices": [choice], "usage": usage}) + "data: [DONE]\n\n"


def _gemini(request, call):
    part = {"functionCall": {"name": call[1], "args": call[2]}} if call else {"text": "done"}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP", "index": 0}
    return _stream({"candidates": [candidate], "usageMetadata": {"promptTokenCount": 10, "totalTokenCount": 15}})


_FORMATS = {"/messages": _anthropic, "/responses": _responses, "/completions": _chat, ":streamGenerateContent": _gemini}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        path = self.path.partition("?")[0]
        if reply := next((reply for ending, reply in _FORMATS.items() if path.endswith(ending)), None):
            kind, body = "text/event-stream", reply(request, self.server.model.next_call(request))
        else:  # a count of tokens
            kind, body = "application/json", '{"input_tokens": 10, "totalTokens": 10}'
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())
