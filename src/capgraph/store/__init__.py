"""State that outlives a call and that several processes share. Start at `store.Store`.

A `backend` keeps two things: tables of small rows that change atomically and may expire, and conversations, which are
lines appended under a lease. The backends are `embedded`, on SQLite and files, and `redis`, for many machines.
`approvals`, `quotas` and `conversations` are written once, on top of either.

Every operation is synchronous, so that a one-shot process needs no event loop, and raises `StoreDown` rather than
guess. Nothing is opened or created before it is needed.
"""
