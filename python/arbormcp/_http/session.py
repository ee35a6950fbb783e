"""Sees a request through its retries and redirects, and words and logs its failure."""

import time
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from arbormcp._log.logger import Logger
from arbormcp._support.retry import Backoff, wait_after

from .address import Address
from .backend import HTTPBackend, NetworkFailure, Request, cause_of
from .connections import SAFE_METHODS
from .reply import Reply, Stream, Unreachable, UpstreamError

MAX_REDIRECTS = 5

_REDIRECTS = {301, 302, 303, 307, 308}
_CONNECTION_FAILED = "The connection to the upstream API failed."


class Sender:
    """A client's policy. `backend` is set while the client is open."""

    def __init__(
        self, address: Address, backoff: Backoff, max_bytes: int, log: Logger
    ) -> None:
        self.backend: HTTPBackend | None = None
        self._address = address
        self._backoff = backoff
        self._max_bytes = max_bytes
        self._log = log

    async def send(self, request: Request, timeout: float, repeatable: bool) -> Reply:
        """The successful answer, within `timeout` seconds, or an `UpstreamError`."""
        ends_at = time.monotonic() + timeout
        seconds = timeout
        attempt = 0
        while True:
            try:
                return await self._attempt(request, seconds, ends_at, repeatable)
            except TimeoutError:
                problem = f"The upstream API did not answer within {timeout:g} s."
                message = f"{problem} {_advice(repeatable)}"
                raise UpstreamError(message, retryable=True) from None
            except UpstreamError as error:
                is_last = attempt >= self._backoff.max_retries
                if is_last or not (repeatable and error.retryable):
                    raise
                seconds = ends_at - time.monotonic()
                wait = wait_after(error, self._backoff, attempt, seconds)
                if wait is None:
                    raise
                reason = str(error)
            await anyio.sleep(wait)
            attempt += 1
            seconds = ends_at - time.monotonic()
            self._log.info(
                "Retrying",
                method=request.method,
                url=request.url,
                retry=attempt,
                after=reason,
            )

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[Stream]:
        """One exchange, whatever its status, with no retry, redirect or deadline."""
        try:
            async with self._open_backend().stream(request) as stream:
                yield stream
        except NetworkFailure as failure:
            kind = UpstreamError
            if not failure.was_connected:
                kind = Unreachable
            error = kind(_CONNECTION_FAILED, retryable=failure.retryable)
            raise error from failure.__cause__

    def follow(self, reply: Reply, reference: str) -> str:
        """The URL of a redirect or a link. Another origin raises `UpstreamError`."""
        url = self._address.follow(reply.url, reference)
        if url is None:
            raise reply.error("pointed to another origin, which was not contacted")
        return url

    def log_failure(self, error: UpstreamError, method: str, url: str) -> None:
        """Gives the log the URL and the cause, which the error keeps from the model."""
        cause = cause_of(error)
        if cause:
            self._log.warning("%s", error, method=method, url=url, cause=cause)
        else:
            self._log.warning("%s", error, method=method, url=url)

    async def _attempt(
        self, request: Request, seconds: float, ends_at: float, repeatable: bool
    ) -> Reply:
        """One attempt, with its redirects."""
        for _ in range(MAX_REDIRECTS + 1):
            if seconds <= 0:
                raise TimeoutError
            try:
                if self._log._wants_debug():
                    reply = await self._send_and_log(request, seconds)
                else:
                    reply = await self._open_backend().send(request, seconds)
            except NetworkFailure as failure:
                message = f"{_CONNECTION_FAILED} {_advice(repeatable)}"
                error = UpstreamError(message, retryable=failure.retryable)
                raise error from failure.__cause__
            except zlib.error as cause:
                message = "The upstream API sent a body that cannot be decompressed."
                raise UpstreamError(message) from cause
            if reply.status not in _REDIRECTS or "location" not in reply.headers:
                return self._successful(reply, repeatable)
            request = self._redirected(request, reply)
            seconds = ends_at - time.monotonic()
        raise reply.error(f"redirected more than {MAX_REDIRECTS} times")

    async def _send_and_log(self, request: Request, seconds: float) -> Reply:
        method, url = request.method, request.url
        self._log.debug("Request", method=method, url=url, headers=request.headers)
        started = time.perf_counter()
        reply = await self._open_backend().send(request, seconds)
        self._log.debug(
            "Response",
            method=method,
            url=url,
            status=reply.status,
            bytes=len(reply.body),
            ms=round((time.perf_counter() - started) * 1000),
        )
        return reply

    def _successful(self, reply: Reply, repeatable: bool) -> Reply:
        if not 200 <= reply.status < 300:
            raise reply.status_error(repeatable=repeatable)
        if reply.is_too_large:
            raise reply.error(f"sent more than {self._max_bytes} bytes. Ask for less")
        return reply

    def _redirected(self, request: Request, reply: Reply) -> Request:
        url = self.follow(reply, reply.headers["location"])
        # After a write, a 302 may mean "done, see here", "moved" or "sign in". To
        # repeat the write could do harm, and a GET could pass a lost one for done.
        if reply.status == 302 and request.method not in SAFE_METHODS:
            raise reply.error(
                "answered 302 (Found), which is not followed after a write. "
                "The request may still have been carried out"
            )
        if reply.status != 303 or request.method == "HEAD":
            return Request(request.method, url, request.headers, request.body)
        headers = {
            name: value
            for name, value in request.headers.items()
            if not name.startswith("content-")
        }
        return Request("GET", url, headers, b"")

    def _open_backend(self) -> HTTPBackend:
        if self.backend is None:
            raise RuntimeError("This Client is not open. Use it inside `async with`.")
        return self.backend


def _advice(repeatable: bool) -> str:
    if repeatable:
        return "Try again later."
    return "The request may still have been carried out."
