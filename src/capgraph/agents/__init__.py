"""Agents at run time: their state, the loop, and delegation."""
