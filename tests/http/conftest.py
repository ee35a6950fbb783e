import pytest

from tests.support.scripted_http import Upstream


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture
def elsewhere():
    """A second origin."""
    with Upstream() as server:
        yield server


@pytest.fixture(params=["asyncio-aiohttp", "asyncio-httpx", "trio-httpx"])
def engine(request, monkeypatch, clean_settings):
    """Each engine on each of its backends. Gives the backend's name."""
    backend, _, name = request.param.partition("-")
    monkeypatch.setenv("MCP_HTTP_CLIENT", name)
    return backend
