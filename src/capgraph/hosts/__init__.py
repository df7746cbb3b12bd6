"""The policy inside another product's agent: Claude Code, Codex, Gemini CLI or OpenCode.

A host runs `capgraph hook` around each tool call, and then runs the call itself.

    the host's module   turns its JSON into a `HostEvent`, and its tool into calls of ours     `claude`, `codex`, ...
    judging             prepares and decides those, as for any other call                      `judging`
    the hook            settles an ask, counts, logs and takes a checkpoint                    `hook`, `undoing`
    rewriting           sends a command to `capgraph exec`, and a search past denied files     `commands`, `searches`
    the host's module   words the `HookAnswer` in the terms that this host really honours

`tickets` carries a judged command to `confined`, which runs it. `install` writes the hosts' own config files. To add a
host, write one module with a `Host` record, and name it in `registry`.
"""
