"""The built-in tools, and `@tool`.

Each subpackage is one family of tools. The modules at this level are what the families share, and `builtins` lists the
tools that need nothing of a session.
"""
