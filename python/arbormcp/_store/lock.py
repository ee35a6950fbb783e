"""A lock among workers, on a key of the store.

It guards the renewal of a token, since an issuer takes a second refresh for theft.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import msgspec

from arbormcp._support.signing import random_id
from arbormcp._wire.errors import Refusal

from .store import FORMAT, Store

LOCK_LIFETIME = 30.0  # in case its holder dies
LOCKED_WORK = 20.0
LOCK_WAIT = 25.0
LOCK_POLL = 0.05


@asynccontextmanager
async def locked(store: Store, key: str, too_slow: Refusal) -> AsyncIterator[None]:
    """Raises `too_slow` if the wait, or the block, takes too long.

    The holder cannot be cancelled, or the issuer's new token would be lost.
    """
    # So that a holder that was frozen for too long does not release the next one's.
    own = msgspec.json.encode({"format": FORMAT, "holder": random_id(8)})
    give_up_at = anyio.current_time() + LOCK_WAIT
    while True:
        with anyio.CancelScope(shield=True):
            if await store.add(key, own, LOCK_LIFETIME):
                break
        if anyio.current_time() >= give_up_at:
            raise too_slow
        await anyio.sleep(LOCK_POLL)
    try:
        with anyio.move_on_after(LOCKED_WORK, shield=True) as work:
            yield
    finally:
        with anyio.CancelScope(shield=True), suppress(Refusal):
            await store.replace_if(key, own, None, 0)
    if work.cancelled_caught:
        raise too_slow
