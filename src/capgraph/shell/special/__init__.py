"""Programs whose words take more than a table to read."""
