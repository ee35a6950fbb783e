"""The backend that calls an ASGI application in this process."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn
from urllib.parse import unquote

import anyio
import httpx
from anyio.abc import TaskGroup

from arbormcp._log.logger import get_logger
from arbormcp._support.urls import host_and_port

from .backend import Request, inflate
from .reply import Listener, RawHeaders, Reader, Reply

App = Callable[[Any, Any, Any], Awaitable[None]]

# After its answer, an application may still close a dependency, and the next call
# should see what that commits. Work that takes longer goes on behind the caller.
SETTLE_SECONDS = 1.0
MAX_RUNNING = 1_000  # Past this, callers wait for that work too.
CLOSE_SECONDS = 3.0

_log = get_logger("http")


class InProcessBackend:
    """Stands in for a server. An application's exception is logged, and is a 500."""

    _group: TaskGroup

    def __init__(
        self, app: App, state: Mapping[str, Any], origin: str, max_bytes: int
    ) -> None:
        url = httpx.URL(origin)
        self._app = app
        self._state = state
        self._origin = origin
        self._host = url.netloc.decode()
        self._scheme = url.scheme
        self._server = host_and_port(origin)
        self._max_bytes = max_bytes
        self._running = 0

    async def open(self) -> None:
        """The same task must call `aclose`."""
        self._group = await anyio.create_task_group().__aenter__()

    async def send(self, request: Request, seconds: float) -> Reply:
        exchange = _Exchange(request, self._max_bytes)
        self._group.start_soon(self._serve, request, exchange)
        deadline = anyio.current_time() + seconds
        try:
            with anyio.CancelScope(deadline=deadline) as timer:
                await exchange.ended.wait()
                if self._running <= MAX_RUNNING:
                    settled = anyio.current_time() + SETTLE_SECONDS
                    timer.deadline = min(deadline, settled)
                await exchange.returned.wait()
        finally:
            # As behind a web server, it hears that its caller has left, and may finish.
            exchange.ended.set()
            if self._running > MAX_RUNNING:
                exchange.scope.cancel()
            elif not exchange.is_answered:
                exchange.scope.deadline = deadline
        if exchange.is_too_large:
            return Reply(request.url, exchange.status, exchange.headers, None)
        # What an application does after its answer cannot take the answer back.
        if exchange.is_answered:
            return self._reply(request, exchange)
        if timer.cancelled_caught:
            raise TimeoutError
        return Reply(request.url, 500, [], b"")

    async def stream(self, request: Request, read: Reader[Any]) -> NoReturn:
        raise RuntimeError("Only a Client with a network address has streams.")

    async def aclose(self) -> None:
        """Gives unfinished work a moment. The lifespan belongs to whoever gave it."""
        self._group.cancel_scope.deadline = anyio.current_time() + CLOSE_SECONDS
        await self._group.__aexit__(None, None, None)

    async def _serve(self, request: Request, exchange: "_Exchange") -> None:
        self._running += 1
        try:
            with exchange.scope:
                try:
                    scope = self._scope(request)
                    await self._app(scope, exchange.receive, exchange.send)
                except anyio.get_cancelled_exc_class():
                    if exchange.is_answered:
                        _log.warning("A background task was cancelled", url=request.url)
                    raise
        except Exception:
            if not exchange.is_too_large:
                _log.exception("The application failed", url=request.url)
        finally:
            self._running -= 1
            exchange.ended.set()
            exchange.returned.set()

    def _scope(self, request: Request) -> dict[str, Any]:
        path, _, query = request.url.removeprefix(self._origin).partition("?")
        path = path or "/"
        headers = {"host": self._host} | request.headers
        headers["accept-encoding"] = "identity"
        if request.body:
            headers["content-length"] = str(len(request.body))
        return {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": self._scheme,
            "root_path": "",
            "path": unquote(path),
            "raw_path": path.encode(),
            "query_string": query.encode(),
            "headers": [(name.encode(), headers[name].encode()) for name in headers],
            "server": self._server,
            "client": ("127.0.0.1", 0),
            "state": dict(self._state),
        }

    def _reply(self, request: Request, exchange: "_Exchange") -> Reply:
        body: bytes | None = bytes(exchange.body)
        if request.method == "HEAD":
            body = b""
        for name, value in exchange.headers:
            if body and name.lower() == b"content-encoding":
                body = inflate(body, value.decode("latin-1"), self._max_bytes)
        return Reply(request.url, exchange.status, exchange.headers, body)


class _Exchange:
    """The server's end of one request."""

    def __init__(self, request: Request, max_bytes: int) -> None:
        self._request = request
        self._unread: bytes | None = request.body
        self._on_piece: Listener | None = None
        self._max_bytes = max_bytes
        self.scope = anyio.CancelScope()
        self.ended = anyio.Event()  # The answer is whole, or none will come.
        self.returned = anyio.Event()
        self.status = 500
        self.headers: RawHeaders = []
        self.body = bytearray()
        self.is_answered = False
        self.is_too_large = False

    async def receive(self) -> dict[str, Any]:
        if self._unread is not None:
            body, self._unread = self._unread, None
            return {"type": "http.request", "body": body, "more_body": False}
        await self.ended.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Mapping[str, Any]) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = list(message.get("headers", ()))
            if self._request.on_chunk:
                named = Reply("", self.status, self.headers, b"").headers
                self._on_piece = self._request.listener(
                    self.status,
                    named.get("content-type", ""),
                    named.get("content-encoding", ""),
                )
        elif message["type"] == "http.response.body":
            piece = message.get("body", b"")
            if len(self.body) + len(piece) > self._max_bytes:
                self.is_too_large = True
                raise ConnectionError("The answer is over the client's size limit.")
            self.body += piece
            if self._on_piece and not self.ended.is_set():
                await self._on_piece(piece)
            self.is_answered = not message.get("more_body", False)
            if self.is_answered:
                self.ended.set()
