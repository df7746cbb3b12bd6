"""capgraph as one MCP server in front of all the configured ones. `gateway.Gateway` holds the shared state.

A request takes this path:

    stdio, http         the transports. `http` runs on `http_server`, and `access` and `oauth` say whose request it is
    client              the sender. Each client is an actor of its own
    methods             dispatch. `tools` and `resources` make the lists, and `subscriptions` announces changes
    calls               a tool call, a read or a prompt goes through the executor, to be judged, hooked and logged

A call that needs approval ends as pending in the store. The client's dialog (`elicitation`), the `approvals_page` and
the command line all answer that one record, and the repeated call uses it up.

*Legacy* means the protocol up to 2025-11-25, which has sessions. *Modern* means 2026-07-28, which has none, and in
which a server elicits by returning an `input_required` result.

`reload` applies edits to the configuration before each request. Replicas share only the store and `pubsub`.
"""
