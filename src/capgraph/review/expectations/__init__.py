"""`capgraph test`: `reader` parses a file of expectations, and `runner` checks them."""
