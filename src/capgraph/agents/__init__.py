"""The loop and delegation."""
