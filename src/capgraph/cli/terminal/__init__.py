"""Interactive `run`: a conversation in the terminal.

`chat` takes the turns. `screen` owns the terminal: finished output goes to the scrollback, and only the live rows and
the input are redrawn. `activity` turns the agents' events into both, `dialogs` and `forms` ask the user's questions,
and all text passes through `paint`, which spells out control characters.
"""
