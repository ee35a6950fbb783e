"""A scripted HTTP server on loopback."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl


def answer(body=None, status=200, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()

    def act(handler):
        handler.send_response(status)
        for name, value in {"content_length": len(content), **headers}.items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(content)

    return act


def raw(content):
    return lambda handler: handler.wfile.write(content)


def until_closed(handler):
    handler.server.stalled.set()
    with suppress(ConnectionError):
        handler.rfile.read()
    handler.server.hung_up.set()


@contextmanager
def unused_url():
    """A port of our own, on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def drop(handler):
    handler.close_connection = True


def cut_short(handler):
    answer(b"[1,", content_length=100)(handler)
    drop(handler)


def stall(handler):
    handler.server.stalled.set()
    handler.server.closing.wait(60)
    drop(handler)


def trickle(handler):
    answer(b"", content_length=10_000)(handler)
    for _ in range(3000):
        handler.wfile.write(b" ")
        if handler.server.closing.wait(0.02):
            break
    drop(handler)


def flood(handler):
    """64 MiB with no declared length."""
    handler.send_response(200)
    handler.end_headers()
    for _ in range(1024):
        handler.wfile.write(b" " * 65536)
    handler.server.flooded = True
    drop(handler)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        path, _, query = self.path.partition("?")
        self.seen = SimpleNamespace(
            method=self.command,
            target=self.path,
            path=path,
            query=dict(parse_qsl(query)),
            headers={name.lower(): value for name, value in self.headers.items()},
            body=self.rfile.read(int(self.headers.get("content-length", 0))),
            port=self.client_address[1],
        )
        self.server.requests.append(self.seen)
        actions = self.server.actions
        (actions.pop(0) if len(actions) > 1 else actions[0])(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = do_CONNECT = serve

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass


class Upstream(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.actions = [answer({"ok": True})]
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.hung_up = threading.Event()
        self.flooded = False

    def script(self, *actions):
        """One action for each request. The last repeats."""
        self.actions = list(actions)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.closing.set()
        self.shutdown()
        self.server_close()
