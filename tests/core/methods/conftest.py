import pytest

from tests.core.methods.server import build
from tests.core.methods.wire import SERVER
from tests.support import Child, serving_http


@pytest.fixture
async def server(anyio_backend):
    async with build().running() as running:
        yield running


@pytest.fixture(scope="package", params=["asyncio", "trio"])
def web(request):
    """Shared, so a test that changes its definitions must change them back."""
    with serving_http(
        SERVER, env={"MCP_BACKEND": request.param, "KEEP_ALIVE": 3600}
    ) as client:
        yield client


@pytest.fixture
def child(backend):
    with Child(SERVER, env={"MCP_BACKEND": backend}) as process:
        yield process
