"""What a shell command would do, worked out without running it. Start at `analysis.analyse`.

    lexer, parser       text to a `syntax` tree
    walk                the tree's control flow, with every `state` that the shell may be in
    simple              one command: its `expansion` and `redirects`, then a function, a builtin or a program
    launch              a program's words, read by `interpret` from its entry in `table`, or by code in `special`
    ledger              the actions found so far, which are the result

A word is a plain string, with a marker for each part that is known only at run time: see `values`. No rule is applied
here. `capgraph.policy` judges the actions.
"""
