"""Sends requests to a server's URL with its credentials, and to nowhere else."""

from collections.abc import Awaitable
from contextlib import AsyncExitStack
from copy import copy
from functools import partial
from typing import TypeVar

import anyio
import httpx
from msgspec.structs import replace

from arbormcp._client.errors import ConnectionFailed, call_has_begun
from arbormcp._client.messages import MAX_MESSAGE_BYTES
from arbormcp._client.pending_request import PendingRequest
from arbormcp._client.remote import Remote
from arbormcp._http.backend import Request
from arbormcp._http.headers import secrets_in
from arbormcp._http.media_types import essence
from arbormcp._http.reply import Reader, Stream
from arbormcp._log.redaction import touch_secrets

from .origin import MAX_DOCUMENT_BYTES, Origin, fetch

T = TypeVar("T")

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


class _NextStep(Exception):
    """An `httpx.Auth` has refused a response, and wants `request` sent."""

    def __init__(self, request: httpx.Request) -> None:
        self.request = request


class Endpoint:
    """`origin` must be entered before the first request."""

    def __init__(self, remote: Remote) -> None:
        assert remote.url is not None
        url = httpx.URL(remote.url)
        self.origin = Origin(url, MAX_REQUESTS + SPARE_CONNECTIONS)
        self._url = url.copy_with(userinfo=b"", fragment=None)
        self._given_url = self._url  # Tokens are for this one, even after a redirect.
        self._target = self.origin.url_of(url)
        self._headers = remote.headers
        self._secrets = list(secrets_in(remote.headers.items()))
        self._auth = remote.auth

    async def send(
        self,
        method: str,
        headers: dict[str, str],
        body: bytes,
        read: Reader[T],
        pending: PendingRequest | None = None,
    ) -> T:
        """What `read` makes of the response. Raises `ConnectionFailed`.

        `headers` have lower-case names and printable values, with no space around.
        """
        headers = self._headers | headers
        touch_secrets(self._secrets)
        for _ in range(1 + MAX_REDIRECTS):
            try:
                if self._auth is not None:
                    request = httpx.Request(
                        method, self._url, headers=headers, content=body
                    )
                    return await self._authorized(self._auth, request, read, pending)
                return await self.origin.exchange(
                    Request(method, self._target, headers, body),
                    partial(self._unless_moved, read),
                )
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
        url, flow = request.url, auth.async_auth_flow(request)

        async def read_if_accepted(opened: Stream) -> T:
            # An auth may repeat a request that was served, as after a 500.
            if not 300 <= opened.status < 500:
                stack.enter_context(call_has_begun())
            stream, response = await _as_response(opened, request, auth)
            try:
                following = await flow.asend(response)
            except StopAsyncIteration:
                return await read(stream)
            raise _NextStep(following)

        async with AsyncExitStack() as stack:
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
                try:
                    return await self.origin.exchange_for_auth(
                        request, partial(self._unless_moved, read_if_accepted)
                    )
                except _NextStep as step:
                    request = step.request
            raise ConnectionFailed("This server's `auth=` did not finish signing in.")

    def _unless_moved(self, read: Reader[T], stream: Stream) -> Awaitable[T]:
        """Many frameworks send `/mcp` on to `/mcp/`."""
        location = stream.status in _REDIRECTS and stream.headers.get("location")
        if location and self._move_to(location):
            raise _Moved
        return read(stream)

    def _move_to(self, location: str) -> bool:
        """False if it is in another origin, which must not see the credentials."""
        try:
            url = self._url.join(location)
        except httpx.InvalidURL:
            return False
        if (url.scheme, url.netloc) != (self._url.scheme, self._url.netloc):
            return False
        self._url, self._target = url, self.origin.url_of(url)
        return True


def is_event_stream(stream: Stream) -> bool:
    return media_type(stream) == "text/event-stream"


def media_type(stream: Stream) -> str:
    return essence(stream.content_type)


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
        content = await stream.read(limit) or b""
        stream = replace(stream, body=content)
    response = httpx.Response(
        stream.status, headers=stream.headers, content=content, request=request
    )
    return stream, response
