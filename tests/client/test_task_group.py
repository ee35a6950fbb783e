"""The task group under every connection, where a race is made to happen each time."""

import anyio
import pytest

from arbormcp._loops.tasks import background

pytestmark = pytest.mark.anyio


async def test_a_failure_that_meets_a_cancellation_is_raised_bare():
    journal = []
    with anyio.CancelScope() as stopping:
        try:
            async with background() as group:
                group.start_soon(anyio.sleep_forever)
                stopping.cancel()
                raise ConnectionError
        except ConnectionError:
            journal.append("failed")
        await anyio.lowlevel.checkpoint()
        journal.append("carried on")
    assert journal == ["failed"]
    assert stopping.cancelled_caught
