"""The command line. Start at `main`, which has the table of `commands`.

Most commands look through one agent, which the options in `viewpoint` choose. `render` and `output` print. `run` talks
through `terminal`, or reports through `headless`.
"""
