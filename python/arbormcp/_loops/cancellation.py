"""Tells real cancellation from its look-alikes."""

import math
import sys

import anyio


def scope_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def being_cancelled() -> bool:
    """The same exception may outlive its scope or, on asyncio, be another task's."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        return scope_cancelled()
    return bool(asyncio.current_task().cancelling()) or scope_cancelled()
