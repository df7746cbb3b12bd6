"""Interactive `run`: a conversation in the terminal.

`chat` takes the turns, and `screen` owns the terminal: finished output goes to the scrollback, and only the live rows
and the input are redrawn. `activity` turns the agents' events into both, `composer` is the input, and `dialogs` asks
the user's questions. All text passes through `paint`, which spells out control characters.
"""
