"""From configuration files to one `Config`. Start at `load.load_config`.

A setting is declared once, as a field of a struct (see `core.keys`). The declaration drives every step:

1. `scopes` finds the files, lowest precedence first, and `syntax` parses each into nodes that keep their lines.
   `dialects` translates the files of other products.
2. `schema` matches the nodes to the declarations, and `readers` converts each value. `settings_file` has the schema of
   a settings file. A fault becomes a diagnostic, which is an error if ignoring it could lose a restriction. For the
   same reason `rules` and `spelling` read a misspelt restriction as it was meant.
3. `managed` drops what an administrator has locked. `merge` adds up the rest, and asks `trust` about each project
   value that is looser than the value in force.
4. Servers, agents and hooks have schemas of their own, in `mcp_files`, `agents` and `hooks`. A project's server or
   hook is trusted as a whole, with the scripts that it runs (`commands`). An agent is not: it works within the
   session's policy, so only its mode, hooks and servers wait for trust, and any lifting of an earlier `read_only`.
"""
