import pytest

from tests.support.guarded import guarded


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def web(request):
    with guarded(request.param) as web:
        yield web
