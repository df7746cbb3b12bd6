"""Rules such as `Bash(git push *)`: what each kind matches, and how a list of them is searched.

`parse` reads a rule's text, and picks the `matcher.Matcher` for its argument. Each kind of rule is one module, which
says what a rule matches, whether one rule covers another, and which rule to suggest for an action: `names`,
`parameters`, `commands`, `paths`, `domains`, `agents` and `resources`. `index` files a list of rules by kind, so that
the time of a decision does not grow with the policy.

To add a kind, write its module as `agents` is written, and list its matcher in `parse.MATCHERS`.
"""
