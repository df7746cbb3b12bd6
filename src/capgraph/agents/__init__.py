"""Agents: as values for inspection, and live, with a loop and delegation.

`setup.Setup` is a session as an immutable value, and makes each agent's context and graph. It is all that `check`, the
hook and the review commands need, unless they want MCP tools, which `servers` lists.

Live state has three levels. Each module imports only those listed before it:

    runtime        per session         the current setup, servers, the store, model clients
    conversation   per main thread     its principal, budget, models, team and transcripts
    actor          per agent           its mode, facts, loaded tools and tasks

`calls` submits an actor's calls to the executor, `loop` is its exchange with a model, and `delegation` starts its
children. A paused conversation is only a `transcript` in the store, from which `resume` rebuilds the actor. `agent`
wraps all this as the public `Agent`.
"""
