"""capgraph beside its peers. `python -m benchmarks.run` runs them, and docs/benchmarks.md gives the methods."""
