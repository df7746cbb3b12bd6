"""`capgraph lint`. `findings` gathers the faults that `rules`, `names` and `agents` find."""
