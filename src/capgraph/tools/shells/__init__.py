"""Bash and PowerShell. `commands` holds what they share; `capgraph.shell` works out what a command would do."""
