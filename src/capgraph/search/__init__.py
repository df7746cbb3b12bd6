"""Ranking tools."""
