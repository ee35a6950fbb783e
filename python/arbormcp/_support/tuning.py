"""Spares the garbage collector walks on which it would find nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Allocations between collections: the default before Python 3.13, and since.
_OLD_THRESHOLD, _NEW_THRESHOLD = 700, 2000


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a stretch in which many objects are made, and few dropped."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This ages them all at once, or the next two collections would walk them.
        if not _has_frozen_objects():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def collector_tuned() -> Iterator[None]:
    """For a process that is the server's own, unless its author has tuned it.

    Calls that wait set off collections, which would walk every imported module.
    """
    young, *older = gc.get_threshold()
    if _has_frozen_objects() or young not in (_OLD_THRESHOLD, _NEW_THRESHOLD):
        yield
        return
    gc.freeze()
    gc.set_threshold(_NEW_THRESHOLD, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
        gc.unfreeze()


def _has_frozen_objects() -> bool:
    """Python 3.12 freezes a few hundred by itself."""
    return gc.get_freeze_count() > 1000
