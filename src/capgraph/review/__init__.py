"""Judging a configuration without running an agent. Nothing here runs a tool or asks a model.

`lint`, `diff`, `log` and `report` serve the commands of their names, `expectations` serves `test`, and `recording`
serves `snapshot`. `lint`, `diff` and `report` get every agent's context from `reach`. They have no input to
prepare, so they ask the policy about the actions that interest them.
"""
