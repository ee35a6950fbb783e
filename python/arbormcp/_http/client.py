"""A client for the one JSON API that a server wraps."""

import ssl
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from msgspec import Struct, structs

from arbormcp._support.pagination import normalize
from arbormcp._support.retry import Backoff

from .pages import Page, Walk
from .reply import UpstreamError
from .session import HTTPSession, RequestOptions

if TYPE_CHECKING:
    import typing_extensions
    from typing_extensions import TypeForm

    _T = typing_extensions.TypeVar("_T", default=Any)
else:
    TypeForm = type
    _T = TypeVar("_T")

# With `| None` in the annotation, mypy would refuse `type=Item | None`.
_UNTYPED: Any = None


class _WalkOptions(RequestOptions, total=False):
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
        self._session = HTTPSession(
            base_url,
            headers=headers,
            params=params,
            retries=retries,
            timeout=timeout,
            max_response_bytes=max_response_bytes,
            max_connections=max_connections,
            verify=verify,
            context=context,
        )

    async def __aenter__(self) -> Self:
        await self._session.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.__aexit__(*exc_info)

    async def request(
        self,
        method: str,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[RequestOptions],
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
        url = self._session.address.resolve(path, segments, options.get("params"))
        try:
            reply = await self._session.fetch(method, url, options)
            decoded: _T = reply.decode(type or Any)
        except UpstreamError as error:
            self._session.log_failure(error, method, url)
            raise
        return decoded

    async def get(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[RequestOptions],
    ) -> _T:
        """A GET. See `request`."""
        return await self.request("GET", path, *segments, type=type, **options)

    async def post(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[RequestOptions],
    ) -> _T:
        """A POST, which is not retried unless it is `idempotent`. See `request`."""
        return await self.request("POST", path, *segments, type=type, **options)

    async def put(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[RequestOptions],
    ) -> _T:
        """A PUT. See `request`."""
        return await self.request("PUT", path, *segments, type=type, **options)

    async def patch(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[RequestOptions],
    ) -> _T:
        """A PATCH, which is not retried unless it is `idempotent`. See `request`."""
        return await self.request("PATCH", path, *segments, type=type, **options)

    async def delete(
        self,
        path: str,
        *segments: str | int,
        type: "TypeForm[_T]" = _UNTYPED,
        **options: Unpack[RequestOptions],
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
        **options: Unpack[RequestOptions],
    ) -> Paginated[_T]:
        """One page, with its `X-Total-Count`. `type` is that of one item.

        `page` and `per_page` are normalized and sent if either is given. When the
        answer is an object and not a list, `items` is the dotted path to the list.
        It fails as `request` does.
        """
        params = dict(options.get("params") or {})
        if page is not None or per_page is not None:
            params |= structs.asdict(normalize(page, per_page))
        url = self._session.address.resolve(path, segments, params)
        try:
            reply = await self._session.fetch("GET", url, options)
            found = Page(reply, items, type or Any, is_first=True)
        except UpstreamError as error:
            self._session.log_failure(error, "GET", url)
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
        to a field of the answer or a header such as `X-Next`, its value is sent back as
        `cursor_param`, or followed if it is a URL. Otherwise the `Link` header is
        followed. Failing that, the option `offset_param` is moved on by the number of
        items, or `page_param` is counted up. The option `first_page` is the number of
        the first page. Without it, further requests find out whether that is 0 or 1.

        It fails as `request` does. A walk that cannot finish raises `UpstreamError`.
        """
        walk = Walk(
            fetch=lambda url: self._session.fetch("GET", url, options),
            items=items,
            follow=self._session.follow,
            cursor=cursor,
            cursor_param=cursor_param,
            page_param=page_param,
            first_page=options.pop("first_page", None),
            offset_param=options.pop("offset_param", None),
        )
        url = self._session.address.resolve(path, segments, options.get("params"))
        try:
            for number in range(max_pages):
                reply = await walk.fetch(url)
                page = Page(reply, items, type or Any, is_first=number == 0)
                if await walk.has_ended_before(page, url):
                    return
                for item in page.items:
                    yield item
                following = await walk.url_after(page, url)
                if following is None:
                    return
                url = following
            raise UpstreamError(
                f"The upstream API has more than {max_pages} pages. Ask for less."
            )
        except UpstreamError as error:
            self._session.log_failure(error, "GET", url)
            raise
