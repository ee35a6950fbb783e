from contextlib import ExitStack
from itertools import count

import pytest

from tests.accounts.rig import Person, new_site
from tests.auth.login.provider import running_provider

_numbers = count()


@pytest.fixture
def anyio_backend():
    """Of the clients. The workers run one backend each."""
    return "asyncio"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")


@pytest.fixture(scope="module")
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def site(provider, tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("site")) as site:
        site.start(provider.url, MCP_TRACE=site.folder / "trace.log")
        yield site


@pytest.fixture
def people(site, provider):
    """Two who have signed in, and have connected nothing."""
    with ExitStack() as stack:
        names = [f"{name}{next(_numbers)}" for name in ("ann", "bob")]
        pair = [stack.enter_context(Person(site, provider, name)) for name in names]
        for person in pair:
            person.sign_in()
        yield pair


@pytest.fixture
def ann(people):
    return people[0]


@pytest.fixture
def bob(people):
    return people[1]
