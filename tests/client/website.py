"""A web server on loopback, whose every answer a test writes."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.support import MODERN

DONE = {"content": [{"type": "text", "text": "done"}]}


class Visit(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.place, query = urlsplit(self.path)[2:4]
        self.fields = dict(parse_qsl(query or self.body.decode()))
        self.message = json.loads(self.body) if self.body.startswith(b"{") else {}
        self.method = self.message.get("method")
        self.server.visits.append((self.command, self.path, self.method, self.headers))
        self.server.respond(self)

    do_GET = do_POST = do_DELETE = serve

    def answer(self, status, body=b"", kind="application/json", **headers):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.send_response(status)
        headers |= {"Content-Type": kind, "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def result(self, result, **headers):
        reply = {"jsonrpc": "2.0", "id": self.message["id"], "result": result}
        self.answer(200, reply, **headers)

    def error(self, code, status=200):
        error = {"code": code, "message": "Refused."}
        self.answer(
            status, {"jsonrpc": "2.0", "id": self.message["id"], "error": error}
        )

    def stream(self, texts):
        """Server-sent events from a queue, until it gives `None`."""
        self.close_connection = True
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        with suppress(OSError):
            while (text := texts.get()) is not None:
                self.wfile.write(text.encode())

    def as_modern_server(self):
        if self.method == "server/discover":
            self.result({"supportedVersions": [MODERN], "capabilities": {}})
        else:
            self.result(DONE)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(respond, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Visit) as site:
        if tls:
            site.socket = tls.wrap_socket(site.socket, server_side=True)
        site.respond = respond
        site.visits = []
        site.origin = f"http://127.0.0.1:{site.server_port}"
        site.url = f"{site.origin}/mcp"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
