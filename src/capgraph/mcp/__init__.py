"""The MCP client. Start at `pool.ServerPool`, which makes one catalogue of many servers.

Each layer uses the next: `pool`, `server` (status, tools, resources and prompts), `connection` (starting, reconnecting
and keeping lists fresh), `client` (the protocol) and `peer` (JSON-RPC). The transports are in `stdio` and `sdk`. A
request is sent again only if the server provably never began it. capgraph as a server is `capgraph.gateway`.
"""
