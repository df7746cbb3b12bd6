"""The MCP client. Start at `pool.ServerPool`, which makes one catalogue of many servers.

Each layer uses the next:

    pool          the configured servers, as one catalogue
    server        one server's status, tools, resources and prompts
    connection    starting it, reconnecting, and keeping its lists fresh
    client        the protocol, in both generations
    jsonrpc       requests and their replies
    stdio, sdk    the transports: our own for a child process, and the official SDK's for the rest

`definitions` and `results` turn what a server sends into our values, and `drift` compares it with the snapshot. `oauth`
and `tokens` log in. The gateway, which is capgraph as a server, shares `protocol` and `jsonrpc`.

Nothing that a server sends is trusted, not even its type. A request is sent again only if the server provably never
began it.
"""
