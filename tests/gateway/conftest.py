import os

import pytest

from arbormcp import Remote
from tests.gateway.rig import FEATUREFUL_SERVER, LEGACY, MODERN
from tests.support import KEY, serving_http

if os.environ.get("ARBORMCP_NODE_TESTS") != "1":
    collect_ignore_glob = ["test_node_*.py"]


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="session")
def url():
    with serving_http(FEATUREFUL_SERVER) as web:
        yield web.url


@pytest.fixture
def remote(request, url):
    return Remote(url, auth=KEY, revision=request.param, required=True)


@pytest.fixture
def modern(url):
    return Remote(url, auth=KEY, required=True)


@pytest.fixture(params=[MODERN, LEGACY], ids=["new-caller", "old-caller"])
def revision(request):
    return request.param
