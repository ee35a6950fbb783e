import pytest

from tests.approval.rig import Browser, Desktop
from tests.auth.login.provider import running_provider


@pytest.fixture
def desktop(tmp_path):
    return Desktop(tmp_path)


@pytest.fixture
def browser():
    with Browser() as browser:
        yield browser


@pytest.fixture
def provider():
    with running_provider() as provider:
        yield provider
