"""Which tools may the model see? One pure function, `assemble.assemble`, answers for every kind of launch.

Each tool passes the filters in `stages`, and `deferral` settles which of those that remain wait for ToolSearch.
`resources` answers the same question for a server's resources and prompts, and `servers` finds the agents and rules
that expect something which no server offers.
"""
