"""capgraph as one MCP server in front of all the configured ones. Start at `gateway.Gateway`.

A request takes this path:

    stdio, http         the transports. `http` runs on `http_server`, and `access` and `oauth` say whose request it is
    client              whom it belongs to. Each client acts as an agent of its own
    methods             its method. `tools` and `resources` make the lists, and `subscriptions` announces changes
    calls               whatever does work goes through the executor, so it is judged, hooked and logged like any call

A call that needs approval ends as pending in the store. The client's dialog (`elicitation`), the `approvals_page` and
the command line all answer that one record, and the repeated call uses it up. `input_required` asks in the manner of
2026-07-28.

`reload` applies edits to the configuration before each request. Replicas share only the store and `pubsub`.
"""
