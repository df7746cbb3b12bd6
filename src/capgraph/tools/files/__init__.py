"""Read, Write, Edit, NotebookEdit, Glob and Grep, each in the module of its name, and what they share."""
