"""Page numbers and sizes, for tools that return part of a long list."""

from arbormcp._support.pagination import (
    Page,
    PageInfo,
    PageParams,
    normalize,
    page_info,
    paginate,
)

__all__ = ["Page", "PageInfo", "PageParams", "normalize", "page_info", "paginate"]
