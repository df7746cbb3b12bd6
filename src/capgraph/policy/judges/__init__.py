"""The verdict on one action. There is one judge for each type of action, in `commands`, `files` or `services`.

A judge chains the `check.Steps` with `or`, and the first step that applies gives the `Reason`. The order is always the
same: deny rules, the agent's limits, plan mode, ask rules, default protections, allow rules, the mode.
"""
