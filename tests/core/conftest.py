from functools import partial

import pytest

from arbormcp import Server
from arbormcp.testing import Client


@pytest.fixture
def server():
    return Server("desk", "1.0.0")


@pytest.fixture(params=["2026-07-28", "2025-11-25"])
def revision(request):
    return request.param


@pytest.fixture
def connect(revision):
    """The test client, in each era of the protocol."""
    return partial(Client, revision=revision)
