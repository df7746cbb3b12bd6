"""The built-in tools, and `@tool`.

A tool does three things in turn. `normalise` gives its input one spelling, such as an absolute path. `actions` says
what that input would read, write, run or connect to, which is all that the policy judges. `run` then gets the very
input that was judged. No tool decides whether it may run, and none imports the agent loop.

`check` and the hook need only the first two, so a tool's definition is apart from the code that runs it:

- `builtins` defines the tools, with the help of `inputs`. The tools in `coordination` and `shells` join them there.
- `handlers` names the code that runs them, in `files` and `web`. ToolSearch runs in `search`.
- `function` is `@tool`, and `signatures` reads a function's schema.
"""
