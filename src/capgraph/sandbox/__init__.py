"""Confinement by the operating system."""
