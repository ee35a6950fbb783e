"""What an earlier release stored still opens, and a later one's is not misread."""

import json

import pytest

from arbormcp import RPCError
from arbormcp._auth.login.records import Grant, Identity, Vault
from arbormcp._store.store import LocalStore
from tests.auth.login.rig import STATE_KEY

pytestmark = pytest.mark.anyio

NAME = "login:grant:1"
FORMAT_1 = {
    "format": 1,
    "nonce": "Q8VP3BoJZAqeyUiO",
    "data": (
        "iyxmGC+SSXOQdKraiVVd5eZdd7GNWAAdesqxkm7zwPEWfLWcyDDltYEU7/J21naFGX0rH0kniEth"
        "7EzjjQfSrubJcitnVWGM5szzyzDU9rPnNjm55YxaXujXAa3mK+EG6lC2/82dwa8n7t+RxIXRkBwR"
        "KZdfxbgi9mSwBgS38cDLrveP2LrVNDCo/G+UIZ2qhBkOcLaJkqjop5Vf5oTBZpc3G4iXTYUkURru"
        "nxkPHWpVnM9KIFTVA/YTzpW3omQsvE+HkycrJjt8PBSw0HoJ"
    ),
}


async def opened(record):
    store = LocalStore()
    await store.put(NAME, json.dumps(record).encode(), 60)
    return await Vault(store, [STATE_KEY], ["setting"]).get(NAME, Grant)


async def test_a_grant_of_the_first_format_opens():
    identity = Identity("i#ada", {"sub": "ada"}, "a", "r", 5.0)
    assert await opened(FORMAT_1) == Grant(identity, ["read"], ["read"], 9.0, 2, 7.0)


async def test_another_format_is_named():
    with pytest.raises(RPCError, match=r"has format 2.* reads format 1"):
        await opened(FORMAT_1 | {"format": 2})
