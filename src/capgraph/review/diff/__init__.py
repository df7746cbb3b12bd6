"""`capgraph diff`: what a change to a project's files does to its agents' powers. Start at `compare.diff`.

`trees` reads a commit and the working tree, and `sides` loads each as a configuration. `settings`, `servers`, `agents`
and `outside` each compare one part, and yield the values of `changes`, which `render` prints.
"""
