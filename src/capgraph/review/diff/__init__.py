"""What a change to a project's files does to its agents' powers."""
