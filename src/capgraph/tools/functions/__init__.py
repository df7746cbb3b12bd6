"""`@tool`, in `function`. `signatures` makes its schema from type hints, and `docstrings` its descriptions."""
