"""Ranking tools for a query. Start at `index.Index`.

`fields` picks a tool's text, `words` and `terms` turn text into terms, and `lexical` scores them. The ToolSearch tool
and the embedding model, which need I/O, are in `capgraph.tools.search`.
"""
