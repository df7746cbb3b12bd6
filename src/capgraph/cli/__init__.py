"""The command line. `process` starts it. `main` has the table of commands, and imports one of `commands` for each run.

A command parses its arguments, calls a lower layer and prints; it decides nothing. `decorators` declares the shared
options, and `options` turns them into a configuration and an agent. `output` and `render` print. `run` is interactive
through `terminal`, and otherwise prints through `headless`. Importing asyncio, rich or prompt_toolkit costs more than
most commands do, so the few modules that need them are imported by the function that uses them.
"""
