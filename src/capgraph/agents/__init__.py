"""Agents: as values for inspection, and live, with a loop and delegation.

`setup.Setup` is a session as an immutable value, and makes every agent's context, graph and view. `check`, the hook
and the review commands need nothing else, but `servers` when they want MCP tools listed.

What runs has state at three levels, and each knows only those above it:

    runtime        one for a session         the current setup, servers, the store, model clients
    conversation   one for a main thread     its principal, budget, models, team and transcripts
    actor          one for an agent          its mode, facts, loaded tools and tasks

`loop` is an actor's exchange with a model, and `delegation` starts its children. `resume` makes an actor again from
its `transcript`: a paused conversation is only records in the store. `agent` is the public face of all this.
"""
