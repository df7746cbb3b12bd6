"""What the real model APIs refuse, and a format-neutral view of a request that they accept.

Written from the providers' documentation. It shares no code with capgraph.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import lru_cache

import jsonschema_rs

BINDS_THINKING = re.compile(r"claude-(fable-5-[12]|mythos-5-2|(opus|sonnet|haiku)-5-[56])")
TAKES_REFERENCES = re.compile(r"claude-((haiku|sonnet|opus)-(4-[5-9]|5)|fable|mythos)")
TAKES_TOOL_SEARCH = re.compile(r"gpt-(5\.[4-9](?!-nano)|6)")
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
THINKING = ("thinking", "redacted_thinking")
THOUGHT = "Let me see. 想一想。"


class Rejected(Exception):
    """The real API would answer 400."""


def require(condition, message):
    if not condition:
        raise Rejected(message)


@dataclass
class Result:
    id: str
    name: str
    arguments: dict
    text: str = ""
    is_error: bool = False
    """In the OpenAI formats, which have no flag, that the text starts with "Error"."""
    found: list = field(default_factory=list)
    """The tools that it brings as references or definitions."""
    images: int = 0


@dataclass
class Request:
    format: str
    raw: bytes = field(repr=False)
    body: dict = field(repr=False)
    headers: dict = field(default_factory=dict, repr=False)
    system: str = field(default="", repr=False)
    tools: list = field(default_factory=list)
    """The names in tools[], in order. OpenAI's native search counts as ToolSearch."""
    schemas: dict = field(default_factory=dict, repr=False)
    """The schema of every tool that the model can see, whether in tools[] or in a search result."""
    prompts: list = field(default_factory=list)
    """The user's texts, without capgraph's notices and without the parts of results that stand beside them."""
    notices: list = field(default_factory=list)
    all_results: list = field(default_factory=list, repr=False)
    results: list = field(default_factory=list)
    """Those that answer the last reply, in call order."""
    turn: int = 0
    """How many replies the history holds."""
    thinking: int = 0
    """How many thinking or reasoning blocks it holds."""
    images: int = 0
    prefixes: list = field(default_factory=list, repr=False)
    """For each block of the prompt: the hash and the tokens of all up to it, and whether a cache entry ends there."""
    binding: str = field(default="", repr=False)
    """The signature of a thinking block that is made now."""

    @property
    def model(self):
        return self.body["model"]

    @property
    def prompt(self):
        return self.prompts[-1] if self.prompts else ""

    @property
    def result(self):
        return self.results[-1]

    @property
    def text(self):
        """All of the request, for `in` tests."""
        return json.dumps(self.body, ensure_ascii=False)


def read_request(format, raw, headers=None):
    require(len(raw) <= 32 << 20, "request_too_large")
    try:
        request = Request(format, raw, json.loads(raw.decode()), headers or {})
        require(request.body["model"], "model: field required")
        require(request.body.get("tools") != [] or format != "openai-chat", "tools: [] is too short")
        READERS[format](request).read()
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise Rejected(f"malformed request: {error!r}") from error
    return request


@lru_cache(maxsize=20_000)
def check_schema(text):
    schema = json.loads(text)
    require(schema.get("type") == "object", "the schema's root must have type object")
    require(not {"oneOf", "anyOf", "allOf", "enum", "not"} & set(schema), "no oneOf, anyOf or allOf at the top level")
    schema.pop("$schema", None)
    require(jsonschema_rs.meta.is_valid(schema), f"not a valid draft 2020-12 schema: {text[:300]}")
    for name in schema.get("properties", {}):
        require(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name), f"illegal property name {name!r}")


