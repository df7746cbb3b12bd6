"""An MCP server on stdio that lists the drivers' tools: `many_tools_server.py TOOL_COUNT`. Standard library only."""

import json
import sys

import job

definitions = map(job.definition, range(int(sys.argv[1])))
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "many", "version": "1"},
    },
    "tools/list": {
        "tools": [dict(zip(("name", "description", "inputSchema"), each, strict=True)) for each in definitions]
    },
}

for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = RESULTS.get(request["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
