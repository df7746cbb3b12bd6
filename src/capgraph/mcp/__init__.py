"""MCP connections."""
