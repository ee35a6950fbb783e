"""Calls that outlive their request: tasks, hand-overs, `durable=` and `once=`.

All are one stored record of a call and its outcome. `record.py` has its state table.

    tasks.py      the extension; it loads the rest when needed
    task.py       one task that runs in this worker
    runner.py     runs this worker's tasks, and answers for those of any worker
    ledger.py     their records in the store, and the lease that fences them
    durable.py    hands durable tasks back, and takes over those that nobody runs
    joining.py    finds the task that an earlier call with the same arguments began
    middleware.py asks the server's hooks before a call joins a task
    waiting.py    holds a request open for a task, and hands it over in time
    waiters.py    which requests wait for a task, in any worker
    adoption.py   makes a task of a call that is running already
    hand_over.py  the tools `wait_for_task` and `cancel_task`
    default_store.py  the file that keeps `durable=` and `once=` when no store is set
    set_up.py     keeps apart the accounts that share that file
"""
