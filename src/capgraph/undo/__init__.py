"""Taking back what an agent did to the workspace.

Each call that may change the workspace is a *step*, with a checkpoint before it and another after it. The difference
between the two is the agent's doing, and any other difference is the user's. Undo reverses the steps of one *turn*,
path by path, so the user's own edits stay. An undo is a step too, and can be reversed in the same way.

A checkpoint is a tree in a bare git repository in the state folder. The project's `.git` is saved as plain files, and
git never runs inside the project, whose settings could name a command.

Start at `checkpoints`, which records the steps. `coverage` says what a checkpoint holds, `scan` finds what changed
since the last one, `tree_store` stores it, and `restore` plans and performs an undo. `daemon` keeps a large
project's scan alive between processes.
"""
