"""From a proposed call to its outcome.

Every call is prepared and decided in the same way, whoever asks:

    prepare(call, view)         find the tool in the graph, normalise, validate, describe as actions    `prepare`
    decide(prepared, context)   allow, ask or deny                                                      `policy.decide`

`check` stops there. It needs only an immutable `AgentView`, and no event loop. For a real call, `call` goes on:

    hooks       may object or rewrite; rewritten input is prepared again                                `hooks`
    approval    an ask is settled by a stored answer or by an approver, or else it waits                `authorisation`
    history     its labels are added and its quotas reserved                                            `history`
    audit       the line is written before anything runs                                                `audit`
    run         with the very value that was judged; a large result is cut down                         `spill`

It ends as `Done`, `Refused` or `Pending`. The call is decided again after every wait, so a deny that arrives meanwhile
wins. A pending call holds nothing in memory: its question is in the store (`approvals`), and the caller submits the
call again.

Start at `batch.run_calls`, which schedules the calls of one reply. `context` declares what a call needs of its agent.
"""
