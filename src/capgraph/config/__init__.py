"""From configuration files to one `Config`. Start at `load.load_config`.

1. `scopes` finds the files, lowest precedence first, and `syntax` parses each into nodes that keep their lines.
2. `schema` reads the nodes against the declarations (see `core.keys`), into settings that know their file and line.
   `settings` holds the schema of a settings file. A fault becomes a diagnostic, and is an error if a restriction
   could be lost by it.
3. `managed` drops what an administrator has locked. `merge` adds up the rest, and asks `trust` about each setting of
   a project's that is looser than what is in force.
4. `servers`, `agents` and `hooks` build their values. A project's entry for one is trusted, or not, as a whole.
"""
