"""The MCP client. Start at `pool.ServerPool`, which makes one catalogue of many servers.

Each layer uses the next: `pool`, `server` (status and tools), `connection` (starting and reconnecting), `client` (the
protocol) and `peer` (JSON-RPC). The transports are in `stdio` and `sdk`. capgraph as a server is `capgraph.gateway`.
"""
