"""What an external program does with its words: the files that it touches, and the commands that it starts.

Each program has an entry in `table`, in the shape that `entries` defines and `[programs.NAME]` shares. `options` sorts
the words into options and operands, and `roles` notes on the `invocation` what the entry says that each one means.
`spellings`, `outputs` and `network` add other ways to write the command, what it prints, and the hosts that it names.

To add a program, give it an entry in `table`. If a table cannot describe its words, also write a function in `files`,
`git`, `languages`, `search` or `wrappers`, and list it in that module's `READERS`.
"""
