"""Interactive `run`: a conversation in the terminal."""
