"""May this call happen? `decide.decide` answers, from values alone, for every way in.

A tool describes its input as actions: it runs this, reads that, connects there. So the policy imports no tool, and one
rule holds for them all. `decide` takes a call and an agent's `context`, which holds its `policy`, through four steps:

1. `conditional_rules` evaluates each `when`, and adds the rules that hold to the allow, ask and deny lists.
2. `judges` gives each action a `Reason`, from those `rules` and the default `protections`. An MCP or Python tool
   describes no actions, so `traits` finds the paths that its input names.
3. `quotas` and `flow` add reasons from the conversation's history. The strictest reason is the verdict.
4. The hooks' answers are added, if any ran. An ask then becomes a deny where prompts are off.

Whatever is ambiguous is read narrowly by a rule that grants, and widely by a rule that restricts. So ambiguity can
cost a prompt, but never grants access.

`comparison` tells whether one policy is looser than another. `globs` and `expressions` are the two little languages
that rules are written in.
"""
