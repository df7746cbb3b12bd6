"""The built-in tools, and `@tool`.

A tool does three things in turn. `normalise` gives its input one spelling, such as an absolute path. `actions` says
what that input would read, write, run or connect to, which is all that the policy judges. `run` then gets the very
input that was judged. No tool decides whether it may run, and none imports the agent loop.

Each subpackage is one family of tools. The modules at this level are what the families share, and `builtins` lists the
tools that need nothing of a session. `check` and `hook` import every tool's module, so what only `run` needs is
imported there.
"""
