"""A scripted reply in each provider's form, whole and as a stream of events."""

import json
import struct
from zlib import crc32

from tests.support.model_rules import SIGNED, THOUGHT


def pieces(text):
    middle = len(text) // 2
    return [piece for piece in (text[:middle], text[middle:]) if piece]


def parsed(call):
    try:
        return json.loads(call.json)
    except ValueError:
        return {}


def anthropic(request, say, number, tokens, cached):
    content, inputs = [], {}
    if say.thinking:
        content.append({"type": "thinking", "thinking": THOUGHT, "signature": f"{request.binding}.{request.model}"})
    if say.text:
        content.append({"type": "text", "text": say.text})
    for at, call in enumerate(say.calls):
        inputs[len(content)] = call.json
        id = call.id or f"toolu_{number}_{at}"
        content.append({"type": "tool_use", "id": id, "name": call.name, "input": parsed(call)})
    stops = {"length": "max_tokens", "refusal": "refusal", None: "tool_use" if say.calls else "end_turn"}
    stop = {"stop_reason": stops.get(say.stop, say.stop), "stop_sequence": None}
    usage = {"input_tokens": tokens - cached, "cache_read_input_tokens": cached, "output_tokens": say.output_tokens}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": request.model}

    start = {**message, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, block in enumerate(content):
        if block["type"] == "tool_use":
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in ("", *pieces(inputs[index]))]
        else:
            empty = {key: "" for key in block if key != "type"}
            split = {key: [block[key]] if key == "signature" else pieces(block[key]) for key in empty}
            deltas = [{"type": f"{key}_delta", key: piece} for key in split for piece in split[key]]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": say.output_tokens}})
    return {**message, "content": content, **stop, "usage": usage}, [*events, {"type": "message_stop"}]