class Reader:
    def __init__(self, request):
        self.request, self.body = request, request.body
        self.open = {}
        self.call_ids = set()
        self.hash, self.size = hashlib.sha256(request.model.encode()), 0

    def cache(self, block, entry=True):
        text = json.dumps(block).encode()
        self.hash.update(text)
        self.size += len(text)
        self.request.prefixes.append((self.hash.hexdigest(), self.size // 4, entry))

    def define(self, name, schema, visible=True):
        require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), f"illegal tool name {name!r}")
        check_schema(json.dumps(schema))
        if visible:
            self.request.schemas[name] = schema

    def list_tool(self, name, schema, visible=True):
        self.define(name, schema, visible)
        self.request.tools.append(name)

    def end_tools(self, limit):
        names = self.request.tools
        require(len(set(names)) == len(names), "tools: tool names must be unique")
        require(len(names) <= limit, f"Invalid 'tools': array too long; the maximum is {limit}")

    def begin_reply(self):
        self.all_answered()
        self.request.turn += 1
        self.request.results = []

    def all_answered(self):
        require(not self.open, f"tool calls without a result right after them: {list(self.open)}")

    def call(self, id, name, arguments):
        require(id and id not in self.call_ids, f"tool call ids must be unique: {id!r}")
        require(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", name), f"illegal name in a tool call: {name!r}")
        require(isinstance(arguments, dict), "a call's arguments must be an object")
        self.call_ids.add(id)
        self.open[id] = Result(id, name, arguments)

    def answer(self, id):
        require(id in self.open, f"a result for {id!r}, which is no open tool call")
        result = self.open.pop(id)
        self.request.results.append(result)
        self.request.all_results.append(result)
        return result

    def say(self, text):
        self.request.notices += re.findall(r"<notice>\n(.*?)\n</notice>", text, re.S)
        text = re.sub(r"<notice>\n.*?\n</notice>", "", text, flags=re.S).strip()
        if text and not text.startswith("From the result of"):
            self.request.prompts.append(text)

    def image(self, media_type):
        require(media_type in IMAGE_TYPES, f"unsupported image type {media_type}")
        self.request.images += 1


class Anthropic(Reader):
    def read(self):
        require(self.body["max_tokens"] > 0, "max_tokens: must be positive")
        self.markers, self.deferred, self.last_thinking = [], {}, None
        for tool in self.body.get("tools", ()):
            self.tool(tool)
        self.end_tools(10_000)
        require(not self.deferred or len(self.deferred) < len(self.request.tools), "all tools are deferred")
        system = self.body.get("system", ())
        for block in [{"type": "text", "text": system}] if isinstance(system, str) else system:
            self.request.system += self.text(block)
            self.block(block)
        messages = self.body["messages"]
        require(messages and messages[0]["role"] == "user", "messages: the first must be the user's")
        for message in messages:
            content = message["content"]
            require(content, "messages: content must not be empty")
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            {"user": self.user, "assistant": self.assistant}[message["role"]](blocks)
        self.all_answered()
        self.end_markers()
        self.request.binding = self.signature(self.last_thinking)

    def tool(self, tool):
        known = {"name", "description", "input_schema", "cache_control", "defer_loading", "strict", "input_examples"}
        require(set(tool) <= known, f"tools: extra inputs are not permitted: {set(tool) - known}")
        self.list_tool(tool["name"], tool["input_schema"], visible=not tool.get("defer_loading"))
        if tool.get("defer_loading"):
            require(TAKES_REFERENCES.match(self.request.model), "this model does not support defer_loading")
            require("cache_control" not in tool, "cache_control cannot be set on a tool with defer_loading")
            self.deferred[tool["name"]] = tool
        else:
            self.block(tool)

    def block(self, block, *expansions):
        if "cache_control" in block:
            self.markers.append(block["cache_control"])
        plain = {key: value for key, value in block.items() if key != "cache_control"}
        self.cache([plain, *expansions], entry="cache_control" in block)

    def end_markers(self):
        if "cache_control" in self.body:
            self.markers.append(self.body["cache_control"])
            self.request.prefixes[-1] = (*self.request.prefixes[-1][:2], True)
        require(len(self.markers) <= 4, "at most 4 blocks may have cache_control")
        lifetimes = [marker.get("ttl", "5m") for marker in self.markers]
        require(lifetimes == sorted(lifetimes), "a 1h cache_control must come before a 5m one")

    def text(self, block):
        require(block["text"].strip(), "text content blocks must contain non-whitespace text")
        return block["text"]

    def signature(self, previous):
        """Binds to the prefix, and to the thinking before it, so that none can go from the middle."""
        return f"{self.hash.hexdigest()[:24]}.{(previous or 'none')[:24]}"

    def assistant(self, blocks):
        self.begin_reply()
        require(blocks[-1]["type"] not in THINKING, "the last block of an assistant message cannot be thinking")
        for block in blocks:
            if block["type"] in THINKING:
                self.thought(block)
                continue
            if block["type"] == "tool_use":
                require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"illegal tool_use id {block['id']!r}")
                self.call(block["id"], block["name"], block["input"])
            else:
                require(block["type"] == "text", f"unknown block in an assistant message: {block['type']}")
                self.text(block)
            self.block({key: value for key, value in sorted(block.items()) if value is not None})

    def thought(self, block):
        require("cache_control" not in block, "thinking takes no cache_control")
        signature = block["signature" if block["type"] == "thinking" else "data"]
        prefix, previous, model = signature.split(".", 2)
        require(model == self.request.model, "invalid signature in thinking block")
        require(block.get("thinking", THOUGHT) == THOUGHT, "thinking blocks cannot be modified")
        if BINDS_THINKING.match(model):
            chained = self.last_thinking is None or previous == self.last_thinking[:24]
            require(prefix == self.hash.hexdigest()[:24] and chained, "thinking is bound to a different conversation")
        self.last_thinking = signature
        self.request.thinking += 1

    def user(self, blocks):
        kinds = [block["type"] != "tool_result" for block in blocks]
        require(kinds == sorted(kinds), "tool_result blocks must come before any other")
        beside = False
        for block in blocks:
            if block["type"] == "tool_result":
                self.block(block, *self.result(block))
                continue
            if block["type"] == "image":
                self.image(block["source"]["media_type"])
            else:
                require(block["type"] == "text", f"unknown block in a user message: {block['type']}")
                self.text(block)
                if not beside or block["text"].startswith("<notice>"):
                    self.say(block["text"])
            beside = block.get("text", "").startswith("From the result of")
            self.block(block)
        self.all_answered()

    def result(self, block):
        result, content = self.answer(block["tool_use_id"]), block.get("content", [])
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        kinds = {part["type"] for part in parts}
        result.is_error = block.get("is_error", False)
        require(not result.is_error or kinds == {"text"}, "an error result holds text, and only text")
        require("tool_reference" not in kinds or len(kinds) == 1, "tool_reference cannot be mixed with other content")
        result.text = "\n".join(self.text(part) for part in parts if part["type"] == "text")
        for part in parts:
            if part["type"] == "image":
                self.image(part["source"]["media_type"])
                result.images += 1
        result.found = [part["tool_name"] for part in parts if part["type"] == "tool_reference"]
        for name in result.found:
            require(TAKES_REFERENCES.match(self.request.model), "this model does not support tool_reference")
            require(name in self.request.tools, f"tool reference {name!r} not found in available tools")
            if name in self.deferred:
                self.request.schemas[name] = self.deferred[name]["input_schema"]
        return [self.deferred.get(name) for name in result.found]


