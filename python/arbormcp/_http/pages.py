"""Reads a page of a list, and finds the way to the next one."""

import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from .address import parameter, with_parameter
from .reply import Reply, UpstreamError, to_model

# A slash alone could begin a base64 cursor.
_NEXT_URL = re.compile(r"https?://|(/[^?]*)?\?")
# httpx's own reader cuts a URL at a `;`, and loses `rel` after a value with a `=`.
_LINK = re.compile(r'<([^<>]*)>((?:"[^"]*"|[^",<])*+)')
_LINK_PARAMETER = re.compile(r';\s*+([\w*-]++)\s*+=\s*+("[^"]*"|[^;]*)')
# Counted up by one as if they were page numbers, these would repeat items.
_OFFSET_NAMES = {"offset", "skip", "$skip", "startat", "start_at"}
_NO_SUCH_PAGE = (400, 404, 422)
_MISSING = object()

# Signs that a list goes on. Names are in lower case, with only their letters.
_TOTAL_HEADERS = ("x-total-count", "x-total", "x-wp-total", "total-count")
_PAGES_HEADERS = ("x-total-pages", "x-wp-totalpages", "x-page-count")
_SIZE_PARAMETERS = {
    "perpage",
    "pagesize",
    "limit",
    "size",
    "count",
    "maxresults",
    "top",
}
# An API that has pages at all answers otherwise to one of these: the usual names for a
# size, an offset and a page's number.
_PAGING_PARAMETERS = """
    limit per_page perPage per-page page_size pageSize pagesize page[size] page[limit]
    size count max max_results maxResults top $top take rows
    offset page[offset] skip $skip start startAt startIndex start_index from
    page p pg page[number] pageNumber page_number pageNum page_num pageNo page_no
    pageIndex page_index
""".split()  # noqa: SIM905
_USUAL_SIZES = {10, 15, 20, 25, 30, 40, 50, 100, 200, 250, 500, 1000}
_MORE_FIELDS = {"hasmore", "hasnext", "hasnextpage", "more", "istruncated"}
_TOTAL_FIELDS = {"total", "totalcount", "totalitems", "totalresults", "count"}
# A sync token or a previous cursor comes with the last page too.
_NEXT_FIELD = re.compile(
    r"(?!.*(sync|prev|start|before)).*(next|cursor|continu|after$)"
)


class Page:
    """An answer that holds a list: itself, or at the dotted path `field`."""

    def __init__(self, reply: Reply, field: str, kind: Any, *, is_first: bool) -> None:
        self.reply = reply
        self.document = reply.decode()
        found = self.document
        if found is not None and not isinstance(found, list):
            found = _dig(self.document, field)
        # On the first page, a missing list is more likely a mistake in `field`.
        is_failure = isinstance(self.document, dict) and any(
            self.document.get(key) for key in ("error", "errors")
        )
        if is_failure and found in (None, _MISSING):
            raise reply.error("sent an error in place of a page")
        if found is None or (found is _MISSING and not is_first):
            found = []
        if not isinstance(found, list):
            raise reply.error(f"sent a page with no list at {field!r}")
        self._found = found
        try:
            self.items: list[Any] = msgspec.convert(
                found, list[kind], str_keys=True, dec_hook=to_model
            )
        except msgspec.ValidationError as error:
            raise reply.error("sent data of an unexpected shape") from error

    def identities(self) -> list[Any]:
        """The items, each by its `id` if it has one: its other fields may change."""
        return [
            item.get("id", item) if isinstance(item, dict) else item
            for item in self._found
        ]

    def total_count(self) -> int | None:
        return self._number_in(_TOTAL_HEADERS)

    def sign_of_more(self) -> str | None:
        """Of a first page: what in it says that others follow, if anything does."""
        count = len(self.items)
        if self.links().get("next"):
            return "its Link header names a next page"
        if (self._number_in(_PAGES_HEADERS) or 0) > 1 or (
            self.total_count() or 0
        ) > count:
            return "its headers count more"
        if self.reply.headers.get("x-next-page"):
            return "its headers name a next page"
        sign = None
        for path, value in _fields(self.document):
            name = _letters(path.rpartition(".")[2])
            if name in _MORE_FIELDS and value is False:
                return None
            if name in _TOTAL_FIELDS:
                is_sign: object = type(value) is int and value > count
            else:
                is_sign = value and (
                    name in _MORE_FIELDS or _NEXT_FIELD.match(_letters(path))
                )
            if is_sign and count:
                sign = sign or f"it has the field {path[:80]!r}"
        return sign

    def seems_full(self) -> bool:
        """Whether it is as long as was asked for, or as APIs make their pages."""
        count = len(self.items)
        if self.total_count() is not None or self._number_in(_PAGES_HEADERS):
            return False
        return str(count) in _sizes_in(self.reply.url).values() or count in _USUAL_SIZES

    def _number_in(self, headers: tuple[str, ...]) -> int | None:
        values = (self.reply.headers.get(name) for name in headers)
        return _number(next(filter(None, values), None))

    def links(self) -> dict[str, str]:
        """The `Link` header's URLs, by relation."""
        links = {}
        for url, parameters in _LINK.findall(self.reply.headers.get("link", "")):
            for name, value in _LINK_PARAMETER.findall(parameters.lower()):
                if name == "rel":
                    for relation in value.strip("\"' ").split():
                        links[relation] = url.strip()
        return links


