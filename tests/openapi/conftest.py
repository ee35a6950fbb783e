import pytest

from tests.openapi.support import mock_api


@pytest.fixture(scope="session")
def shared_api():
    with mock_api() as api:
        yield api


@pytest.fixture
def api(shared_api):
    shared_api.reset()
    return shared_api
