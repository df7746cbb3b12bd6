"""Running calls. Start at `executor.Executor`.

A `batch` orders the calls of one reply. Each `call` finds its tool (`lookup`), passes the `gate` (`validation`, the
policy, `hooks` and `approvals`), goes into the `audit` log, and runs. A result that is too large is cut down in
`spill`.
"""
