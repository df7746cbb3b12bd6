"""Running Read, Write, Edit, NotebookEdit, Glob and Grep. `changes` guards every write, and `disk` opens every file."""
