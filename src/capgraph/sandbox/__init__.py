"""Confinement of commands by the operating system, to the same rules that the policy judges by.

The package has two halves. The first says what the sandbox would do with a call. `check` and the hook import only this
half, which starts at `inspection`:

    boundary       an agent's rules and settings, read as limits on files and hosts
    backends       which of bubblewrap, Landlock and Seatbelt works here, and what it can enforce
    planner        the boundary applied to the files that exist now. The result is a `layout` of real paths
    protected      the files that decide what runs later, outside the sandbox. `git_config` knows git's
    git_commands   which files a git command is about to change
    session        the /tmp and the loopback network that an agent's commands share

The second half runs commands, and starts at `manager`:

    run            one command's life: wrap it for a backend, serve it, and explain what was blocked
    supervisor     on Linux, the command's parent process, which writes a `journal` of what it did and was refused
    quarantine     moves away a protected file that a command has created. `state` says whether there is work for it
    probe          tries to break each guarantee, for `doctor`
"""
