"""Wiring capgraph into the hosts that a project is used with, checking that wiring, and taking it out again.

A `Plan` holds the files in memory, so every change can be shown before any is written. For each host, a `Wiring` knows
where its files are and what they need. `servers` moves a host's servers and restrictions under the policy. `record`
keeps what was changed, so that `uninstall` can put it back. Start at `installer`.

Only this project is affected. What a project's files define goes to its `capgraph.toml`. What the user's files define
stays in them, is switched off for this project, and is copied to the user's private settings for it, as is any secret.
"""
