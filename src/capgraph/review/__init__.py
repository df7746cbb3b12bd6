"""Judging a configuration without running an agent. Everything here works on a `Setup`, an immutable value.

`lint`, `diff`, `log` and `report` serve the commands of their names, `expectations` serves `test`, and `recording`
serves `snapshot`. Those that need every agent at once get them from `reach`.
"""
