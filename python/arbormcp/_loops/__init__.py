"""Concurrency on asyncio and trio.

`loop` is the few things that the path of a call needs, without anyio's cost: anyio
starts a task in about the time that a whole call takes, and its scopes cancel again at
every `await`, which code written for asyncio does not expect. `on_asyncio` and
`on_trio` implement it, and `current` picks one. Everything outside that path uses
anyio, with the helpers in `tasks` and `waiting`.
"""
