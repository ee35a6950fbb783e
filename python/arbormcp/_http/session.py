"""Requests to one origin: their credentials, retries, redirects and errors."""

import ssl
import time
import zlib
from base64 import b64encode
from collections.abc import Awaitable, Mapping
from typing import Any, Self, TypedDict, TypeVar, Unpack

import anyio
from msgspec import structs

from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import touch_secrets
from arbormcp._native import VERSION
from arbormcp._support.failures import tls_refusal
from arbormcp._support.retry import Backoff, wait_after
from arbormcp._wire.ambient import ExchangeSpan, exchange_span

from .address import Address
from .backend import HTTPBackend, NetworkFailure, OnChunk, Request, cause_of
from .bodies import encode_body
from .connections import SAFE_METHODS, Connections
from .headers import TOKEN, checked, secrets_in, trace_headers
from .in_process import App, InProcessBackend
from .reply import Reader, Reply, UpstreamError

T = TypeVar("T")

MAX_REDIRECTS = 5

_REDIRECTS = {301, 302, 303, 307, 308}
_MAY_HAVE_RUN = "The request may still have been carried out."
_HAS_RUN = "The request itself was carried out, so do not repeat it."
_CONNECTION_FAILED = "The connection to the upstream API failed."
_IDEMPOTENT = {*SAFE_METHODS, "PUT", "DELETE"}
_HEADERS = {
    "accept": "application/json",
    "accept-encoding": "gzip",
    "user-agent": f"arbormcp/{VERSION}",
}


class RequestOptions(TypedDict, total=False):
    params: Mapping[str, Any] | None
    headers: Mapping[str, str] | None
    json: object
    data: Mapping[str, Any] | None
    content: bytes | str | None
    idempotent: bool
    timeout: float | None


