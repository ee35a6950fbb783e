"""A client for the one JSON API that a server wraps."""

import ssl
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, TypeVar, Unpack

from msgspec import Struct, structs

from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import touch_secrets
from arbormcp._native import VERSION
from arbormcp._support.pagination import normalize
from arbormcp._support.retry import Backoff

from .address import Address
from .backend import Request
from .bodies import encode_body
from .connections import SAFE_METHODS, Connections
from .headers import TOKEN, checked, secrets_in, trace_headers
from .in_process import App, InProcessBackend
from .pages import Page, Walk
from .reply import Reply, Stream, UpstreamError
from .session import Sender

if TYPE_CHECKING:
    import typing_extensions
    from typing_extensions import TypeForm

    _T = typing_extensions.TypeVar("_T", default=Any)
else:
    TypeForm = type
    _T = TypeVar("_T")

# With `| None` in the annotation, mypy would refuse `type=Item | None`.
_UNTYPED: Any = None
_IDEMPOTENT = {*SAFE_METHODS, "PUT", "DELETE"}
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


class _WalkOptions(_Options, total=False):
    first_page: int
    offset_param: str | None


class Paginated(Struct, Generic[_T], frozen=True):
    """One page from an upstream. `total_count` is `None` if it did not say."""

    items: list[_T]
    total_count: int | None


