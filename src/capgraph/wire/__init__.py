"""Provider formats, with no I/O: a graph and a conversation in, the bytes of a request out, and replies back as values.

A provider is a record in `registry` and a module that fulfils `codec.Codec`. The rest is shared by all providers.

Providers cache a prompt by its prefix, and some bind thinking to it, so a request's bytes must start with those of the
request before. `thread` keeps that so for capgraph's loop, and `overlay` for a caller's. Both use `tool_list` for
`tools[]` and `announce` for the names of deferred tools. `schemas` and `projection` shape one tool.
"""
