"""Converting a result to and from a PostToolUse hook's JSON. Built-ins use the shapes that Claude Code documents."""

import re
from typing import Any

from msgspec import json
from msgspec.structs import replace

from capgraph.core.messages import Text, ToolResult
from capgraph.core.tools import SHELL_TOOLS, Json, ToolInfo
from capgraph.mcp.results import read_result

_NUMBERED = r"(?m)^ *(\d+)\t(.*)$"


def as_response(result: ToolResult, tool: ToolInfo, arguments: Json) -> Any:
    text, path = result.text, arguments.get("file_path")
    if result.structured is not None or tool.server:
        return text if result.structured is None else result.structured
    match tool.name:
        case name if name in SHELL_TOOLS:  # the two streams are captured as one
            return {"stdout": text, "stderr": "", "interrupted": False, "isImage": False}
        case "Read":
            rows = re.findall(_NUMBERED, text)
            first, content = (int(rows[0][0]), "\n".join(line for _, line in rows)) if rows else (1, text)
            lines = {"numLines": len(rows), "startLine": first, "totalLines": first + len(rows) - 1}
            return {"type": "text", "file": {"filePath": path, "content": content, **lines}}
        case "Write":
            return {"filePath": path, "content": arguments.get("content"), "success": True}
        case "Edit":
            old, new, everywhere = (arguments.get(key) for key in ("old_string", "new_string", "replace_all"))
            return {"filePath": path, "oldString": old, "newString": new, "replaceAll": bool(everywhere)}
        case "Grep" if arguments.get("output_mode", "files_with_matches") != "files_with_matches":
            return {"mode": arguments["output_mode"], "content": text, "filenames": [], "numFiles": 0}
        case "Glob" | "Grep":
            names = [line for line in text.splitlines() if not line.startswith(("[", "No "))]
            return {"filenames": names, "numFiles": len(names)}
        case "WebFetch":
            return {"url": arguments.get("url"), "result": text, "bytes": len(text)}
        case "Agent":
            return {"status": "completed", "content": [{"type": "text", "text": text}]}
    return text


def with_output(result: ToolResult, tool: ToolInfo, output: Any) -> ToolResult:
    """The result with a hook's output in place of all that the tool gave."""
    match {"content": output} if isinstance(output, list) else output:
        case {"content": [{"type": str()}, *_]} as given if tool.server or tool.name == "Agent":
            read = read_result(given)
            return replace(result, content=read.content, structured=read.structured)
    if isinstance(output, dict) and result.structured is not None:  # the hook's edit of what it was shown
        return replace(result, content=(Text(json.encode(output).decode()),), structured=output)
    return replace(result, content=(Text(_text_of(output, result.text, tool)),), structured=None)


def _text_of(output: Any, old: str, tool: ToolInfo) -> str:
    match None if tool.server else tool.name, output:
        case _, str():
            return output
        case name, {"stdout": str(out)} if name in SHELL_TOOLS:
            return "\n".join(filter(None, (out, str(output.get("stderr") or ""))))
        case "Read", {"file": {"content": str(content)}}:
            rows = re.findall(_NUMBERED, old)
            if not rows:
                return content
            numbered = (f"{number:6}\t{line}" for number, line in enumerate(content.split("\n"), int(rows[0][0])))
            return "\n".join((*numbered, *re.findall(r"(?m)^\[.*\]$", old)))
        case ("Grep", {"content": str(text)}) | ("WebFetch", {"result": str(text)}):
            return text
        case "Glob" | "Grep", {"filenames": list(names)}:
            return "\n".join(map(str, names))
    return json.encode(output).decode()
