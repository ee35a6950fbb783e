"""Keeps an authenticator's secret out of the logs for as long as it exists."""

import weakref
from collections import Counter, deque
from contextlib import suppress

from arbormcp._log.redaction import hold_secrets, release_secrets

# Released by the next call, since a finalizer could run in the middle of a redaction.
_unneeded: deque[Counter[str]] = deque()


def mask_while_alive(owner: object, secret: str) -> None:
    """Unlike `add_secret`, it fills no table when keys come and go."""
    with suppress(IndexError):
        while True:
            release_secrets(_unneeded.popleft())
    weakref.finalize(owner, _unneeded.append, hold_secrets([secret]))
