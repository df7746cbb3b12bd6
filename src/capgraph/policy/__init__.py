"""May this call happen? `decide.decide` answers, from values alone, and is the only place that does.

A tool describes its input as actions: it runs this, reads that, connects there. So the policy imports no tool, and one
rule holds for them all. A call is decided in three steps:

1. `conditions` evaluates each `when`, and adds the rules that hold to the `Policy`'s allow, ask and deny lists.
2. Each action gets a `Reason` from its judge, in `decide`, `judge_commands` or `judge_paths`. A judge chains the steps
   of `check.CallCheck`, and the first that applies wins: deny rules, the agent's limits, plan mode, ask rules, default
   protections, allow rules, the mode. `arguments` adds the paths that an MCP or Python tool's input names.
3. `quotas` and `flow` add reasons from the conversation's history. The strictest reason is the verdict.

Whatever is ambiguous is read narrowly by a rule that grants, and widely by one that restricts. So a doubt costs a
prompt, and never a secret.

A rule is parsed once, by `rules`, into a `matcher.Matcher`. Each kind has one module, which matches, compares and
suggests its rules: `names`, `parameters`, `commands`, `paths`, `domains`, `agent_types` and `items`. `lists` indexes
them, so that a decision does not grow with the policy. To add a kind, write its module, list it in `rules.MATCHERS`,
and give its action a judge.

`defaults` is the table of default protections, which `protected` and `lifting` apply. `suggest` finds the rule that
would allow a call. `covering` and `comparison` tell whether one policy is looser than another.
"""
