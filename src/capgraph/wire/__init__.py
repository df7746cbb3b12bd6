"""Provider formats, with no I/O: a graph and a conversation in, the bytes of a request out, and replies back as values.

Providers cache a prompt by its prefix, and some bind a model's thinking to that prefix. So each request must start
with the bytes of the request before, and when that cannot be, the cause is reported.

- `message_thread` ensures that in capgraph's own loop. It encodes each message once, in `encoded_history`, and
  `request_repairs` says what to leave out when the provider refuses a request.
- `sdk_thread` does the same for a caller's loop, whose messages are in a provider's own form (`sdk_messages`).
- Both use `tool_list` for `tools[]`, and `announcements` for the names of the deferred tools.
- `schemas` and `images` make tools and images acceptable to every provider, and `models` says what each model can do.
- `formats` writes and reads each provider's JSON. Anthropic's cache markers are placed by the modules above.
"""
