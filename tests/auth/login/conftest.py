import time
from types import SimpleNamespace

import pytest

from arbormcp._store import store
from tests.auth.login.provider import running_provider
from tests.auth.login.rig import login_at, serving


@pytest.fixture
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture
async def visitor(provider):
    async with serving(provider, login_at(provider.url)) as visitor:
        yield visitor


@pytest.fixture
def skip(monkeypatch):
    """Moves the wall clock on, and the in-process store's."""
    real_time, skipped = time.time, []
    monkeypatch.setattr(time, "time", lambda: real_time() + sum(skipped))
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr(store, "time", clock)

    def skip(seconds):
        skipped.append(seconds)

    return skip
