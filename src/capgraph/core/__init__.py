"""Values and ports that every other layer shares."""
