"""A client for the one JSON API that a server wraps."""

import re
import ssl
import time
import zlib
from base64 import b64encode
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, TypeVar, Unpack

import httpx
from msgspec import Struct, structs

from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import touch_secrets
from arbormcp._native import VERSION
from arbormcp._schema.encoding import BAD_RESULT, encode
from arbormcp._support.pagination import normalize
from arbormcp._support.retry import Attempt, Backoff, is_retryable, retry
from arbormcp._wire.errors import ResultError

from .address import Address, form_fields
from .bodies import Part, multipart
from .headers import checked, cookie_header, secrets_in, trace_headers
from .in_process import App, InProcess
from .pool import Pool
from .reply import Reply, Stream, UpstreamError, dig

if TYPE_CHECKING:
    import typing_extensions

    _T = typing_extensions.TypeVar("_T", default=Any)
else:
    _T = TypeVar("_T")

_IDEMPOTENT = {"GET", "HEAD", "OPTIONS", "PUT", "DELETE"}
_REDIRECTS = {301, 302, 303, 307, 308}
_MAX_REDIRECTS = 5
_NEXT_URL = re.compile(
    r"https?://|(/[^?]*)?\?"
)  # a slash alone could begin a base64 cursor
_TIMEOUTS = {
    "timeout": {"connect": 10.0}
}  # leaves time to try again; the total bounds all the rest
_HEADERS = {
    "accept": "application/json",
    "accept-encoding": "gzip",
    "user-agent": f"arbormcp/{VERSION}",
}


class _Options(TypedDict, total=False):
    params: Mapping[str, Any] | None
    headers: Mapping[str, str] | None
    json: object
    data: Mapping[str, Any] | None
    content: bytes | str | None
    idempotent: bool
    timeout: float | None


class Paginated(Struct, Generic[_T], frozen=True):
    """One page from an upstream. `total_count` is `None` if it did not say."""

    items: list[_T]
    total_count: int | None


