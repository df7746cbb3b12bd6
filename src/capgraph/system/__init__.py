"""The machine: its files, folders, programs, processes and addresses. Nothing here knows about agents or tools.

`files` and `folders` are on the start-up path of every command, with `git`, `programs` and `reading` behind them. So
those import `subprocess`, `ctypes` and the like only at the one place that uses each.
"""
