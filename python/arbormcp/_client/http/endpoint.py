"""Sends requests to a server's URL with its credentials, and to nowhere else."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from copy import copy
from typing import TypeVar

import anyio
import httpx

from arbormcp._client.errors import ConnectionFailed, call_has_begun
from arbormcp._client.messages import MAX_MESSAGE_BYTES
from arbormcp._client.pending_request import PendingRequest
from arbormcp._client.remote import Remote
from arbormcp._http.media_types import essence
from arbormcp._http.reply import Stream

from .origin import MAX_DOCUMENT_BYTES, Origin, fetch, headers_of, read_body

T = TypeVar("T")
Reader = Callable[[Stream], Awaitable[T]]

MAX_REQUESTS = 500
# Answers and cancellations must get through while every request holds a connection.
SPARE_CONNECTIONS = 32
SEND_SECONDS = 30.0
MAX_REDIRECTS = 3
MAX_AUTH_STEPS = 20

# Only these keep the method and the body.
_REDIRECTS = (307, 308)


class _Moved(Exception):
    """The endpoint is at another path of the same origin."""


class Endpoint:
    """`origin` must be entered before the first request."""

    def __init__(self, remote: Remote) -> None:
        assert remote.url is not None
        url = httpx.URL(remote.url)
        self.origin = Origin(url, MAX_REQUESTS + SPARE_CONNECTIONS)
        self._url = url.copy_with(userinfo=b"", fragment=None)
        self._given_url = self._url  # Tokens are for this one, even after a redirect.
        self._target = url.raw_path.decode()
        self._headers = remote.headers
        self._auth = remote.auth

    async def send(
        self,
        method: str,
        headers: dict[str, str],
        body: bytes,
        read: Reader[T],
        pending: PendingRequest | None = None,
    ) -> T:
        """What `read` makes of the response. Raises `ConnectionFailed`."""
        headers = self._headers | headers
        for _ in range(1 + MAX_REDIRECTS):
            target = self._target
            try:
                if self._auth is not None:
                    request = httpx.Request(
                        method, self._url, headers=headers, content=body
                    )
                    return await self._authorized(self._auth, request, read, pending)
                async with self.origin.open(method, target, headers, body) as stream:
                    self._check_moved(stream)
                    return await read(stream)
            except _Moved:
                continue
        raise ConnectionFailed(f"{self.origin.label} redirects in a circle.")

    async def notify(
        self, headers: dict[str, str], body: bytes, read: Reader[None]
    ) -> None:
        """POST a notification or an answer, which has no time-out of its own."""
        with anyio.move_on_after(SEND_SECONDS):
            return await self.send("POST", headers, body, read)
        raise ConnectionFailed(
            f"{self.origin.label} did not take a message in time.", may_have_run=True
        )

    def at(self, location: str) -> "Endpoint":
        """Another path of this origin, with the same connections and credentials."""
        other = copy(self)
        if not other._move_to(location):
            raise ConnectionFailed(
                f"{self.origin.label} names an endpoint outside its own origin."
            )
        return other

    async def _authorized(
        self,
        auth: httpx.Auth,
        request: httpx.Request,
        read: Reader[T],
        pending: PendingRequest | None,
    ) -> T:
        """Follows the protocol of `httpx.Auth`, which may ask for other requests."""
        request.extensions["mcp_resource"] = self._given_url
        request.extensions["mcp_exchange"] = pending
        url = request.url
        async with AsyncExitStack() as stack:
            flow = auth.async_auth_flow(request)
            stack.push_async_callback(flow.aclose)
            request = await anext(flow)
            for _ in range(MAX_AUTH_STEPS):
                if _place(request.url) != _place(url):
                    response = await fetch(request)
                    try:
                        request = await flow.asend(response)
                    except StopAsyncIteration:
                        break
                    continue
                target, body = request.url.raw_path.decode(), await request.aread()
                async with self.origin.open(
                    request.method, target, headers_of(request), body
                ) as opened:
                    self._check_moved(opened)
                    # An auth may repeat a request that was served, as after a 500.
                    if not 300 <= opened.status < 500:
                        stack.enter_context(call_has_begun())
                    stream, response = await _as_response(opened, request, auth)
                    try:
                        request = await flow.asend(response)
                    except StopAsyncIteration:
                        return await read(stream)
            raise ConnectionFailed("This server's `auth=` did not finish signing in.")

    def _check_moved(self, stream: Stream) -> None:
        """Many frameworks send `/mcp` on to `/mcp/`."""
        location = stream.status in _REDIRECTS and stream.headers.get("location")
        if location and self._move_to(location):
            raise _Moved

    def _move_to(self, location: str) -> bool:
        """False if it is in another origin, which must not see the credentials."""
        try:
            url = self._url.join(location)
        except httpx.InvalidURL:
            return False
        if (url.scheme, url.netloc) != (self._url.scheme, self._url.netloc):
            return False
        self._url, self._target = url, url.raw_path.decode()
        return True


def is_event_stream(stream: Stream) -> bool:
    return media_type(stream) == "text/event-stream"


def media_type(stream: Stream) -> str:
    return essence(stream.headers.get("content-type", ""))


def _place(url: httpx.URL) -> tuple[str, bytes, str]:
    return url.scheme, url.netloc, url.path


async def _as_response(
    stream: Stream, request: httpx.Request, auth: httpx.Auth
) -> tuple[Stream, httpx.Response]:
    """The response for an `httpx.Auth` to judge, and one whose body is still unread."""
    content = b""
    wants_body = auth.requires_response_body or stream.status >= 400
    if wants_body and not is_event_stream(stream):
        limit = MAX_DOCUMENT_BYTES
        if stream.status < 400:
            limit = MAX_MESSAGE_BYTES
        content = await read_body(stream, limit) or b""
        stream = Stream(stream.status, stream.headers, _once(content))
    response = httpx.Response(
        stream.status, headers=stream.headers, content=content, request=request
    )
    return stream, response


async def _once(content: bytes) -> AsyncIterator[bytes]:
    yield content
