"""Sending a request to a model's API and streaming its reply. Start at `client.Provider`.

What a request holds, and what a whole reply means, is for `capgraph.wire` to say.
"""
