"""capgraph as one MCP server in front of all the configured ones. Start at `gateway.Gateway`.

A request arrives by `stdio`, or by `listener` and `http`, where `access` and `oauth` say whose it is. It belongs to a
`client`, which acts as an agent of its own. `protocol` picks its method. Tools are listed as `offer` names them, and
resources and prompts by `items`. Whatever does work is a call: `calls` takes it through the executor, so it is judged,
hooked and logged like any other, and `rounds` asks its questions in the manner of 2026-07-28.

A call that needs approval ends as pending in the store. Its client's dialog, the `approvals` page and the command line
all answer that one record, and the repeated call uses it up. Replicas share that store and a bus, and nothing else.
"""
