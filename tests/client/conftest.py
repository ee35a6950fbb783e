import sys
from pathlib import Path

import pytest

from arbormcp import Remote
from tests.support import KEY, serving_http

UPSTREAM = Path(__file__).with_name("upstream.py")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="session")
def url():
    with serving_http(UPSTREAM) as web:
        yield web.url


@pytest.fixture
def command():
    return [sys.executable, UPSTREAM]


@pytest.fixture(params=["stdio", "http"])
def remote(request):
    if request.param == "stdio":
        return Remote(request.getfixturevalue("command"))
    return Remote(request.getfixturevalue("url"), auth=KEY)
