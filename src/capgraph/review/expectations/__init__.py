"""What `capgraph test` checks: a file of expectations, and their trial."""
