"""What the real model APIs refuse, and a format-neutral view of a request that they accept.

Written from the providers' documentation. It shares no code with capgraph.
"""

import base64
import hashlib
import io
import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import unquote

import jsonschema_rs

BINDS_THINKING = re.compile(r"claude-(fable-5-[12]|mythos-5-2|(opus|sonnet|haiku)-5-[56])")
TAKES_REFERENCES = re.compile(r"claude-((haiku|sonnet|opus)-(4-[5-9]|5)|fable|mythos)")
TAKES_TOOL_SEARCH = re.compile(r"gpt-(5\.[4-9](?!-nano)|6)")
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
MAX_TOKENS = {
    r"claude-3-(haiku|opus)": 4_096,
    r"claude-3-5": 8_192,
    r"opus-4-[01]": 32_000,
    r"-4-5": 64_000,
    "": 128_000,
}
REFUSED_PATTERN = re.compile(r"\(\?<?[=!]|\\[pP]\{|\\[1-9]")
GEMINI_KEYWORDS = {"type", "description", "properties", "required", "items", "enum", "anyOf", "minimum", "maximum"}
THINKING = ("thinking", "redacted_thinking")
THOUGHT = "Let me see. 想一想。"
SIGNED = base64.b64encode(b"signed").decode()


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
    path: str = ""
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
    image_sizes: list = field(default_factory=list)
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


def read_request(format, raw, headers=None, path=""):
    require(len(raw) <= 32 << 20, "request_too_large")
    try:
        request = Request(format, raw, json.loads(raw.decode()), headers or {})
        request.path = path
        if named := re.search(r"/models?/(.+?)(/converse|:(streamG|g)enerateContent)", unquote(path)):
            request.body["model"] = named[1]
        require(request.body["model"] and "[" not in request.body["model"], "model: no such model")
        require(request.body.get("tools") != [] or format != "openai-chat", "tools: [] is too short")
        READERS[format](request).read()
        require(request.images <= (20 if format == "bedrock" else 100), "too many images in the request")
        side = 2_000 if request.images > 20 else 8_000
        require(all(max(size) <= side for size in request.image_sizes), f"image dimensions exceed {side} pixels")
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


def subschemas(schema):
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            named = key in ("properties", "$defs", "patternProperties")
            listed = key in ("anyOf", "oneOf", "allOf", "prefixItems")
            for child in value.values() if named else value if listed else [value] if key == "items" else ():
                yield from subschemas(child)


@lru_cache(maxsize=20_000)
def check_openai_schema(text, is_gemini):
    for node in subschemas(json.loads(text)):
        require(not REFUSED_PATTERN.search(node.get("pattern", "")), "Invalid JSON schema: this regex is not supported")
        require(node.get("type") != "array" or "items" in node, "array schema missing items")
        if is_gemini:
            require(
                set(node) <= GEMINI_KEYWORDS, f"Unknown name {set(node) - GEMINI_KEYWORDS} in function_declarations"
            )
            require(isinstance(node.get("type"), str) or "anyOf" in node, "a schema must have one type")
            require(all(isinstance(each, str) for each in node.get("enum", ())), "an enum holds only strings")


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
        check_schema(text := json.dumps(schema))
        if self.request.format.startswith("openai"):
            check_openai_schema(text, "gemini" in self.request.model)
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

    def image(self, media_type, data):
        from PIL import Image

        require(media_type in IMAGE_TYPES, f"unsupported image type {media_type}")
        require(len(data) <= 5 << 20, "image exceeds 5 MB maximum")
        try:
            picture = Image.open(io.BytesIO(base64.b64decode(data.replace("-", "+").replace("_", "/"), validate=True)))
            picture.load()
        except OSError:
            raise Rejected("Could not process image") from None
        require(picture.get_format_mimetype() == media_type, "Image does not match the provided media type")
        require(not getattr(picture, "is_animated", False), "an animated image is not supported")
        self.request.images += 1
        self.request.image_sizes.append(picture.size)


