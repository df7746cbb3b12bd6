"""Tools with which an agent plans, asks the user, delegates and works in a team."""
