"""The click commands. Each is a function with the command's name, in the module that `main.COMMANDS` gives."""