def responses(request, say, number, tokens, cached):
    items, done = [], {"status": "completed"}
    if say.thinking:
        sealed = "reasoning.encrypted_content" in request.body.get("include", ())
        extra = {"encrypted_content": f"sealed by {request.model}"} if sealed else {}
        items.append({"type": "reasoning", "id": f"rs_{number}", "summary": [], **extra})
    if say.text:
        part = {"type": "output_text", "text": say.text, "annotations": []}
        items.append({"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part], **done})
    native = any(tool["type"] == "tool_search" for tool in request.body.get("tools", ()))
    for at, call in enumerate(say.calls):
        item = {"id": f"fc_{number}_{at}", "call_id": call.id or f"call_{number}_{at}", **done}
        if native and call.name == "ToolSearch":
            items.append({"type": "tool_search_call", "execution": "client", "arguments": parsed(call), **item})
            continue
        if call.name in request.schemas and call.name not in request.tools:
            item["namespace"] = call.name
        items.append({"type": "function_call", "name": call.name, "arguments": call.json, **item})
    response = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": request.model, **done}
    response |= {"output": items, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    response["usage"] = {
        "input_tokens": tokens,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": say.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": tokens + say.output_tokens,
    }
    if say.stop:
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(say.stop, say.stop)
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}

    events = [{"type": "response.created", "response": response | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        where = {"output_index": index, "item_id": item["id"]}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        if item["type"] == "message":
            where["content_index"] = 0
            events.append({"type": "response.content_part.added", **where, "part": item["content"][0] | {"text": ""}})
            delta = {"type": "response.output_text.delta", **where, "logprobs": []}
            events += [{**delta, "delta": piece} for piece in pieces(say.text)]
        elif item["type"] == "function_call":
            delta = {"type": "response.function_call_arguments.delta", **where}
            events += [{**delta, "delta": piece} for piece in pieces(item["arguments"])]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": f"response.{response['status']}", "response": response})
    return response, [{**event, "sequence_number": at} for at, event in enumerate(events)]


def chat(request, say, number, tokens, cached):
    calls = [
        {
            "id": call.id or f"call_{number}_{at}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.json},
        }
        for at, call in enumerate(say.calls)
    ]
    message = {"role": "assistant", "content": say.text or None, **({"tool_calls": calls} if calls else {})}
    finish = {"refusal": "content_filter", None: "tool_calls" if calls else "stop"}.get(say.stop, say.stop)
    usage = {
        "prompt_tokens": tokens,
        "completion_tokens": say.output_tokens,
        "total_tokens": tokens + say.output_tokens,
    }
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    base = {"id": f"chatcmpl-{number}", "created": 1, "model": request.model}

    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {**base, "object": "chat.completion.chunk", "choices": [choice]}

    events = [chunk({"role": "assistant"}), *(chunk({"content": piece}) for piece in pieces(say.text))]
    for index, call in enumerate(calls):
        opening = {**call, "index": index, "function": call["function"] | {"arguments": ""}}
        rest = [{"index": index, "function": {"arguments": piece}} for piece in pieces(call["function"]["arguments"])]
        events += [chunk({"tool_calls": [piece]}) for piece in (opening, *rest)]
    events.append(chunk({}, finish))
    if request.body.get("stream_options", {}).get("include_usage"):
        events.append(chunk({}) | {"choices": [], "usage": usage})
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return {**base, "object": "chat.completion", "choices": [choice], "usage": usage}, [*events, "[DONE]"]


def google(request, say, number, tokens, cached):
    parts = [{"text": piece} for piece in pieces(say.text)]
    for at, call in enumerate(say.calls):
        signature = {} if at else {"thoughtSignature": SIGNED}
        parts.append({"functionCall": {"name": call.name, "args": parsed(call)}, **signature})
    finish = {"length": "MAX_TOKENS", "refusal": "SAFETY", None: "STOP"}.get(say.stop, say.stop)
    usage = {"promptTokenCount": tokens, "candidatesTokenCount": say.output_tokens, "cachedContentTokenCount": cached}

    def chunk(parts, **more):
        candidate = {"content": {"role": "model", "parts": parts}, **more}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": request.model}

    events = [*(chunk([part]) for part in parts[:-1]), chunk(parts[-1:], finishReason=finish)]
    return chunk(parts, finishReason=finish), events


def bedrock(request, say, number, tokens, cached):
    """Only as a stream, in Amazon's binary framing."""
    blocks = [
        (None, [{"reasoningContent": each} for each in ({"text": THOUGHT}, {"signature": SIGNED})])
    ] * say.thinking
    blocks += [(None, [{"text": piece} for piece in pieces(say.text)])] * bool(say.text)
    for at, call in enumerate(say.calls):
        start = {"toolUse": {"toolUseId": f"tooluse_{number}_{at}", "name": call.name}}
        blocks.append((start, [{"toolUse": {"input": piece}} for piece in pieces(call.json)]))
    events = [("messageStart", {"role": "assistant"})]
    for index, (start, deltas) in enumerate(blocks):
        events += [("contentBlockStart", {"contentBlockIndex": index, "start": start})] * bool(start)
        events += [("contentBlockDelta", {"contentBlockIndex": index, "delta": delta}) for delta in deltas]
        events.append(("contentBlockStop", {"contentBlockIndex": index}))
    stops = {"length": "max_tokens", "refusal": "content_filtered", None: "tool_use" if say.calls else "end_turn"}
    usage = {"inputTokens": tokens, "outputTokens": say.output_tokens, "totalTokens": tokens + say.output_tokens}
    events += [("messageStop", {"stopReason": stops.get(say.stop, say.stop)}), ("metadata", {"usage": usage})]
    return None, [_amazon_frame(*event) for event in events]


def _amazon_frame(kind, payload):
    fields = {b":event-type": kind.encode(), b":content-type": b"application/json", b":message-type": b"event"}
    head = b"".join(bytes([len(key)]) + key + struct.pack(">BH", 7, len(each)) + each for key, each in fields.items())
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", 16 + len(head) + len(body), len(head))
    frame += struct.pack(">I", crc32(frame)) + head + body
    return frame + struct.pack(">I", crc32(frame))


WRITERS = {"anthropic": anthropic, "openai-responses": responses, "openai-chat": chat}
WRITERS |= {"google": google, "bedrock": bedrock}
