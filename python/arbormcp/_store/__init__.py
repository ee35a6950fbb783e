"""What workers share: records, counters, broadcasts and a work queue.

    store, work_queue   The two protocols, each with its version in memory.
    sqlite*, doorbell   The store in a file, for the workers of one machine.
    redis*              The store on Redis or Valkey.
    shared              Chooses one by the scheme of `MCP_STORE_URL`.
    broadcasts, lock    Built on any `Store`.
    sole_worker         Needs no store: a lock among the workers of one parent.

A new store is a `Store` and a `WorkQueue`, chosen in `shared`. Its scheme must also
pass `store_url`, in `_support/settings.py`.
"""
