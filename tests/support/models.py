"""A strict mock of the model APIs, on loopback. It refuses what the real ones refuse.

    with MockModel([call("Read", file_path="a.txt"), "It says hello."]) as model:
        project.cli("run", "What does a.txt say?", *model.options("anthropic"))
    assert "hello" in model.requests[1].result.text

A script is a list of replies, used in order, or a function from a `Request` to a reply (called in a thread of its own,
so it may block), or a dict of such scripts, of which the last whose key is in the newest prompt, or else in the system
prompt, is used (the key "" is for the rest).

A reply is a text, a `call`, a list of those, a `Say`, a `Fault`, a `Cut`, a `Raw`, or a function that
gives one. Leaving the block fails the test if a request was refused or the script failed or ran out.
"""

import itertools
import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from capgraph.core.settings import ModelSettings
from tests.support.model_replies import WRITERS
from tests.support.model_rules import Rejected, Request, read_request

__all__ = ["FORMATS", "MODELS", "Cut", "Fault", "MockModel", "Raw", "Request", "Say", "call"]

MODELS = {"anthropic": "claude-opus-5-5", "openai-responses": "gpt-5.6-sol", "openai-chat": "local-model"}
"""The first binds thinking and takes references, the second has native search, and the third has neither."""
FORMATS = tuple(MODELS)
PROVIDERS = {"anthropic": "anthropic", "openai-responses": "openai", "openai-chat": "openai-chat"}
PATHS = {"/v1/messages": "anthropic", "/v1/responses": "openai-responses", "/v1/chat/completions": "openai-chat"}
CLOUD_PATHS = {"enerateContent": "google", "/converse-stream": "bedrock"}
"""By how the path ends. These are reached through Pydantic AI, and their base URL is `url()`."""
ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}
ERROR_TYPES |= {413: "request_too_large", 429: "rate_limit_error", 529: "overloaded_error"}
_NUMBERS = itertools.count(1)


@dataclass
class Call:
    name: str
    json: str
    """The arguments as the model writes them, which need not be sound."""
    id: str | None = None


def call(name, arguments=None, /, **fields):
    """`arguments` is a dict, or text to send as it is."""
    return Call(name, arguments if isinstance(arguments, str) else json.dumps({**(arguments or {}), **fields}))


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)
    stop: str | None = None
    """`length`, `refusal`, or the provider's own word."""
    thinking: bool = True
    input_tokens: int | None = None
    """To report in the place of the mock's own count."""
    output_tokens: int = 10


@dataclass
class Fault:
    status: int
    message: str = "a fault, as scripted"
    headers: dict = field(default_factory=lambda: {"retry-after": "0"})


@dataclass
class Cut:
    """Streams the first half of a reply, and then drops the connection or sends an error of this type."""

    reply: object = "This reply never ends."
    error: str | None = None


@dataclass
class Raw:
    body: bytes
    content_type: str = "text/event-stream"
    status: int = 200


