"""The ceiling: decode the request, call the tool, encode the reply. No checks."""

import asyncio
import os
import sys

import msgspec

from benches.peers.tools import TOOLS, UVICORN, Query

FUNCTIONS = {function.__name__: function for function in TOOLS}
META = {"io.modelcontextprotocol/serverInfo": {"name": "bench", "version": "1.0.0"}}
decode, encode = msgspec.json.Decoder().decode, msgspec.json.Encoder().encode


async def handle(message):
    request = decode(message)
    name, arguments = request["params"]["name"], request["params"]["arguments"]
    if name == "search":
        arguments["query"] = Query(**arguments["query"])
    value = FUNCTIONS[name](**arguments)
    if name != "add_sync":
        value = await value
    if isinstance(value, str):
        result = {"content": [{"type": "text", "text": value}]}
    else:
        data = encode(value)
        result = {
            "content": [{"type": "text", "text": data.decode()}],
            "structuredContent": msgspec.Raw(data),
        }
    result["resultType"], result["_meta"] = "complete", META
    return encode({"jsonrpc": "2.0", "id": request["id"], "result": result})


async def stdio():
    rest = b""
    while chunk := os.read(0, 65536):
        *lines, rest = (rest + chunk).split(b"\n")
        sys.stdout.buffer.write(
            b"".join([await handle(line) + b"\n" for line in lines])
        )
        sys.stdout.buffer.flush()


async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    body, event = b"", {"more_body": True}
    while event.get("more_body"):
        event = await receive()
        if event["type"] == "http.disconnect":
            return
        body += event["body"]
    reply = await handle(body)
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(reply)),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": reply})


def main():
    if "PORT" not in os.environ:
        asyncio.run(stdio())
    elif os.environ.get("MCP_HTTP_SERVER") != "hypercorn":
        import uvicorn

        uvicorn.run(app, port=int(os.environ["PORT"]), lifespan="off", **UVICORN)
    else:
        from hypercorn.asyncio import serve
        from hypercorn.config import Config

        config = Config.from_mapping(
            keep_alive_max_requests=sys.maxsize, include_server_header=False
        )
        config.bind = f"127.0.0.1:{os.environ['PORT']}"
        asyncio.run(serve(app, config))


if __name__ == "__main__":
    main()
