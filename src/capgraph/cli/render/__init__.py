"""Graphs and events as text or JSON, for the commands and the terminal to share."""
