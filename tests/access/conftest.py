import pytest

from tests.access.issuer import running_issuer
from tests.access.support import guarded


@pytest.fixture
def issuer():
    with running_issuer() as issuer:
        yield issuer


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def web(request):
    with guarded(request.param) as web:
        yield web
