"""One module for each command, with a click `command`. `cli.main` imports it only when it is asked for."""
