"""Page numbers and sizes, for tools that return part of a long list."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import Struct

_T = TypeVar("_T")


class PageParams(Struct, frozen=True):
    """Which page is wanted, counted from 1, and its size."""

    page: int
    per_page: int

    @property
    def offset(self) -> int:
        """How many items come before this page."""
        return (self.page - 1) * self.per_page


class PageInfo(Struct, frozen=True):
    """Where a page stands in the whole list."""

    total_count: int
    page: int
    per_page: int
    total_pages: int


class Page(Struct, Generic[_T], frozen=True):
    """One page of a list."""

    items: list[_T]
    info: PageInfo


def normalize(
    page: int | None = None,
    per_page: int | None = None,
    *,
    default_page: int = 1,
    default_per_page: int = 20,
    max_per_page: int = 100,
) -> PageParams:
    """Usable parameters, with `per_page` capped at `max_per_page`.

    A missing, zero or negative value takes its default. A default or cap under 1
    raises `ValueError`.
    """
    if min(default_page, default_per_page, max_per_page) < 1:
        raise ValueError(
            "default_page, default_per_page and max_per_page must be 1 or more."
        )
    if not page or page < 0:
        page = default_page
    if not per_page or per_page < 0:
        per_page = default_per_page
    return PageParams(page, min(per_page, max_per_page))


def page_info(total_count: int, params: PageParams) -> PageInfo:
    """Describe page `params` of a list of `total_count` items.

    An empty list has no pages. A negative count raises `ValueError`.
    """
    if total_count < 0:
        raise ValueError(f"total_count must be 0 or more, not {total_count}.")
    total_pages = (total_count + params.per_page - 1) // params.per_page
    return PageInfo(total_count, params.page, params.per_page, total_pages)


def paginate(
    items: Sequence[_T],
    page: int | None = None,
    per_page: int | None = None,
    *,
    default_per_page: int = 20,
    max_per_page: int = 100,
) -> Page[_T]:
    """One page of `items`. A page past the end is empty."""
    params = normalize(
        page, per_page, default_per_page=default_per_page, max_per_page=max_per_page
    )
    chosen = items[params.offset : params.offset + params.per_page]
    return Page(list(chosen), page_info(len(items), params))
