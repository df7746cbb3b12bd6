"""The verdict on one action. The judges are in `commands`, `files` and `services`, and `decide` picks one by type.

A judge chains `Steps` with `or`, and the first step that applies gives the `Reason`. All keep to one order: deny rules,
default denies, the agent's limits, plan mode, ask rules, default asks, allow rules, the mode.
"""
