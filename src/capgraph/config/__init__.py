"""From configuration files to one `Config`. Start at `load.load_config`.

`scopes` finds the files and `syntax` parses them. `schema` lists every setting, and `fields` reads a file against that
list. `managed` and `trust` decide what counts, and `merge` adds it up. `servers`, `agents` and `hooks` build the values
of their names.
"""