class OpenAI(Reader):
    def content(self, content, text_type, image_type=None):
        """The text of a message or a result, and how many images it has."""
        if isinstance(content, str):
            return content, 0
        require(content, "content must not be an empty array")
        images = [part for part in content if part["type"] != text_type]
        for part in images:
            require(part["type"] == image_type, f"a part of type {part['type']} is not allowed here")
            url = part["image_url"] if self.request.format == "openai-responses" else part["image_url"]["url"]
            self.image(re.match(r"data:(.*?);base64,", url)[1])
        return "\n\n".join(part["text"] for part in content if part["type"] == text_type), len(images)

    def output(self, id, text, images=0):
        result = self.answer(id)
        result.text, result.images, result.is_error = text, images, text.startswith("Error")


class Responses(OpenAI):
    def read(self):
        self.native_search, self.searches, self.namespaced = False, set(), set()
        self.request.system = self.body.get("instructions", "")
        for tool in self.body.get("tools", ()):
            self.tool(tool)
            self.cache(tool)
        self.end_tools(10_000)
        self.cache(self.request.system)
        items = self.body["input"]
        require(items, "input must not be empty")
        replying = False
        for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
            if self.is_models(item) and not replying:
                self.begin_reply()
            replying = self.is_models(item)
            require(item.get("type") != "reasoning" or self.is_models(following), "reasoning lacks its following item")
            getattr(self, "item_" + item.get("type", "message"))(item)
            self.cache(item)
        self.all_answered()

    def is_models(self, item):
        return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call", "tool_search_call")

    def tool(self, tool):
        if tool["type"] == "tool_search":
            require(TAKES_TOOL_SEARCH.match(self.request.model), "this model does not support tool_search")
            require(tool["execution"] == "client", "the mock has no hosted search")
            self.native_search = True
            self.list_tool("ToolSearch", tool["parameters"])
        else:
            self.function(tool)
            self.request.tools.append(tool["name"])

    def function(self, tool):
        known = {"type", "name", "description", "parameters", "strict", "defer_loading"}
        require(tool["type"] == "function" and set(tool) <= known, f"unknown parameter: {set(tool) - known}")
        require(tool.get("strict") is False, "strict mode is tried unless strict is false")
        self.define(tool["name"], tool["parameters"])

    def item_message(self, item):
        if item["role"] == "assistant":
            self.content(item["content"], "output_text")
        elif item["role"] == "user":
            self.all_answered()
            self.say(self.content(item["content"], "input_text", "input_image")[0])
        else:
            self.request.system += self.content(item["content"], "input_text")[0]

    def item_reasoning(self, item):
        require(item["id"] and item["summary"] == [], "reasoning must come back as it was")
        if self.body.get("store") is False or "encrypted_content" in item:
            require(item.get("encrypted_content") == f"sealed by {self.request.model}", "invalid encrypted content")
        self.request.thinking += 1

    def item_function_call(self, item):
        require(len(item["call_id"]) <= 64, "call_id is too long")
        require(item.get("namespace") in (None, *self.namespaced), "a call in a namespace that does not exist")
        self.call(item["call_id"], item["name"], json.loads(item["arguments"]))

    def item_function_call_output(self, item):
        require(item["call_id"] not in self.searches, "a tool_search_call needs a tool_search_output")
        self.output(item["call_id"], *self.content(item["output"], "input_text", "input_image"))

    def item_additional_tools(self, item):
        for tool in item["tools"]:
            self.tool(tool)
            self.namespaced.add(tool["name"])

    def item_tool_search_call(self, item):
        require(self.native_search, "tool_search_call without the tool_search tool")
        self.searches.add(item["call_id"])
        self.call(item["call_id"], "ToolSearch", item["arguments"])

    def item_tool_search_output(self, item):
        require(item["call_id"] in self.searches and item["execution"] == "client", "no such tool_search_call")
        for tool in item["tools"]:
            require(tool["name"] not in self.request.tools, f"{tool['name']} is defined twice")
            self.function(tool)
        found = self.answer(item["call_id"]).found = [tool["name"] for tool in item["tools"]]
        self.namespaced.update(found)


