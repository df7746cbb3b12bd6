"""Running one command in the sandbox. Start at `command`, which holds its life together.

1. `plan_job` applies the boundary to the files of this moment. The result is a `job`.
2. `Command` gives the job its `environment`, and has `bubblewrap`, `landlock` or `seatbelt` wrap it in a command line
   that the caller starts. On Linux, `supervision` puts a supervisor in front, with filters from `seccomp`.
3. While it runs, `server` answers the supervisor, has `monitor` look for planted files, and lets connections out
   through `network` and its `proxy`. Only this step needs an event loop.
4. When it has ended, `explanations` tells the model what was blocked, and what would allow it.

A live agent takes these steps through `sandbox.manager`. `capgraph exec` takes them through `foreground`.
"""
