"""capgraph as one MCP server in front of all the configured ones. Start at `gateway.Gateway`.

A request comes in by `stdio` or `http`, `protocol` picks its method, and `calls` or `rounds` takes a tool call to the
executor. Each `client` acts as an agent of its own, its `guest`, and sees the tools as `offer` names them. What must be
the same on every replica is in the `store`.
"""
