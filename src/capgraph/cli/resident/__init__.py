"""The resident process: a fork server that spares `hook` and `exec --call` the imports that are most of their time.

The server holds code and nothing else, and never reads a project, so there is no cached policy to go stale. For each
call it forks, and the child takes over the client's streams, folder, environment and arguments, and runs the ordinary
command from its start. If the server is absent, hung or out of date, the client runs the command itself.

The socket is in the state folder, which no confined command can write to. Each side also checks that the other is
confined exactly as itself, so the server is no way out of a sandbox or into another user.

    client -> server    a length, and then the arguments, environment, umask, code path and deadline
    server -> client    ACCEPTED
    client -> server    the descriptors of its streams and folder; later, the number of each signal that it gets
    server -> client    the exit status
"""
