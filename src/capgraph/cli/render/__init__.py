"""Graphs, events and undo plans as text or JSON, for the commands and the terminal."""
