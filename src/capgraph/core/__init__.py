"""The values and ports that every other layer shares. Nothing here does any I/O.

Each line names the modules for one topic:

    what a model may see    `tools`, `graph`
    what a call may do      `actions`, `rules`, and `calls` for a call's way to its outcome
    who makes the call      `agents`, `facts`, `workspace`
    what a tool is          `ports`
    a conversation          `messages`, `events`
    configuration           `settings` and `tables`, declared with `keys`, and `diagnostics` for its faults
    text                    `text`, `encoding`, `paths`, `json_values`, and `secrets` with their `redaction`
"""
