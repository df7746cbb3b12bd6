"""Ranking tools for a query. Start at `index.Index`.

`terms` turns a tool or a query into terms with the help of `english` and `chinese`, and `lexical` scores them. The
ToolSearch tool and the embedding model, which need I/O, are in `capgraph.tools.search`.
"""