class Chat(OpenAI):
    def read(self):
        require(self.body.get("stream") or "stream_options" not in self.body, "stream_options needs stream")
        for tool in self.body.get("tools", ()):
            function = tool["function"]
            require(set(tool) == {"type", "function"} and tool["type"] == "function", "unknown parameter in a tool")
            require(set(function) <= {"name", "description", "parameters", "strict"}, "unknown parameter in a function")
            self.list_tool(function["name"], function["parameters"])
            self.cache(tool)
        self.end_tools(128 if self.request.model.startswith("gpt-") else 50_000)
        require(self.body["messages"], "messages must not be empty")
        for message in self.body["messages"]:
            getattr(self, "role_" + message["role"])(message)
            self.cache(message)
        self.all_answered()

    def role_system(self, message):
        self.request.system += self.content(message["content"], "text")[0]

    role_developer = role_system

    def role_user(self, message):
        self.all_answered()
        self.say(self.content(message["content"], "text", "image_url")[0])

    def role_assistant(self, message):
        self.begin_reply()
        require(message.get("tool_calls") != [], "tool_calls must not be empty")
        require(message.get("content") or message.get("tool_calls"), "an assistant message needs content or calls")
        for call in message.get("tool_calls") or ():
            require(len(call["id"]) <= 40, "a tool call id is too long")
            self.call(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))

    def role_tool(self, message):
        self.output(message["tool_call_id"], *self.content(message["content"], "text"))


READERS = {"anthropic": Anthropic, "openai-responses": Responses, "openai-chat": Chat}
