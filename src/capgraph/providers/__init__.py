"""Sending a request to a model and streaming its reply. Start at `client.ModelClient`.

`capgraph.wire` says what a request holds and what a reply means. This package does the I/O: `http` for the formats
that capgraph speaks itself, `environment` for keys and addresses, and `errors` for what a failure means.
"""
