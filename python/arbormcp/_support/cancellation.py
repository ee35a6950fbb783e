"""Tells real cancellation from its look-alikes, which only asyncio has."""

import math
import sys

import anyio


def scope_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def being_cancelled() -> bool:
    """On asyncio, awaiting another's cancelled task raises the same exception."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        return True
    return bool(asyncio.current_task().cancelling()) or scope_cancelled()
