"""Values and ports that every other layer shares.

Read `tools` and `graph` for what the model may see, `actions` and `rules` for what a call may do, and `ports` for what
a tool is. `messages` and `events` are a conversation, and `settings` and `agents` are configuration once it is read.
`keys` is how a setting is declared.
"""
