"""Ranking tools for a query. Start at `index.Index`.

`fields` picks a tool's text, `terms` turns text into terms with the help of `english` and `chinese`, and `lexical`
scores them. The ToolSearch tool and the embedding model, which need I/O, are in `capgraph.tools.search`.
"""
