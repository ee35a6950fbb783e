"""An API that answers `GET /7` with `{"id":7}` after 5 ms."""

import asyncio
import os

import uvicorn


async def app(scope, receive, send):
    await asyncio.sleep(0.005)
    body = b'{"id":%s}' % scope["raw_path"][1:]
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    uvicorn.run(
        app,
        port=int(os.environ["PORT"]),
        lifespan="off",
        log_level="warning",
        timeout_keep_alive=600,
    )
