"""Judging a configuration without running it."""
