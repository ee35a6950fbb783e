"""Reads a page of a list, and finds the way to the next one."""

import re
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from .address import parameter, with_parameter
from .reply import Reply, UpstreamError, to_model
from .signs_of_more import (
    header_fields,
    letters,
    possible_cursors,
    sign_of_more,
    whole_number,
)

# A slash alone could begin a base64 cursor.
_NEXT_URL = re.compile(r"https?://|(/[^?]*)?\?")
# httpx's own reader cuts a URL at a `;`, and loses `rel` after a value with a `=`.
_LINK = re.compile(r'<([^<>]*)>((?:"[^"]*"|[^",<])*+)')
_LINK_PARAMETER = re.compile(r';\s*+([\w*-]++)\s*+=\s*+("[^"]*"|[^;]*)')
# Counted up by one as if they were page numbers, these would repeat items.
_OFFSET_NAMES = {"offset", "skip", "$skip", "startat", "start_at"}
_NO_SUCH_PAGE = (400, 404, 422)
_MISSING = object()

_TOTAL_HEADERS = ("x-total-count", "x-total", "x-wp-total", "total-count")
# The usual names of paging parameters. An API that has pages knows one or another.
_SIZES = """
    limit per_page perPage per-page page_size pageSize pagesize page[size] page[limit]
    size count max_results maxResults top $top take rows
""".split()  # noqa: SIM905
_OFFSETS = """
    offset page[offset] skip $skip start startAt startIndex start_index from
""".split()  # noqa: SIM905
_NUMBERS = """
    page p pg page[number] pageNumber page_number pageNum page_num pageNo page_no
    pageIndex page_index
""".split()  # noqa: SIM905
_USUAL_SIZES = {10, 15, 20, 25, 30, 40, 50, 100, 200, 250, 500, 1000}
_MAX_CURSORS_TRIED = 3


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
        values = (self.reply.headers.get(name) for name in _TOTAL_HEADERS)
        return whole_number(next(filter(None, values), None))

    def cursor_at(self, path: str) -> Any:
        """The field of the body, or else the header if the name has a hyphen."""
        found = _dig(self.document, path)
        header, dot, rest = path.partition(".")
        if found is _MISSING and "-" in header:
            return _dig(header_fields(self.reply), header.lower() + dot + rest)
        return found

    def adds_to(self, other: "Page") -> bool:
        """Whether it has an item that the other lacks."""
        own, others = (set(map(repr, page.identities())) for page in (self, other))
        return not own <= others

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
    pages: int = 0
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
            sign = await self._sign_of_more(page, url)
            if sign := sign or await self._sign_of_pages(page, url):
                name = self.offset_param or self.page_param
                problem = f"ignores {name!r} and sent the same page twice"
                raise _unfinished(page, problem, sign)
        if is_plain and (page.total_count() or 0) <= self.count:
            return True  # it ignores the page number, or repeats its last page
        raise page.reply.error("sent the same page twice")

    async def _sign_of_more(self, first: Page, url: str) -> str | None:
        """What in the page says that more follow, or leads to more when it is tried."""
        if first.links().get("next"):
            return "its Link header names a next page"
        if sign := sign_of_more(first.reply, first.document, len(first.items)):
            return sign
        cursors = possible_cursors(first.reply, first.document)
        for path, cursor in islice(cursors, _MAX_CURSORS_TRIED):
            names = self.cursor_param, path.rpartition(".")[2]
            other = await self._try(url, dict.fromkeys(names, cursor))
            if other and other.adds_to(first):
                return f"{path[:80]!r} leads to more"
        return None

    async def _sign_of_pages(self, first: Page, url: str) -> str | None:
        """Asks by the usual names for a later page, and then for a longer one."""
        count = len(first.items)
        asked = dict(parse_qsl(urlsplit(url).query))
        # The caller's own `from` or `size` may be a filter, and must stay as it is.
        sizes, offsets, numbers = (
            [name for name in names if name not in asked]
            for names in (_SIZES, _OFFSETS, _NUMBERS)
        )
        positions = dict.fromkeys(offsets, count) | dict.fromkeys(numbers, 2)
        for name, text in asked.items():
            number = whole_number(text)
            if number is not None and name.lower() in _OFFSET_NAMES:
                positions[name] = number + count
            elif letters(name) in map(letters, _SIZES) and (
                number == count or (count in _USUAL_SIZES and (number or 0) > count)
            ):
                sizes.append(name)
        later = await self._try(url, positions)
        if later and later.adds_to(first):
            return "another offset or page parameter gives more"
        # Where pages count from 0, the second is page 1.
        longer = await self._try(
            url, dict.fromkeys(sizes, count + 1) | dict.fromkeys(numbers, 1)
        )
        if longer and longer.adds_to(first):
            return "another size or page parameter gives more"
        if count not in _USUAL_SIZES or (later and not later.items):
            return None
        # It may be the most that the API gives at once, if it takes a size at all.
        shorter = await self._try(url, dict.fromkeys(sizes, 2))
        if shorter and len(shorter.items) == 2:
            return f"{count} items look like a full page"
        return None

    async def _try(self, url: str, parameters: dict[str, Any]) -> Page | None:
        """The page for guessed parameters. A refusal of them proves nothing."""
        try:
            for name, value in parameters.items():
                url = with_parameter(url, name, value)
            return Page(await self.fetch(url), self.items, Any, is_first=False)
        except UpstreamError as error:
            if error.retryable and error.status != 500:
                raise
            return None

    async def url_after(self, page: Page, url: str) -> str | None:
        """Where the next page is, given the URL that this one was asked for at."""
        self.count += len(page.items)
        self.pages += 1
        self.previous = page.reply.body
        links = page.links()
        self.is_linked = self.is_linked or "next" in links
        if self.cursor:
            following = await self._by_cursor(page, url, self.cursor)
        elif links.get("next"):
            following = self.follow(page.reply, links["next"])
        elif self.is_linked or links.keys() & {"prev", "first", "last"}:
            return None
        else:
            return await self._by_counting(page, url)
        if not page.items and following == page.reply.url:
            return None  # how a feed says that there is no more yet
        return following

    async def _by_cursor(self, page: Page, url: str, field: str) -> str | None:
        cursor = page.cursor_at(field)
        is_lone = cursor is _MISSING and self.pages == 1
        if is_lone and (sign := await self._sign_of_more(page, url)):
            raise _unfinished(page, f"sent a page with nothing at {field!r}", sign)
        if cursor in (_MISSING, None, "") or cursor is False:
            return None
        if _NEXT_URL.match(str(cursor)):
            return self.follow(page.reply, cursor)
        return with_parameter(url, self.cursor_param, cursor)

    async def _by_counting(self, page: Page, url: str) -> str | None:
        is_lone = not page.items and self.pages == 1
        is_lone &= parameter(url, self.offset_param or self.page_param) is None
        if is_lone and (sign := await self._sign_of_more(page, url)):
            raise _unfinished(page, "sent an empty page", sign)
        if not page.items or self.count == page.total_count():
            return None
        if self.offset_param:
            offset = whole_number(parameter(url, self.offset_param)) or 0
            return with_parameter(url, self.offset_param, offset + len(page.items))
        number = whole_number(parameter(url, self.page_param))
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


def _unfinished(page: Page, problem: str, sign: str) -> UpstreamError:
    return page.reply.error(
        f"{problem}, though {sign}. Give iterate() the right page_param=, "
        "offset_param= or cursor=, or use get() if the list has no pages"
    )


def _dig(document: Any, path: str) -> Any:
    """The value at a dotted path. A key may hold dots too, as `@odata.nextLink`."""
    if not isinstance(document, dict):
        return _MISSING
    for dot in re.finditer(r"\.", path):
        found = _dig(document.get(path[: dot.start()]), path[dot.end() :])
        if found is not _MISSING:
            return found
    return document.get(path, _MISSING)
