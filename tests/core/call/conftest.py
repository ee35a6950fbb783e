from pathlib import Path

import pytest

from tests.support import Child

SERVER = Path(__file__).with_name("server.py")


@pytest.fixture
def start(backend):
    return lambda **env: Child(SERVER, env={"MCP_BACKEND": backend, **env})
