"""State that outlives a call and that several processes share. Start at `store.Store`.

A `backend` keeps two things: tables of small rows that change atomically and may expire, and conversations, which are
lines appended under a lease. `embedded` does it with SQLite and files, and `redis` for many machines. `approvals`,
`memory` and `quotas` are written once, on top of tables.

Every operation is synchronous, so that a one-shot process needs no event loop, and raises `StoreDown` rather than
guess. Nothing is opened or created before it is needed.
"""
