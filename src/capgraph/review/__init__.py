"""Judging a configuration without running an agent. Nothing here runs a tool or asks a model.

`lint`, `diff`, `log` and `report` serve the commands of their names, `expectations` serves `test`, and `recording`
serves `snapshot`. Those that need every agent at once get them from `reach`.
"""
