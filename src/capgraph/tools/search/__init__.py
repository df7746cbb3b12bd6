"""Running ToolSearch. `capgraph.search` ranks by words, and `semantic` adds meaning, with the model in `embeddings`."""
