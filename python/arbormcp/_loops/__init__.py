"""The few things that the hot path needs of asyncio or trio, without anyio's cost.

anyio starts a task in about the time that a whole call takes, and its scopes cancel
again at every `await`, which code written for asyncio does not expect. Everything
outside the path of a call uses anyio.
"""
