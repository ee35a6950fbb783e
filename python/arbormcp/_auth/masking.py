"""Keeps an authenticator's secret out of the logs for as long as it exists."""

import weakref
from collections import deque
from contextlib import ExitStack, suppress

from arbormcp._log.redaction import holding_secrets

# Ended by the next call, since a finalizer could run in the middle of a redaction.
_unneeded: deque[ExitStack] = deque()


def mask_while_alive(owner: object, secret: str) -> None:
    """Unlike `add_secret`, it fills no table when keys come and go."""
    with suppress(IndexError):
        while True:
            _unneeded.popleft().close()
    holding = ExitStack()
    holding.enter_context(holding_secrets([secret]))
    weakref.finalize(owner, _unneeded.append, holding)