class Client:
    """Open one with `async with`, in the server's lifespan, and share it among calls.

    Requests go only to the origin of `base_url`, and keep no cookies. `timeout` covers
    a whole call: queueing, retries and redirects. `context` labels the log records.
    A bad setting raises `ValueError`.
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
        self._address = address
        self._headers = _HEADERS | dict(given)
        self._secrets = list(secrets_in(given))
        for name, values in address.params.items():
            self._secrets += secrets_in((name, value) for value in values)
        touch_secrets(self._secrets)
        self._timeout = timeout
        self._max_bytes = max_response_bytes
        self._max_connections = max_connections
        self._verify = verify
        self._sender = Sender(address, retries, max_response_bytes, get_logger(context))
        self._app: InProcessBackend | None = None

    async def __aenter__(self) -> Self:
        if self._sender.backend:
            raise RuntimeError(
                "This Client is already open. Open it once, and share it."
            )
        if self._app is not None:
            await self._app.open()
        self._sender.backend = self._app or Connections(
            self._address.origin, self._verify, self._max_connections, self._max_bytes
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        backend, self._sender.backend = self._sender.backend, None
        if backend:
            await backend.aclose()

    async def request(
        self,
        method: str,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[_Options],
    ) -> _T:
        """Send a request, and decode its JSON answer, to `type` if given.

        `type=bytes` skips decoding, and `type=str` also takes plain text. Each of
        `segments` is escaped and added to `path` as one name: pass a model's text that
        way. The options are `params`, `headers`, `timeout`, a body as `json`, `data`
        (a form) or `content`, and `idempotent`, which lets a POST or PATCH be retried.

        Raises `UpstreamError` for any failure, and `ToolError` for a path that would
        leave the base path. Cancellation closes the connection; the upstream may still
        carry out a request that it has received.
        """
        url = self._address.resolve(path, segments, options.get("params"))
        try:
            reply = await self._call(method, url, options)
            decoded: _T = reply.decode(type or Any)
        except UpstreamError as error:
            self._sender.log_failure(error, method, url)
            raise
        return decoded

    async def get(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[_Options],
    ) -> _T:
        """A GET. See `request`."""
        return await self.request("GET", path, *segments, type=type, **options)

    async def post(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[_Options],
    ) -> _T:
        """A POST, which is not retried unless it is `idempotent`. See `request`."""
        return await self.request("POST", path, *segments, type=type, **options)

    async def put(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[_Options],
    ) -> _T:
        """A PUT. See `request`."""
        return await self.request("PUT", path, *segments, type=type, **options)

    async def patch(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[_Options],
    ) -> _T:
        """A PATCH, which is not retried unless it is `idempotent`. See `request`."""
        return await self.request("PATCH", path, *segments, type=type, **options)

    async def delete(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[_Options],
    ) -> _T:
        """A DELETE. See `request`."""
        return await self.request("DELETE", path, *segments, type=type, **options)

    async def get_paginated(
        self,
        path: str,
        *segments: str | int,
        page: int | None = None,
        per_page: int | None = None,
        type: "TypeForm[_T]" = _UNTYPED,
        items: str = "items",
        **options: Unpack[_Options],
    ) -> Paginated[_T]:
        """One page, with its `X-Total-Count`. `type` is that of one item.

        `page` and `per_page` are normalized and sent if either is given. When the
        answer is an object and not a list, `items` is the dotted path to the list.
        It fails as `request` does.
        """
        params = dict(options.get("params") or {})
        if page is not None or per_page is not None:
            params |= structs.asdict(normalize(page, per_page))
        url = self._address.resolve(path, segments, params)
        try:
            reply = await self._call("GET", url, options)
            found = Page(reply, items, type or Any, is_first=True)
        except UpstreamError as error:
            self._sender.log_failure(error, "GET", url)
            raise
        return Paginated(found.items, found.total_count())

    async def iterate(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        items: str = "items",
        cursor: str | None = None,
        cursor_param: str = "cursor",
        page_param: str = "page",
        max_pages: int = 1000,
        **options: Unpack[_WalkOptions],
    ) -> AsyncIterator[_T]:
        """Every item of every page, fetched as needed.

        `type` and `items` are as for `get_paginated`. With `cursor`, the dotted path
        to a field of the answer, its value is sent back as `cursor_param`, or followed
        if it is a URL. Otherwise the `Link` header is followed. Failing that, the
        option `offset_param` is moved on by the number of items, or `page_param` is
        counted up from the option `first_page`, which is 1 by default.

        It fails as `request` does. A walk that cannot finish raises `UpstreamError`.
        """
        walk = Walk(
            follow=self._sender.follow,
            cursor=cursor,
            cursor_param=cursor_param,
            page_param=page_param,
            first_page=options.pop("first_page", 1),
            offset_param=options.pop("offset_param", None),
        )
        url = self._address.resolve(path, segments, options.get("params"))
        try:
            for number in range(max_pages):
                reply = await self._call("GET", url, options)
                page = Page(reply, items, type or Any, is_first=number == 0)
                if walk.has_ended_before(page):
                    return
                for item in page.items:
                    yield item
                following = walk.url_after(page, url)
                if following is None:
                    return
                url = following
            raise UpstreamError(
                f"The upstream API has more than {max_pages} pages. Ask for less."
            )
        except UpstreamError as error:
            self._sender.log_failure(error, "GET", url)
            raise

    # For other parts of the package, which encode their own paths and queries.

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
        origin = client._address.origin
        client._app = InProcessBackend(app, state, origin, client._max_bytes)
        return client

    async def _send(
        self, method: str, target: str, **options: Unpack[_Options]
    ) -> Reply:
        """Like `request`, for an encoded path and query, and with the whole reply."""
        url = self._address.resolve_encoded(target)
        try:
            return await self._call(method, url, options)
        except UpstreamError as error:
            self._sender.log_failure(error, method, url)
            raise

    def _stream(
        self,
        method: str,
        target: str,
        *,
        headers: Mapping[str, str] | None = None,
        content: bytes = b"",
    ) -> AbstractAsyncContextManager[Stream]:
        """One exchange, whatever its status: no retry, redirect, deadline or limit.

        A network failure raises `UpstreamError`, or `Unreachable` if nothing was sent.
        Leaving before the body's end closes the connection.
        """
        url = self._address.resolve_encoded(target)
        request = self._prepare(method, url, {"headers": headers, "content": content})
        request.headers["accept-encoding"] = "identity"
        return self._sender.stream(request)

    def _call(self, method: str, url: str, options: _Options) -> Awaitable[Reply]:
        request = self._prepare(method, url, options)
        timeout = options.get("timeout") or self._timeout
        repeatable = options.get("idempotent", request.method in _IDEMPOTENT)
        return self._sender.send(request, timeout, repeatable)

    def _prepare(self, method: str, url: str, options: _Options) -> Request:
        """The request as it will be sent. Its credentials are masked from here on."""
        if method not in _IDEMPOTENT and not TOKEN.fullmatch(method):
            raise ValueError(f"{method!r} is not an HTTP method.")
        request = Request(method.upper(), url, self._headers | trace_headers(), b"")
        if self._secrets:
            touch_secrets(self._secrets)
        if options:
            _apply(options, request)
        return request


def _apply(options: _Options, request: Request) -> None:
    """Adds a call's own body and headers to a request."""
    unknown = options.keys() - _Options.__optional_keys__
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
