"""The tool layer for LLM agents: which tools the model sees, which calls may happen, and why."""

__version__ = "0.1.0"