class Client:
    """Open one with `async with`, in the server's lifespan, and share it among calls.

    Requests go only to the origin of `base_url`, and keep no cookies. `timeout` covers a whole call:
    queueing, retries and redirects. `context` labels the log records.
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
        address = self._address = Address(base_url, params)
        given = [*checked(headers).items()]
        if address.username or address.password:
            login = b64encode(
                f"{address.username}:{address.password}".encode()
            ).decode()
            given.insert(0, ("authorization", f"Basic {login}"))
        self._headers = _HEADERS | dict(given)
        self._secrets = [*secrets_in(given + address.params.multi_items())]
        touch_secrets(self._secrets)
        self._backoff = (
            retries if isinstance(retries, Backoff) else Backoff(max_retries=retries)
        )
        self._timeout = timeout
        self._max_bytes = max_response_bytes
        self._max_connections = max_connections
        self._verify = verify
        self._log = get_logger(context)
        self._pool: Pool | InProcess | None = None
        self._app: InProcess | None = None

    @classmethod
    def _for_app(
        cls,
        app: App,
        *,
        state: Mapping[str, Any] | None = None,
        base_url: str = "http://localhost",
        **options: Any,
    ) -> Self:
        """A client that calls `app` in this process. `state` is its lifespan's."""
        client = cls(base_url, **options)
        if state is None:
            state = {}
        client._app = InProcess(app, state, client._max_bytes)
        return client

    async def __aenter__(self) -> Self:
        if self._pool:
            raise RuntimeError(
                "This Client is already open. Open it once, and share it."
            )
        self._pool = self._app or Pool(
            self._address.origin, self._max_connections, self._verify, self._max_bytes
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await pool.aclose()

    async def request(
        self,
        method: str,
        path: str,
        *segments: str | int,
        type: type[_T] | None = None,
        **options: Unpack[_Options],
    ) -> _T:
        """Send a request, and decode its JSON answer, to `type` if given. `type=bytes` skips decoding.

        Each of `segments` is escaped and added to `path` as one name: pass a model's text that way.
        The options are `params`, `headers`, `timeout`, a body as `json`, `data` (a form) or `content`, and
        `idempotent`, which lets a POST or PATCH be retried.

        Raises `UpstreamError` for any failure, and `ToolError` for a path that would leave the base path.
        """
        url = self._address.resolve(path, segments, options.get("params"))
        with self._logging_failure(method, url):
            reply = await self._call(method.upper(), url, options)
            return reply.decode(type or Any)  # type: ignore[no-any-return]

    async def get(
        self,
        path: str,
        *segments: str | int,
        type: type[_T] | None = None,
        **options: Unpack[_Options],
    ) -> _T:
        return await self.request("GET", path, *segments, type=type, **options)

    async def post(
        self,
        path: str,
        *segments: str | int,
        type: type[_T] | None = None,
        **options: Unpack[_Options],
    ) -> _T:
        return await self.request("POST", path, *segments, type=type, **options)

    async def put(
        self,
        path: str,
        *segments: str | int,
        type: type[_T] | None = None,
        **options: Unpack[_Options],
    ) -> _T:
        return await self.request("PUT", path, *segments, type=type, **options)

    async def patch(
        self,
        path: str,
        *segments: str | int,
        type: type[_T] | None = None,
        **options: Unpack[_Options],
    ) -> _T:
        return await self.request("PATCH", path, *segments, type=type, **options)

    async def delete(
        self,
        path: str,
        *segments: str | int,
        type: type[_T] | None = None,
        **options: Unpack[_Options],
    ) -> _T:
        return await self.request("DELETE", path, *segments, type=type, **options)

    async def get_paginated(
        self,
        path: str,
        *segments: str | int,
        page: int | None = None,
        per_page: int | None = None,
        type: type[_T] | None = None,
        items: str = "items",
        **options: Unpack[_Options],
    ) -> Paginated[_T]:
        """One page, with its `X-Total-Count`. `type` is that of one item.

        `page` and `per_page` are normalized and sent if either is given. When the answer is an object and
        not a list, `items` is the dotted path to the list.
        """
        params = dict(options.get("params") or {})
        if page is not None or per_page is not None:
            params |= structs.asdict(normalize(page, per_page))
        url = self._address.resolve(path, segments, params)
        with self._logging_failure("GET", url):
            reply = await self._call("GET", url, options)
            return Paginated(
                reply.items(reply.decode(), items, type or Any), reply.total_count()
            )

    async def iterate(
        self,
        path: str,
        *segments: str | int,
        type: type[_T] | None = None,
        items: str = "items",
        cursor: str | None = None,
        cursor_param: str = "cursor",
        page_param: str = "page",
        max_pages: int = 1000,
        **options: Unpack[_Options],
    ) -> AsyncIterator[_T]:
        """Every item of every page, fetched as needed. `type` and `items` are as for `get_paginated`.

        With `cursor`, the dotted path to a field of the answer, its value is sent back as `cursor_param`,
        or followed if it is a URL. Otherwise the `Link` header is followed, or failing that `page_param`
        is counted up. A walk that cannot finish raises `UpstreamError`.
        """
        url = self._address.resolve(path, segments, options.get("params"))
        count, linked, previous = 0, False, None
        with self._logging_failure("GET", url):
            for _ in range(max_pages):
                reply = await self._call("GET", url, options)
                document = reply.decode()
                page = reply.items(document, items, type or Any)
                if page and reply.body == previous:
                    if (
                        isinstance(document, list)
                        and not linked
                        and (reply.total_count() or 0) <= count
                    ):
                        return  # a plain list that ignores the page number, or repeats its last page
                    raise reply.error("sent the same page twice")
                for item in page:
                    yield item
                count, previous = count + len(page), reply.body
                links = reply.links()
                linked = linked or "next" in links
                following = dig(document, cursor) if cursor else links.get("next")
                if cursor or linked:
                    if following in (None, "") or following is False:
                        return
                    if cursor and not _NEXT_URL.match(str(following)):
                        url = url.copy_set_param(cursor_param, following)
                    else:
                        url = self._follow(reply, following)
                    if (
                        not page and url == reply.url
                    ):  # how a feed says that there is no more yet
                        return
                elif (
                    page
                    and count != reply.total_count()
                    and not links.keys() & {"prev", "first", "last"}
                ):
                    url = url.copy_set_param(
                        page_param, int(url.params.get(page_param, 1)) + 1
                    )
                else:
                    return
            raise UpstreamError(
                f"The upstream API has more than {max_pages} pages. Ask for less."
            )

    async def _send(
        self,
        method: str,
        target: str,
        *,
        parts: Sequence[Part] | None = None,
        cookies: Mapping[str, str] | None = None,
        **options: Unpack[_Options],
    ) -> Reply:
        """Like `request`, for an encoded path and query, and with the whole reply."""
        url = self._address.resolve_encoded(target)
        headers = checked(options.get("headers"))
        if parts is not None:
            options["content"], headers["content-type"] = multipart(parts)
        if cookies:
            given = headers.get("cookie") or self._headers.get("cookie")
            headers["cookie"] = cookie_header(given, cookies)
        options["headers"] = headers
        with self._logging_failure(method, url):
            return await self._call(method.upper(), url, options)

    @asynccontextmanager
    async def _stream(
        self,
        method: str,
        target: str,
        *,
        headers: Mapping[str, str] | None = None,
        content: bytes = b"",
    ) -> AsyncIterator[Stream]:
        """One exchange, whatever its status: no retry, redirect or deadline."""
        if not isinstance(self._pool, Pool):
            raise RuntimeError("This Client is not open. Use it inside `async with`.")
        own = checked(headers)
        touch_secrets([*secrets_in(own.items()), *self._secrets])
        plain = {"accept-encoding": "identity"}
        request = httpx.Request(
            method,
            self._address.resolve_encoded(target),
            headers=self._headers | trace_headers() | own | plain,
            content=content,
            extensions=_TIMEOUTS,
        )
        try:
            async with self._pool.stream(request) as response:
                chunks = response.aiter_raw()
                yield Stream(response.status_code, response.headers, chunks)
        except httpx.TransportError as error:
            message = "The connection to the upstream API failed."
            raise UpstreamError(message, retryable=is_retryable(error)) from error

    async def _call(self, method: str, url: httpx.URL, options: _Options) -> Reply:
        if unknown := options.keys() - _Options.__optional_keys__:
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        if (
            sum(options.get(name) is not None for name in ("json", "data", "content"))
            > 1
        ):
            raise TypeError(
                "A request has one body. Give only one of json=, data= and content=."
            )
        own, content = checked(options.get("headers")), options.get("content")
        touch_secrets([*secrets_in(own.items()), *self._secrets])
        if (json := options.get("json")) is not None:
            content, own = _json_body(json), {"content-type": "application/json"} | own
        merged, data = (
            self._headers | trace_headers() | own,
            form_fields(options.get("data")),
        )
        request = httpx.Request(
            method,
            url,
            headers=merged,
            content=content,
            data=data,
            extensions=_TIMEOUTS,
        )
        repeatable = options.get("idempotent", method in _IDEMPOTENT)
        advice = (
            "Try again later."
            if repeatable
            else "The request may still have been carried out."
        )
        timeout = options.get("timeout") or self._timeout

        def worth_repeating(error: Exception) -> bool:
            return repeatable and is_retryable(error)

        async def attempt(turn: Attempt) -> Reply:
            if turn.last_error:
                self._log.info(
                    "Retrying",
                    method=method,
                    url=url,
                    retry=turn.number,
                    after=str(turn.last_error),
                )
            try:
                return await self._exchange(request)
            except (
                httpx.TransportError,
                OSError,
            ) as error:  # httpx lets some TLS errors through bare
                message = f"The connection to the upstream API failed. {advice}"
                raise UpstreamError(message, retryable=is_retryable(error)) from error
            except zlib.error as error:
                raise UpstreamError(
                    "The upstream API sent a body that cannot be decompressed."
                ) from error

        try:
            return await retry(
                attempt, self._backoff, retry_if=worth_repeating, deadline=timeout
            )
        except TimeoutError:
            message = f"The upstream API did not answer within {timeout:g} s. {advice}"
            raise UpstreamError(message, retryable=True) from None

    async def _exchange(self, request: httpx.Request) -> Reply:
        """One attempt, with its redirects."""
        for _ in range(_MAX_REDIRECTS + 1):
            if not self._pool:
                raise RuntimeError(
                    "This Client is not open. Use it inside `async with`."
                )
            method, url, started = request.method, request.url, time.perf_counter()
            self._log.debug("Request", method=method, url=url, headers=request.headers)
            response, body = await self._pool.send(request)
            reply, status = Reply(url, response, body or b""), response.status_code
            ms = round((time.perf_counter() - started) * 1000)
            self._log.debug(
                "Response",
                method=method,
                url=url,
                status=status,
                bytes=len(reply.body),
                ms=ms,
            )
            if status in _REDIRECTS and "location" in response.headers:
                request = _redirected(
                    request, status, self._follow(reply, response.headers["location"])
                )
            elif not response.is_success:
                raise reply.status_error()
            elif body is None:
                raise reply.error(
                    f"sent more than {self._max_bytes} bytes. Ask for less"
                )
            else:
                return reply
        raise reply.error(f"redirected more than {_MAX_REDIRECTS} times")

    def _follow(self, reply: Reply, reference: str) -> httpx.URL:
        if url := self._address.follow(reply.url, reference):
            return url
        raise reply.error("pointed to another origin, which was not contacted")

    @contextmanager
    def _logging_failure(self, method: str, url: httpx.URL) -> Iterator[None]:
        """Gives the log the URL and the cause, which the error keeps from the model."""
        try:
            yield
        except UpstreamError as error:
            cause = error.__cause__
            while cause and not str(
                cause
            ):  # httpx and trio wrap the reason in errors with no text
                cause = cause.__cause__ or cause.__context__
            self._log.warning(
                "%s",
                error,
                method=method,
                url=url,
                **({"cause": cause} if cause else {}),
            )
            raise


def _json_body(value: object) -> bytes:
    try:
        return encode(value)
    except ResultError as error:
        raise ValueError(
            str(error).replace(BAD_RESULT, "json= cannot be sent")
        ) from None


def _redirected(request: httpx.Request, status: int, url: httpx.URL) -> httpx.Request:
    method, headers, content = request.method, dict(request.headers), request.content
    # Browsers turn a POST into a GET on 301 and 302 too, which would report a lost write as a success.
    if status == 303 and method != "HEAD":
        method, content = "GET", b""
        headers = {
            name: value
            for name, value in headers.items()
            if not name.startswith("content-")
        }
    return httpx.Request(
        method, url, headers=headers, content=content, extensions=_TIMEOUTS
    )
