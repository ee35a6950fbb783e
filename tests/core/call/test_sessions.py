"""The tables of sessions do not fill through ordinary use."""

from contextlib import asynccontextmanager

import httpx
import pytest

from arbormcp import HTTPConfig, Server
from arbormcp._core.call import sessions
from tests.support import KEY, initialize, legacy, serving_http

pytestmark = pytest.mark.anyio

ROOM = 20
USES = {
    "log level": legacy("logging/setLevel", {"level": "debug"}),
    "subscription": legacy("resources/subscribe", {"uri": "note://1"}),
}


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    for limit in ("MAX_SUBSCRIPTIONS", "MAX_LOG_LEVELS", "MAX_ENDED_SESSIONS"):
        monkeypatch.setattr(sessions, limit, ROOM)


@asynccontextmanager
async def serving():
    app = Server("s").http_app(HTTPConfig(api_key=KEY))
    async with (
        app.lifespan(),
        httpx.AsyncClient(
            transport=httpx.ASGITransport(app),
            base_url="http://127.0.0.1",
            headers={"Authorization": f"Bearer {KEY}", "Accept": "application/json"},
        ) as web,
    ):
        yield web


async def session_using(web, message):
    opened = await web.post("/mcp", json=initialize())
    session = {"Mcp-Session-Id": opened.headers["mcp-session-id"]}
    assert "result" in (await web.post("/mcp", json=message, headers=session)).json()
    return session


async def status_of(web, session):
    return (await web.post("/mcp", json=legacy("ping"), headers=session)).status_code


@pytest.mark.parametrize("use", USES)
async def test_ended_sessions_make_room_and_cost_no_live_one(use):
    async with serving() as web:
        lasting = await session_using(web, USES[use])
        for _ in range(3 * ROOM):
            session = await session_using(web, USES[use])
            assert (await web.delete("/mcp", headers=session)).status_code == 200
            assert await status_of(web, session) == 404
        assert await status_of(web, lasting) == 200


async def test_an_ended_session_stays_ended_however_many_follow():
    async with serving() as web:
        ended = [await session_using(web, legacy("ping")) for _ in range(3 * ROOM)]
        for session in ended:
            await web.delete("/mcp", headers=session)
        assert {await status_of(web, session) for session in ended} == {404}


@pytest.mark.parametrize("use", USES)
async def test_the_oldest_abandoned_session_is_ended_to_make_room(use):
    async with serving() as web:
        left = [await session_using(web, USES[use]) for _ in range(ROOM + 5)]
        assert await status_of(web, left[0]) == 404
        assert await status_of(web, left[-ROOM // 2]) == 200


def test_a_session_with_an_open_stream_is_never_ended_to_make_room(backend):
    script = (
        "from arbormcp import Server; from arbormcp._core.call import sessions\n"
        f"sessions.MAX_SUBSCRIPTIONS = {ROOM}; Server('s').run()"
    )
    with serving_http("-c", script, env={"MCP_BACKEND": backend}) as web:

        def subscribed():
            session = web.session()
            reply = web.post("/mcp", json=USES["subscription"], headers=session)
            assert "result" in reply.json()
            return session

        def status(session):
            return web.post("/mcp", json=legacy("ping"), headers=session).status_code

        listening, idle = subscribed(), subscribed()
        with web.stream("GET", "/mcp", headers=listening):
            for _ in range(2 * ROOM):
                subscribed()
            assert (status(listening), status(idle)) == (200, 404)
