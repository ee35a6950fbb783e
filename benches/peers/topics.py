"""A mock of GitHub's list of topics. It answers at once with the repository's name."""

import os

import uvicorn


async def app(scope, receive, send):
    body = b'{"names":["%s"]}' % scope["raw_path"].split(b"/")[3]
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
