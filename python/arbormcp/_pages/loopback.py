"""Serves pages to the user's own browser, on 127.0.0.1."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from .browser import is_wsl
from .layout import notice
from .messages import BadRequest, PageRequest, Response, check_size

REQUEST_SECONDS = 10.0
MAX_VISITORS = 64


class LoopbackSite(ThreadingTCPServer):
    """Answers with `respond` until `close_after`. Raises `OSError` for a taken port.

    Port 0 is any that is free. The site has threads of its own, so that its last page
    can outlast the call that needed it, and `respond` runs on them. Requests that name
    another host, and forms from another site, never reach it. Any local program can
    connect, so `respond` must look for a secret in the URL. Where other users may
    learn that, `own_user_only` keeps them out, as far as the system tells who connects.
    """

    daemon_threads = True
    allow_reuse_address = os.name == "posix"  # On Windows it would share the port.
    timeout = 0.1  # how soon a closing is noticed

    def __init__(
        self,
        port: int,
        respond: Callable[[PageRequest], Response],
        *,
        own_user_only: bool = False,
    ) -> None:
        super().__init__(("127.0.0.1", port), _Visit)
        self.port: int = self.server_address[1]
        self.origin = f"http://127.0.0.1:{self.port}"
        self.respond, self.own_user_only = respond, own_user_only
        self._closes_at = math.inf
        self._room = threading.Semaphore(MAX_VISITORS)
        threading.Thread(target=self._serve, name="arbormcp pages", daemon=True).start()

    def close_after(self, seconds: float) -> None:
        """Returns at once. The site never keeps the process from exiting."""
        self._closes_at = time.monotonic() + seconds

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:  # The browser has gone.
            pass
        finally:
            self._room.release()

    def _serve(self) -> None:
        with self:
            while time.monotonic() < self._closes_at:
                self.handle_request()


class _Visit(BaseHTTPRequestHandler):
    server: LoopbackSite
    timeout = REQUEST_SECONDS

    def do_GET(self) -> None:
        try:
            response = self.server.respond(self._request())
        except BadRequest as error:
            response = notice("This cannot be shown", str(error), status=error.status)
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing is logged, since the URLs hold secrets."""

    def _request(self) -> PageRequest:
        origin = self.server.origin
        # A site elsewhere could have pointed a name of its own at this address.
        if f"http://{self.headers['host']}" != origin:
            raise BadRequest(f"This page is only at {origin}.", 403)
        if self.server.own_user_only and _is_other_user(
            self.client_address[1], self.server.port
        ):
            raise BadRequest("This page is for another user of this machine.", 403)
        length = self.headers.get("content-length", "0")
        if not length.isdecimal() or len(length) > 20:
            raise BadRequest("The request is malformed.")
        check_size(int(length))
        path, _, query = self.path.partition("?")
        headers = [
            (name.lower().encode("latin-1"), value.encode("latin-1"))
            for name, value in self.headers.items()
        ]
        body = self.rfile.read(int(length))
        request = PageRequest(origin, self.command, path, query.encode(), headers, body)
        request.check_same_origin(origin)
        return request


def _is_other_user(their_port: int, our_port: int) -> bool:
    """By Linux's table of sockets. Under WSL the browser is not in that table."""
    if sys.platform != "linux" or is_wsl():
        return False
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        if os.access(table, os.R_OK)
        for line in table.read_text().splitlines()[1:]
    ]
    loopback = int.from_bytes(bytes([127, 0, 0, 1]), sys.byteorder)
    theirs, ours = (f"{loopback:08X}:{port:04X}" for port in (their_port, our_port))
    for _, local, remote, _, _, _, _, user, _, inode, *_ in rows:
        # A socket that has been closed has no inode, and is listed as root's.
        if local.endswith(theirs) and remote.endswith(ours) and inode != "0":
            return int(user) not in (0, os.geteuid())
    return any(row[1] == ours for row in rows)  # Else the table is hidden from us.
