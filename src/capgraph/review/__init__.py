"""Judging a configuration without running an agent.

`lint`, `expectations`, `diff` and `report` serve the commands `lint`, `test`, `diff` and `report`, and `reach` gives
them every agent at once. `recording` serves `snapshot`, and `hook` serves `hook`.
"""
