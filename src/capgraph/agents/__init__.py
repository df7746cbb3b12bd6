"""Agents at run time: their state, the loop, and delegation.

A session has one `runtime`, and each live agent is an `actor`. `agent` is the public face of one. `loop` runs its
conversation, and `transcript` stores it. An Agent call goes to `spawner`, which runs the child as a `job`. A main
thread and its descendants are a `tree`, and share its `budget`, `models` and `team`.
"""
