"""May this call happen? Start at `decide.decide`.

`rules` parses a rule, `policy` holds them all, and `lists` indexes them. A `case` is one call being judged, and
`decide`, `judge_commands` and `judge_paths` give each of its actions a verdict. The matchers are `names`, `parameters`,
`commands`, `paths` and `domains`. `suggest` finds the rule that would allow a call, and `covering` compares two rules.
"""