class Walk(msgspec.Struct, kw_only=True):
    """The state of one walk. The settings are those of `Client.iterate`."""

    fetch: Callable[[str], Awaitable[Reply]]
    items: str
    follow: Callable[[Reply, str], str]
    cursor: str | None
    cursor_param: str
    page_param: str
    first_page: int | None
    offset_param: str | None
    count: int = 0
    is_linked: bool = False
    previous: bytes | None = None

    def __post_init__(self) -> None:
        if self.offset_param is None and self.page_param.lower() in _OFFSET_NAMES:
            self.offset_param = self.page_param

    async def has_ended_before(self, page: Page, url: str) -> bool:
        """Whether this page only repeats a whole list. Other repeats are errors."""
        if not page.items or page.reply.body != self.previous:
            return False
        is_plain = isinstance(page.document, list) and not self.is_linked
        if is_plain and len(page.items) == self.count:  # The first page again.
            await self._check_is_whole(page, url)
        if is_plain and (page.total_count() or 0) <= self.count:
            return True  # it ignores the page number, or repeats its last page
        raise page.reply.error("sent the same page twice")

    async def _check_is_whole(self, page: Page, url: str) -> None:
        sign = page.sign_of_more()
        if sign is None and page.seems_full() and await self._has_pages(page, url):
            sign = f"{len(page.items)} items look like a full page"
        if sign is not None:
            raise page.reply.error(
                f"sent the same page twice, though {sign}. It ignores "
                f"{self.offset_param or self.page_param!r}: give iterate() the right "
                "page_param= or offset_param=, or use get() if the list has no pages"
            )

    async def _has_pages(self, page: Page, url: str) -> bool:
        """A list may have 20 items by chance, so the API is asked for others."""
        other = 3 if len(page.items) == 2 else 2
        for name in (*_sizes_in(url), *_PAGING_PARAMETERS):
            url = with_parameter(url, name, other)
        try:
            return (await self.fetch(url)).body != page.reply.body
        except UpstreamError as error:
            if error.status not in _NO_SUCH_PAGE:
                raise
            return True

    async def url_after(self, page: Page, url: str) -> str | None:
        """Where the next page is, given the URL that this one was asked for at."""
        self.count += len(page.items)
        self.previous = page.reply.body
        links = page.links()
        self.is_linked = self.is_linked or "next" in links
        if self.cursor:
            following = self._by_cursor(page, url, self.cursor)
        elif links.get("next"):
            following = self.follow(page.reply, links["next"])
        elif self.is_linked or links.keys() & {"prev", "first", "last"}:
            return None
        else:
            return await self._by_counting(page, url)
        if not page.items and following == page.reply.url:
            return None  # how a feed says that there is no more yet
        return following

    def _by_cursor(self, page: Page, url: str, field: str) -> str | None:
        cursor = _dig(page.document, field)
        is_first = self.count == len(page.items)
        if cursor is _MISSING and is_first and (sign := page.sign_of_more()):
            raise page.reply.error(
                f"sent a page with nothing at {field!r}, though {sign}. "
                "Give iterate() the right cursor="
            )
        if cursor in (_MISSING, None, "") or cursor is False:
            return None
        if _NEXT_URL.match(str(cursor)):
            return self.follow(page.reply, cursor)
        return with_parameter(url, self.cursor_param, cursor)

    async def _by_counting(self, page: Page, url: str) -> str | None:
        if not page.items or self.count == page.total_count():
            return None
        if self.offset_param:
            offset = _number(parameter(url, self.offset_param)) or 0
            return with_parameter(url, self.offset_param, offset + len(page.items))
        number = _number(parameter(url, self.page_param))
        if number is None:
            number = self.first_page
        if number is None:
            number = await self._number_of_first(page, url)
        if number is None:
            return None
        return with_parameter(url, self.page_param, number + 1)

    async def _number_of_first(self, first: Page, url: str) -> int | None:
        """Whether the page that came unnumbered is 0 or 1. `None` if no more follow.

        A wrong guess would skip a page or repeat one, so the API is asked.
        """
        known = first.identities()
        one = await self._identities_on(url, 1)
        if one == known:
            return 1
        if not one:
            return None
        try:
            zero = await self._identities_on(url, 0)
        except UpstreamError as error:
            if error.status not in _NO_SUCH_PAGE:
                raise
            zero = []
        if zero == known:
            return 0
        if zero in ([], one):  # There is no page 0, and page 1 has changed meanwhile.
            return 1
        raise first.reply.error(
            "sent pages that do not show whether it counts them from 0 or from 1. "
            "iterate() needs first_page="
        )

    async def _identities_on(self, url: str, number: int) -> list[Any]:
        reply = await self.fetch(with_parameter(url, self.page_param, number))
        return Page(reply, self.items, Any, is_first=False).identities()


def _dig(document: Any, path: str) -> Any:
    """The value at a dotted path. A key may hold dots too, as `@odata.nextLink`."""
    if not isinstance(document, dict):
        return _MISSING
    for dot in re.finditer(r"\.", path):
        found = _dig(document.get(path[: dot.start()]), path[dot.end() :])
        if found is not _MISSING:
            return found
    return document.get(path, _MISSING)


def _fields(
    document: Any, prefix: str = "", depth: int = 3
) -> Iterator[tuple[str, Any]]:
    """The dotted path and value of each scalar near the top, outside any list."""
    if isinstance(document, dict) and depth:
        for key, value in document.items():
            if isinstance(value, dict | list):
                yield from _fields(value, f"{prefix}{key}.", depth - 1)
            else:
                yield prefix + key, value


def _sizes_in(url: str) -> dict[str, str]:
    """Its parameters that ask for pages of some size."""
    query = parse_qsl(urlsplit(url).query)
    return {name: size for name, size in query if _letters(name) in _SIZE_PARAMETERS}


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _number(text: str | None) -> int | None:
    if text and text.isdecimal() and len(text) < 20:
        return int(text)
    return None
