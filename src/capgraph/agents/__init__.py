"""Live agents: their state, the loop, and delegation.

State lives at three levels, and each knows only those above it:

    runtime   one for a session         configuration, tools, connections, the store, the executor
    tree      one for a conversation    its principal, budget, models, team and transcripts
    actor     one for an agent          its mode, facts, loaded tools and tasks

Each decision reads the actor's immutable `AgentContext`, and `graphs` caches what is assembled from that. `calls`
runs an actor's calls, `loop` its exchange with a model, and `delegation` its children. `starting` begins or resumes a
conversation from its `transcript`. `agent` is the public face of all this.

A paused conversation is only records in the store. Its actors are closed, and resuming makes new ones.
"""
