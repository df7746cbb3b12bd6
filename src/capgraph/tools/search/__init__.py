"""ToolSearch and CallTool, with a session's indexes and the `semantic` extra. `capgraph.search` does the ranking."""
