"""A gateway's ceiling: uvicorn and aiohttp pass the bytes on, and read none of them."""

import os

import aiohttp
import uvicorn
import uvloop
from yarl import URL

from benches.peers.tools import UVICORN

BEHIND = URL(os.environ["BENCH_BEHIND"])
OF_ONE_HOP = {b"host", b"content-length", b"connection"}


def relay_through(session):
    async def app(scope, receive, send):
        body, event = b"", {"more_body": True}
        while event.get("more_body"):
            event = await receive()
            if event["type"] == "http.disconnect":
                return
            body += event["body"]
        headers = {
            name.decode(): value.decode()
            for name, value in scope["headers"]
            if name not in OF_ONE_HOP
        }
        async with session.post(BEHIND, data=body, headers=headers) as response:
            reply = await response.read()
        start = {"status": response.status, "headers": response.raw_headers}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": reply})

    return app


async def main():
    async with aiohttp.ClientSession(
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
    ) as session:
        options = {"port": int(os.environ["PORT"]), "date_header": False, **UVICORN}
        config = uvicorn.Config(relay_through(session), lifespan="off", **options)
        await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(main())