class HTTPSession:
    """What `arbormcp.http.Client`, OpenAPI tools and the MCP client send requests with.

    The arguments are those of `Client`. `send` takes a path and a query that are
    escaped already.
    """

    def __init__(
        self,
        base_url: str,
        *,
        headers: Mapping[str, str] | None = None,
        params: Mapping[str, Any] | None = None,
        retries: int | Backoff = 3,
        timeout: float = 30.0,
        max_response_bytes: int = 16 * 1024 * 1024,
        max_connections: int = 100,
        verify: ssl.SSLContext | bool = True,
        context: str = "http",
    ) -> None:
        if not (timeout > 0 and max_response_bytes > 0 and max_connections > 0):
            raise ValueError(
                "timeout, max_response_bytes and max_connections must be positive."
            )
        if not isinstance(retries, Backoff):
            retries = Backoff(max_retries=retries)
        address = Address(base_url, params)
        given = [*_login(address), *checked(headers).items()]
        self.address = address
        self._headers = _HEADERS | dict(given)
        self._secrets = list(secrets_in(given))
        for name, values in address.params.items():
            self._secrets += secrets_in((name, value) for value in values)
        touch_secrets(self._secrets)
        self._timeout = timeout
        self._max_bytes = max_response_bytes
        self._max_connections = max_connections
        self._verify = verify
        self._backoff = retries
        self._log = get_logger(context)
        self._backend: HTTPBackend | None = None  # Set while the session is open.
        self._app: InProcessBackend | None = None

    async def __aenter__(self) -> Self:
        if self._backend:
            raise RuntimeError(
                "This Client is already open. Open it once, and share it."
            )
        if self._app is not None:
            await self._app.open()
        self._backend = self._app or Connections(
            self.address.origin, self._verify, self._max_connections, self._max_bytes
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        backend, self._backend = self._backend, None
        if backend:
            await backend.aclose()

    @classmethod
    def for_app(
        cls,
        app: App,
        *,
        state: Mapping[str, Any] | None = None,
        base_url: str = "http://localhost",
        **options: Any,
    ) -> Self:
        """A session that calls `app` in this process. `state` is its lifespan's."""
        session = cls(base_url, **options)
        if state is None:
            state = {}
        origin = session.address.origin
        session._app = InProcessBackend(app, state, origin, session._max_bytes)
        return session

    async def send(
        self,
        method: str,
        target: str,
        *,
        on_chunk: OnChunk | None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply:
        """The successful reply. A failure is logged, and raises `UpstreamError`.

        `on_chunk(content_type, chunk)` also sees the body as it arrives, unless that is
        compressed.
        """
        url = self.address.resolve_encoded(target)
        try:
            return await self.fetch(method, url, options, on_chunk)
        except UpstreamError as error:
            self.log_failure(error, method, url)
            raise

    def fetch(
        self,
        method: str,
        url: str,
        options: RequestOptions,
        on_chunk: OnChunk | None = None,
    ) -> Awaitable[Reply]:
        """Like `send`, for a URL that `address` made. The caller logs a failure."""
        request = self._prepare(method, url, options)
        request.on_chunk = on_chunk
        timeout = options.get("timeout") or self._timeout
        repeatable = options.get("idempotent", request.method in _IDEMPOTENT)
        return self._send_with_retries(request, timeout, repeatable)

    def stream(self, request: Request, read: Reader[T]) -> Awaitable[T]:
        """One exchange, whatever its status: no retry, redirect, deadline or limit.

        The request's URL comes from `address`, and its headers are as `checked` gives
        them. The caller masks their secrets. See `HTTPBackend.stream` for the rest.
        """
        request.headers = self._headers | trace_headers() | request.headers
        request.headers["accept-encoding"] = "identity"
        if self._secrets:
            touch_secrets(self._secrets)
        return self._open_backend().stream(request, read)

    def follow(self, reply: Reply, reference: str) -> str:
        """The URL of a redirect or a link. Another origin raises `UpstreamError`."""
        url = self.address.follow(reply.url, reference)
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

    def _prepare(self, method: str, url: str, options: RequestOptions) -> Request:
        """The request as it will be sent. Its credentials are masked from here on."""
        if method not in _IDEMPOTENT and not TOKEN.fullmatch(method):
            raise ValueError(f"{method!r} is not an HTTP method.")
        request = Request(method.upper(), url, self._headers | trace_headers(), b"")
        if self._secrets:
            touch_secrets(self._secrets)
        if options:
            _apply(options, request)
        return request

    async def _send_with_retries(
        self, request: Request, timeout: float, repeatable: bool
    ) -> Reply:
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

    async def _attempt(
        self, request: Request, seconds: float, ends_at: float, repeatable: bool
    ) -> Reply:
        """One attempt, with its redirects."""
        caution = ""
        for _ in range(MAX_REDIRECTS + 1):
            if seconds <= 0:
                raise TimeoutError
            try:
                if span := exchange_span.get():
                    reply = await self._send_in_span(span, request, seconds)
                else:
                    reply = await self._send_once(request, seconds)
            except NetworkFailure as failure:
                error = _connection_error(failure, repeatable)
                error._may_have_run = failure.was_connected or bool(caution)
                raise error from failure.__cause__
            except zlib.error as cause:
                message = "The upstream API sent a body that cannot be decompressed."
                if not repeatable:
                    message += f" {_MAY_HAVE_RUN}"
                raise UpstreamError(message) from cause
            # A model repeats a call that failed, so it must hear if the write was done.
            if not repeatable and reply.status == 303:
                caution = _MAY_HAVE_RUN
            elif not repeatable and reply.status < 300:
                caution = caution or _HAS_RUN
            reply.caution = caution
            if reply.status not in _REDIRECTS or "location" not in reply.headers:
                return self._successful(reply, repeatable)
            request = self._redirected(request, reply)
            seconds = ends_at - time.monotonic()
        raise reply.error(f"redirected more than {MAX_REDIRECTS} times")

    def _send_once(self, request: Request, seconds: float) -> Awaitable[Reply]:
        if self._log._is_debug_enabled():
            return self._send_and_log(request, seconds)
        return self._open_backend().send(request, seconds)

    async def _send_in_span(
        self, span: ExchangeSpan, request: Request, seconds: float
    ) -> Reply:
        """The upstream's parent is that span, unless the caller has named another."""
        is_ours = trace_headers().items() <= request.headers.items()
        with span(request.method, self.address.origin) as tell_status:
            if is_ours:
                headers = request.headers | trace_headers()
                request = structs.replace(request, headers=headers)
            reply = await self._send_once(request, seconds)
            tell_status(reply.status)
            return reply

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
            return structs.replace(request, url=url)
        headers = {
            name: value
            for name, value in request.headers.items()
            if not name.startswith("content-")
        }
        return Request("GET", url, headers, b"", request.on_chunk)

    def _open_backend(self) -> HTTPBackend:
        if self._backend is None:
            raise RuntimeError("This Client is not open. Use it inside `async with`.")
        return self._backend


def _connection_error(failure: NetworkFailure, repeatable: bool) -> UpstreamError:
    reason = tls_refusal(failure)
    if reason is None:
        message = f"{_CONNECTION_FAILED} {_advice(repeatable)}"
        return UpstreamError(message, retryable=failure.retryable)
    message = f"{_CONNECTION_FAILED} TLS was refused ({reason}), and would be again."
    if not repeatable:  # The write may have come before a redirect.
        message += f" {_MAY_HAVE_RUN}"
    return UpstreamError(message)


def _advice(repeatable: bool) -> str:
    if repeatable:
        return "Try again later."
    return _MAY_HAVE_RUN


def _apply(options: RequestOptions, request: Request) -> None:
    """Adds a call's own body and headers to a request."""
    unknown = options.keys() - RequestOptions.__optional_keys__
    if unknown:
        raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
    json = options.get("json")
    request.body, content_type = encode_body(
        json, options.get("data"), options.get("content")
    )
    # A content type among the client's own headers holds for forms, not for JSON.
    if content_type and (json is not None or "content-type" not in request.headers):
        request.headers["content-type"] = content_type
    own = checked(options.get("headers"))
    if own:
        touch_secrets(secrets_in(own.items()))
        request.headers |= own


def _login(address: Address) -> list[tuple[str, str]]:
    """The header for a login in the base URL, if there is one."""
    if not (address.username or address.password):
        return []
    login = b64encode(f"{address.username}:{address.password}".encode())
    return [("authorization", f"Basic {login.decode()}")]
