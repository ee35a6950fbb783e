"""Names the handler that blocks the event loop: `MCP_DEBUG`."""

import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

from arbormcp._core.call.in_flight import InFlight
from arbormcp._log.logger import get_logger
from arbormcp._loops.current import current_loop
from arbormcp._loops.loop import Loop

# The loop is blocked if it leaves a callback waiting for this long.
PATIENCE = 0.1
INTERVAL = 0.02

_LIBRARIES = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")

log = get_logger("arbormcp.debug")


@contextmanager
def watching_the_loop() -> Iterator[None]:
    """Watch from a thread, which sees the culprit's stack while it still blocks."""
    stopped = threading.Event()
    watcher = threading.Thread(
        target=_watch,
        args=(current_loop(), threading.get_ident(), stopped),
        name="arbormcp debug",
        daemon=True,
    )
    watcher.start()
    try:
        yield
    finally:
        stopped.set()
        watcher.join()


def _watch(loop: Loop, loop_thread: int, stopped: threading.Event) -> None:
    while not stopped.wait(INTERVAL):
        answered = threading.Event()
        asked_at = time.monotonic()
        loop.call_from_thread(answered.set)
        if answered.wait(PATIENCE) or stopped.is_set():
            continue
        frame = sys._current_frames().get(loop_thread)
        culprit = frame and _culprit(frame)
        if culprit:
            log.warning(
                "%s is blocking the event loop at %s, so every other call waits. "
                "Await there, or make it a plain def",
                *culprit,
            )
        while not answered.wait(INTERVAL) and not stopped.is_set():
            pass
        if culprit:
            log.info("It blocked for %.2f s", time.monotonic() - asked_at)


def _culprit(innermost: FrameType) -> tuple[str, str] | None:
    """The call's name, and the line of its own code that it stands at."""
    name, place = None, None
    for frame, line in reversed(list(walk_stack(innermost))):
        file = frame.f_code.co_filename
        is_ours = frame.f_globals.get("__name__", "").startswith("arbormcp.")
        is_library = file.startswith(_LIBRARIES)
        if frame.f_code is InFlight.run.__code__:
            name = frame.f_locals["call"].name
        elif name and not is_ours and (place is None or not is_library):
            place = f"{file}:{line}"
    if name and place:
        return name, place
    return None