class MockModel:
    def __init__(self, script=(), *, streams=True, context_window=None, keep_alive=True):
        self.script = _own_copy(script)
        self.streams = streams
        self.context_window = context_window
        self.keep_alive = keep_alive
        self.pages = {}
        """JSON to answer a GET with, by path."""
        self.requests = []
        self.problems = []
        self.connections = 0
        self._cache = set()
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model, self._server.clients = self, set()
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for client in list(self._server.clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        assert not self.problems, self.problems

    def url(self, format="anthropic"):
        """The base URL, as that provider's SDK takes it."""
        return f"http://127.0.0.1:{self._server.server_port}" + ("" if format == "anthropic" else "/v1")

    def options(self, format="anthropic", model=None):
        """For `capgraph run`."""
        return ["--provider", PROVIDERS[format], "--base-url", self.url(format), "--model", model or MODELS[format]]

    def settings(self, format="anthropic", model=None, **more):
        return ModelSettings(provider=PROVIDERS[format], id=model or MODELS[format], base_url=self.url(format), **more)

    def toml(self, format="anthropic", model=None):
        """The `[model]` table of a capgraph.toml."""
        fields = {"provider": PROVIDERS[format], "id": model or MODELS[format], "base_url": self.url(format)}
        return "[model]\n" + "".join(f'{key} = "{value}"\n' for key, value in fields.items())

    def answer(self, format, raw, reply):
        """Without HTTP: check a body, and give this reply to it in the provider's form. Raises `Rejected`."""
        return self._written(self._accepted(format, raw), reply)[0]

    def forget(self):
        """Drop the requests so far and the prompt cache, so that a long run does not grow."""
        with self._lock:
            self.requests.clear()
            self._cache.clear()

    def _accepted(self, format, raw, headers=None, path=""):
        request = read_request(format, raw, headers, path)
        with self._lock:
            self.requests.append(request)
        return request

    def _scripted(self, request):
        tokens = request.prefixes[-1][1]
        if self.context_window and tokens > self.context_window:
            return Fault(400, f"prompt is too long: {tokens} tokens > {self.context_window} maximum")
        reply = self.script
        if isinstance(reply, dict):
            keys = [key for text in (request.system, request.prompt) for key in reply if key and key in text]
            reply = reply[keys[-1] if keys else ""]
        if isinstance(reply, list):
            assert reply, "the script has run out"
            reply = reply.pop(0)
        while callable(reply):
            reply = reply(request)
        return reply

    def _written(self, request, reply):
        if not isinstance(reply, Say):
            parts = reply if isinstance(reply, list | tuple) else [reply]
            reply = Say(
                "".join(each for each in parts if isinstance(each, str)),
                [each for each in parts if not isinstance(each, str)],
            )
        if not reply.text and not reply.calls and not reply.stop:
            reply = replace(reply, thinking=False)
        with self._lock:
            number, cached = next(_NUMBERS), self._cached(request)
        tokens = reply.input_tokens or request.prefixes[-1][1]
        return WRITERS[request.format](request, reply, number, tokens, min(cached, tokens))

    def _cached(self, request):
        """Entries are written at breakpoints, and a read looks back 20 blocks from each."""
        ends = [at for at, (_, _, entry) in enumerate(request.prefixes) if entry]
        reach = 20 if request.format == "anthropic" else 1
        seen = (prefix for at in ends for prefix in request.prefixes[max(0, at + 1 - reach) : at + 1])
        cached = max((tokens for key, tokens, _ in seen if key in self._cache), default=0)
        self._cache.update(request.prefixes[at][0] for at in ends)
        return cached


def _own_copy(script):
    if isinstance(script, dict):
        return {key: _own_copy(each) for key, each in script.items()}
    return list(script) if isinstance(script, list | tuple) else script


def _error(format, kind, message):
    if format == "bedrock":
        return {
            "__type": "ValidationException" if kind == ERROR_TYPES[400] else "ThrottlingException",
            "message": message,
        }
    error = {"type": kind, "message": message}
    return {"type": "error", "error": error} if format == "anthropic" else {"error": {**error, "code": None}}


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.clients.add(self.connection)
        self.server.model.connections += 1
        with suppress(OSError):  # the client may leave at any time
            super().handle()
        self.server.clients.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_POST(self):
        model, length = self.server.model, int(self.headers["content-length"])
        raw, path = self.rfile.read(length), self.path.partition("?")[0]
        self.format = PATHS.get(path) or next((each for end, each in CLOUD_PATHS.items() if path.endswith(end)), None)
        if len(raw) < length:
            raise ConnectionResetError
        if self.format is None:
            return self.fault(Fault(404, f"no such path: {self.path}"))
        try:
            if self.format == "anthropic" and "anthropic-version" not in self.headers:
                raise Rejected("anthropic-version: header is required")
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = model._accepted(self.format, raw, headers, self.path)
            reply = model._scripted(request)
        except Exception as error:
            model.problems.append(f"{type(error).__name__}: {error}")
            return self.fault(Fault(400, str(error)))
        if isinstance(reply, Fault):
            return self.fault(reply)
        if isinstance(reply, Raw):
            return self.send(reply.status, reply.content_type, reply.body)
        whole, events = model._written(request, reply.reply if isinstance(reply, Cut) else reply)
        if isinstance(reply, Cut):
            return self.cut(events[: len(events) // 2 + 1 - (self.format == "openai-chat")], reply.error)
        if self.format == "bedrock":
            return self.send(200, "application/vnd.amazon.eventstream", b"".join(events))
        if model.streams and (request.body.get("stream") or "alt=sse" in self.path):
            return self.send(200, "text/event-stream", self.encoded(events))
        return self.send(200, "application/json", json.dumps(whole).encode())

    def do_GET(self):
        page = self.server.model.pages.get(self.path)
        self.send(404 if page is None else 200, "application/json", json.dumps(page).encode())

    def encoded(self, events):
        def one(event):
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            return f"{name}data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n"

        return "".join(map(one, events)).encode()

    def cut(self, events, error):
        if error is None:
            self.close_connection = True
            return self.send(200, "text/event-stream", self.encoded(events), missing=100)
        event = _error(self.format, error, "a fault in mid-stream")
        if self.format == "openai-responses":
            event = {
                "type": "response.failed",
                "response": {"error": {"code": error, "message": "a fault in mid-stream"}},
            }
        return self.send(200, "text/event-stream", self.encoded([*events, event]))

    def fault(self, fault):
        body = _error(self.format, ERROR_TYPES.get(fault.status, "api_error"), fault.message)
        self.send(fault.status, "application/json", json.dumps(body).encode(), fault.headers)

    def send(self, status, content_type, body, headers=(), missing=0):
        self.send_response(status)
        for name, value in {
            "content-type": content_type,
            "content-length": len(body) + missing,
            **({} if self.server.model.keep_alive else {"connection": "close"}),
            **dict(headers),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
