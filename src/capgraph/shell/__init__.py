"""What a shell command would do, worked out without running it. Start at `analysis.analyse`.

This is an abstract interpreter for bash. It follows the script with every state that the shell may be in, and records
an action for each command that may run and each file that may be touched. It may record too much, and must never
record too little: whatever it cannot follow becomes an `Unknown` action. It applies no rule. `capgraph.policy` does.

A word is a plain string, with a marker for each part that is known only at run time (`words`). So `git push $REMOTE`
is still known to be a push.

    lexer, parser    turn text into a `syntax` tree, or raise `NotUnderstood`
    control_flow     walks the tree, carrying a short list of `state`s
    interpreter      runs one simple command: its `expansion` (with `variables` and `globs`) and its `redirects`, and
                     then a function, one of the `builtins`, or a program
    programs         reads a program's words. A command that the program starts goes back to the interpreter
    ledger           holds the actions so far, which are the result, and the files and links that earlier steps made

All work is counted, and a script that takes too much is `Unknown` too.
"""
