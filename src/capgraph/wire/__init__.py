"""Provider formats."""
