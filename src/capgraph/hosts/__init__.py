"""The policy inside another product's agent: Claude Code, Codex, Gemini CLI or OpenCode.

A host runs `capgraph hook` around each tool call. The host's module turns the JSON into an `Event`, and its tool into
calls of ours. `hook` judges those as any other call is judged, and the host's module words the `Answer` in the terms
that this host really honours. The host then runs the call itself; a shell command is first rewritten to run under
`capgraph exec`. To add a host, write one module with a `Host` record, and name it in `registry`.
"""
