"""The parent process of one confined command on Linux. It stays outside the sandbox and answers some of its calls.

Mounts and Landlock do the confining. The supervisor adds what they cannot, through seccomp's user notifications:

    files    records which paths the command creates and which it is refused, so that capgraph knows who made a file
             and can explain a block that the program kept quiet about
    sockets  makes each connection on the command's behalf, which tells its own Unix sockets and ports from the host's
    mounts   covers a hidden file again when an editor replaces it, and detects lookups of hidden files

`sockets` connects to its own copy of the address, so the command cannot change the address after the check. `files`
lets the kernel go on with the call, so a second thread could swap the path. For files, then, only the mounts are a
boundary, and the journal also records when the command was creating files at all.

Start at `main`. `protocol` is what passes between a supervisor and capgraph, and `kernel` wraps the system calls.

Starting Python for the supervisor is half of what the sandbox adds to a command. So it imports nothing else of
capgraph's and little of the standard library, and is loaded as a top-level package, hence the relative imports.
"""
