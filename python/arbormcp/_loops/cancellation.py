"""Tells real cancellation from its look-alikes."""

import math
import sys

import anyio

from .current import running_asyncio


def scope_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def being_cancelled() -> bool:
    """The same exception may outlive its scope or, on asyncio, be another task's."""
    if scope_cancelled():
        return True
    return running_asyncio() and bool(
        sys.modules["asyncio"].current_task().cancelling()
    )
