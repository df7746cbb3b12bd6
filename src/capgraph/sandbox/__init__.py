"""Confinement of commands by the operating system.

The sandbox enforces the same rules that the policy judges by, in four steps:

1. `boundary` reads an agent's rules and settings as limits. `host` uses it to describe a call before it is judged:
   whether it can run unasked, and which `openings` it needs. `git` predicts those for git's commands.
2. `planner` applies the limits to the files that exist now, and gives a `layout`: real paths, each writable, read-only
   or hidden. `guards` adds the files that decide what runs later, outside the sandbox.
3. A `backend` (`bubblewrap`, `landlock` or `seatbelt`) wraps the command in that layout. On Linux a `supervisor`
   is its parent, and keeps a journal of what it created and what it was refused.
4. `command` holds these steps together. While it runs, `serving` answers the supervisor, `network` admits or refuses
   each host, and `watch` has `quarantine` move away what the journal shows it planted. `notes` explains each block.

The commands of one session share a `world`: a loopback network and a /tmp. `foreground` runs a command on the caller's
own streams, and `probe` tries each guarantee for `doctor`.

`check` and `hook` import step 1 before every call, so that step imports the others only when a command runs.
"""