class Anthropic(Reader):
    def read(self):
        most = next(most for models, most in MAX_TOKENS.items() if re.search(models, self.request.model))
        require(0 < self.body["max_tokens"] <= most, f"max_tokens: {most} is the maximum for this model")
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
                self.image(block["source"]["media_type"], block["source"]["data"])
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
                self.image(part["source"]["media_type"], part["source"]["data"])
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
            self.image(*re.match(r"data:(.*?);base64,(.*)", url).groups())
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
        if self.request.tools and self.request.model.startswith(("gpt-5.6", "gpt-6")):
            require(self.body.get("reasoning_effort") == "none", "function tools with reasoning need /v1/responses")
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
        if message.get("tool_calls") and self.request.model.startswith("deepseek"):
            require("reasoning_content" in message, "The reasoning_content in the thinking mode must be passed back")
        for detail in message.get("reasoning_details", ()):
            if detail["type"] == "reasoning.text" and "claude" in self.request.model:
                require((detail.get("text"), detail.get("signature")) == (THOUGHT, "signed"), "invalid signature")
        for call in message.get("tool_calls") or ():
            require(len(call["id"]) <= 40, "a tool call id is too long")
            self.call(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))

    def role_tool(self, message):
        self.output(message["tool_call_id"], *self.content(message["content"], "text"))


class Google(Reader):
    """Gemini's generateContent."""

    def read(self):
        self.request.system = "".join(part["text"] for part in self.body.get("systemInstruction", {}).get("parts", ()))
        for function in (each for tool in self.body.get("tools", ()) for each in tool["functionDeclarations"]):
            self.list_tool(function["name"], function.get("parameters_json_schema") or function["parametersJsonSchema"])
        self.end_tools(512)
        self.cache(self.body.get("tools"))
        for content in self.body["contents"]:
            require(content["parts"], "contents.parts must not be empty")
            {"user": self.user, "model": self.model}[content["role"]](content["parts"])
            self.cache(content)
        self.all_answered()

    def model(self, parts):
        self.begin_reply()
        calls = [part for part in parts if "functionCall" in part]
        require(not calls or calls[0].get("thoughtSignature"), "Function call is missing a thought_signature")
        self.request.thinking += sum(part.get("thoughtSignature") == SIGNED for part in parts)
        for call in (part["functionCall"] for part in calls):
            self.call(call["id"], call["name"], call["args"])

    def user(self, parts):
        for part in parts:
            if answer := part.get("functionResponse"):
                result = self.answer(answer["id"])
                result.text, result.is_error = json.dumps(answer["response"]), "error" in answer["response"]
            elif image := part.get("inlineData"):
                self.image(image.get("mimeType") or image["mime_type"], image["data"])
            else:
                self.say(part["text"])


class Bedrock(Reader):
    """Amazon Bedrock's Converse."""

    def read(self):
        self.request.system = "".join(block.get("text", "") for block in self.body.get("system", ()))
        for spec in (
            tool["toolSpec"] for tool in self.body.get("toolConfig", {}).get("tools", ()) if "toolSpec" in tool
        ):
            self.list_tool(spec["name"], spec["inputSchema"]["json"])
        self.end_tools(10_000)
        self.cache(self.request.tools)
        roles = [message["role"] for message in self.body["messages"]]
        require(roles == (["user", "assistant"] * len(roles))[: len(roles)], "roles must alternate, the user's first")
        for message in self.body["messages"]:
            if message["role"] == "assistant":
                self.begin_reply()
            for block in message["content"]:
                self.block(message["role"], *next(iter(block.items())))
            self.cache(message)
        self.all_answered()

    def block(self, role, kind, value):
        require(kind != "text" or value.strip(), "text content blocks must not be blank")
        require(not kind.startswith("tool") or self.request.tools, "toolConfig must be defined to use tool blocks")
        if kind == "toolUse":
            self.call(value["toolUseId"], value["name"], value["input"])
        elif kind == "toolResult":
            result = self.answer(value["toolUseId"])
            result.text = "".join(part.get("text", "") for part in value["content"])
            result.is_error = value.get("status") == "error"
        elif kind == "reasoningContent":
            require(value["reasoningText"] == {"text": THOUGHT, "signature": SIGNED}, "invalid thinking signature")
            self.request.thinking += 1
        elif kind == "image":
            self.image(f"image/{value['format']}", value["source"]["bytes"])
        elif kind == "text" and role == "user":
            self.say(value)


READERS = {"anthropic": Anthropic, "openai-responses": Responses, "openai-chat": Chat}
READERS |= {"google": Google, "bedrock": Bedrock}
