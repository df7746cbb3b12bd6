"""Running ToolSearch. Start at `indexes`, which ranks by words with `capgraph.search`.

With the `semantic` extra it ranks by meaning too: `semantic` runs the model of `embeddings` in a thread, and
`vector_cache` keeps the results on disk.
"""
