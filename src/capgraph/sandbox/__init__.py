"""Confinement by the operating system. Start at `host.SandboxHost`, then read `command`.

    boundary            an agent's rules and settings, as limits
    planner, layout     those limits on the files that exist now
    backend             what enforces a layout: `bubblewrap`, `landlock` or `seatbelt`, picked in `choice`
    guards, quarantine  the files that a command must not plant or change, and what becomes of one that it does
    proxy, gate         the only way to the network, and the hosts that it admits

A module whose name starts with `_` is a script, and runs in a process of its own.
"""
