"""The policy inside another product's agent, which we call a host: Claude Code, Codex, Gemini CLI or OpenCode.

A host runs `capgraph hook` before and after each tool call, and runs the call itself. `hook.respond` answers one
event:

1. The host's module (`claude`, `codex`, ...) reads its JSON as a `HostEvent`, and translates its tool into ours.
2. `judgement` prepares and decides the translated call.
3. `hook` does what the executor would: it settles an ask, counts quotas, takes a checkpoint and writes the audit line.
4. With the sandbox on, `rewrite` wraps a shell command in `capgraph exec --call`. When the host runs that, `exec`
   confines the command.
5. The host's module turns the `HookAnswer` into JSON that this host honours.

`install` puts the hook and the gateway into the hosts' own files, which `settings` knows how to read and edit.
`migration` moves their servers and rules into the policy. Every change goes through `edits`, and can be reverted.

To add a host, write one module with a `Host` record, and name it in `registry`.
"""
