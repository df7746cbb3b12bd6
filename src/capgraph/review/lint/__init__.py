"""Faults in a configuration. `findings` gathers them, and each other module knows one kind."""
