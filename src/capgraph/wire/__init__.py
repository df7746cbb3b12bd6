"""Provider formats: a graph and a conversation as the bytes of a request, and a reply as values.

`thread` serves capgraph's own loop, and `overlay` a caller's. Both keep the start of a request unchanged for the
provider's cache: `offer` decides what `tools[]` holds, and `announce` tells the model of deferred tools. `schemas` and
`projection` shape one tool. `anthropic`, `responses` and `chat` each write and read one format.
"""
