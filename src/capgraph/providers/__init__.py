"""Sending a request to a model and streaming its reply. Start at `client.ModelClient`.

`capgraph.wire` says what a request holds and what a reply means. This package does the I/O: `http`, over a
`connection`, for the formats that capgraph speaks itself, and `pydantic_ai` for every other model. `clients` makes
and keeps them. `environment` finds keys and addresses, `errors` says what a failure means, and `catalog` looks up
context windows and prices.
"""
