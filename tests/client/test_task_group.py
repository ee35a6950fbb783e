"""What a connection cancels with, where a race is made to happen each time."""

import anyio
import pytest

from arbormcp._loops.current import current_loop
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


@pytest.mark.parametrize("pause", [0, 60])
@pytest.mark.parametrize("order", [1, -1])
async def test_a_time_out_that_meets_the_callers_cancellation_leaves_it_whole(
    order, pause
):
    callers, interrupter = anyio.CancelScope(), current_loop().new_interrupter()
    entered, journal = anyio.Event(), []

    async def call():
        with callers:
            with interrupter:
                entered.set()
                while True:
                    await anyio.sleep(pause)
            await anyio.sleep_forever()
        await anyio.lowlevel.checkpoint()
        journal.append("carried on")

    async with anyio.create_task_group() as group:
        group.start_soon(call)
        await entered.wait()
        for scope in (callers, interrupter)[::order]:
            scope.cancel()
    assert journal == ["carried on"]
