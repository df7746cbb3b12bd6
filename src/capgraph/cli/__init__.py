"""The command line. A command parses its arguments, calls a lower layer and prints. It decides nothing.

`entry` starts the process, and imports only the module that runs the command. `check` and `hook` run before every call
of an agent, so they do without click, and `resident` spares the hook its imports. Every other command line goes to
`main`, which has the table of `commands`.

`parameters` declares the shared options, and `options` turns them into a configuration and an agent's context. From
there, `inspection` lists the servers' tools for a command that only looks, and `live` builds an agent that runs calls.
`output` and `render` print, and `terminal` is the interactive `run`.
"""
