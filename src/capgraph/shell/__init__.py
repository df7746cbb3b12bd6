"""What a shell command would do, worked out without running it. Start at `analysis.analyse`.

This is an abstract interpreter for bash. It follows the script with every state that the shell may be in, and records
an action for each command that may run and each file that may be touched. It may record too much, and must never
record too little: whatever it cannot follow becomes an `Unknown` action. It applies no rule. `capgraph.policy` does.

A word is a plain string, with a marker for each part that is known only at run time (`values`). So `git push $REMOTE`
is still known to be a push.

    lexer, parser    text to a `syntax` tree, or `NotUnderstood`
    walk, control    the tree's control flow, carrying a short list of `state`s
    simple           one command: its `expansion` and `redirects`, then a function, one of the `builtins`, or a program
    launch           a program's words become an `invocation`, by its entry in `table` (read by `interpret`) or by code
                     in `special`. A command that it starts goes back to `simple`
    ledger           the actions so far, which are the result, and the files and links that earlier steps made

All work is counted, and a script that takes too much is `Unknown` too. To teach it a program, add an entry to `table`.
"""
