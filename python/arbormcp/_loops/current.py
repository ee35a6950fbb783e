"""Finds the running event loop, and loads the code for that one alone."""

import sys
from typing import Any

from anyio.lowlevel import current_token

from .loop import Loop


def current_loop() -> Loop:
    """A new `Loop` for the event loop of the current task."""
    token = current_token()
    native: Any = getattr(token, "native_token", token)  # anyio wraps it from 4.11 on.
    if hasattr(native, "call_soon"):
        from .on_asyncio import AsyncioLoop

        return AsyncioLoop(native)
    from .on_trio import TrioLoop

    return TrioLoop(native)


def name_loop(name: str | None) -> None:
    """Tell anyio which loop, if any, runs the current context.

    It asks sniffio, which sees no loop in an asyncio callback, and believes a thread
    with a copy of the loop's context to be the loop's.
    """
    sniffio = sys.modules.get("sniffio")
    if sniffio is not None:
        sniffio.current_async_library_cvar.set(name)
