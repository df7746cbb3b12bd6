"""Running a command in the sandbox."""
