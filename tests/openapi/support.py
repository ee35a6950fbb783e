"""A mock API on loopback, and short ways to write documents and call their tools."""

import json
import threading
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from arbormcp import Server
from arbormcp.testing import Client

SHOP = Path(__file__).with_name("shop.py")
TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"


class Received(NamedTuple):
    method: str
    target: str
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        api = self.server
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        api.requests.append(Received(self.command, self.path, self.headers, sent))
        status, headers, body = api.replies.get(self.path, api.replies[None])
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = answer
    do_PATCH = do_HEAD = do_OPTIONS = do_TRACE = answer

    def log_message(self, *arguments):
        pass


class Api(ThreadingHTTPServer):
    """Records each request, and answers as it was last told to."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests = []
        self.replies = {}
        self.reply({"ok": True})

    def reply(self, body, status=200, type="application/json", at=None, **headers):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        if type:
            headers["content-type"] = type
        self.replies[at] = status, headers, body

    @asynccontextmanager
    async def client(self, source, **options):
        server = Server.from_openapi(source, **{"base_url": self.url, **options})
        async with Client(server) as client:
            yield client

    async def result(self, source, arguments=None, **options):
        """What the tool `act` gives."""
        async with self.client(source, **options) as client:
            return await client.call_tool("act", arguments)

    async def sent(self, source, arguments=None, **options):
        """The request that the tool `act` makes."""
        result = await self.result(source, arguments, **options)
        assert not result.is_error, result.text
        return self.requests[-1]

    async def refusal(self, source, arguments=None, **options):
        """Why the tool `act` makes no request."""
        before = len(self.requests)
        result = await self.result(source, arguments, **options)
        assert result.is_error
        assert len(self.requests) == before
        return result.text

    async def tools(self, source, **options):
        async with self.client(source, **options) as client:
            return {tool.name: tool for tool in await client.list_tools()}

    async def schema(self, source, **options):
        return (await self.tools(source, **options))["act"].input_schema


@contextmanager
def mock_api():
    with Api() as api:
        thread = threading.Thread(target=api.serve_forever, args=[0.02])
        thread.start()
        try:
            yield api
        finally:
            api.shutdown()
            thread.join()


def document(paths, schemas=None, **keys):
    info = {"title": "Shop", "version": "2.1"}
    components = {"schemas": schemas or {}, **keys.pop("components", {})}
    head = {"openapi": "3.1.0", "info": info, "components": components}
    return {**head, "paths": paths, **keys}


def one(route, *parameters, schemas=None, top=None, **keys):
    """A document whose only operation is named `act`."""
    method, path = route.split()
    operation = {"operationId": "act", "parameters": list(parameters), **keys}
    return document({path: {method.lower(): operation}}, schemas, **(top or {}))


def parameter(name, place, schema=TEXT, **keys):
    return {"name": name, "in": place, "schema": schema, **keys}


def body(schema, media_type="application/json", required=True, **keys):
    return {"required": required, "content": {media_type: {"schema": schema, **keys}}}


def posting(schema, *arguments, schemas=None, **options):
    request_body = body(schema, *arguments, **options)
    return one("POST /things", requestBody=request_body, schemas=schemas)


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}
