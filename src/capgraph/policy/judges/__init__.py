"""The verdict on one action. The judges are in `commands`, `files` and `services`, and `decide` picks one by type.

A judge chains the `check.Steps` with `or`, and the first step that applies gives the `Reason`. The order is always the
same: deny rules, the agent's limits, plan mode, ask rules, default protections, allow rules, the mode.
"""
