"""Django keeps a database connection for each thread, and tends it around a request."""

import sys
from collections.abc import Callable
from typing import TypeVar

from arbormcp._log.logger import get_logger

T = TypeVar("T")

log = get_logger("arbormcp")


def with_fresh_connections(function: Callable[[], T]) -> T:
    """Call it as Django calls a view, if Django is in use."""
    if "django.db" in sys.modules:
        _close_old_connections()
    try:
        return function()
    finally:
        if "django.db" in sys.modules:
            _close_old_connections()


def _close_old_connections() -> None:
    """Those of this thread that are broken, or older than `CONN_MAX_AGE`."""
    # Absent while another thread is still importing the module.
    close = getattr(sys.modules["django.db"], "close_old_connections", None)
    if close is None or not sys.modules["django.conf"].settings.configured:
        return
    try:
        close()
    except Exception:  # It must not end the thread, or take a result's place.
        log.exception("Django could not close a database connection")
