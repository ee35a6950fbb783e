"""Decides which URLs a client may request, so that its credentials stay with its API."""

import re
from collections.abc import Mapping, Set
from datetime import datetime
from enum import Enum
from typing import Any
from urllib.parse import quote, unquote

import httpx

from arbormcp._wire.errors import ToolError

MAX_PATH_LENGTH = 8192

_ABSOLUTE = re.compile(r"[a-z][a-z0-9+.-]*://|//", re.IGNORECASE)
# Some servers also split at a backslash, drop `;parameters`, trim spaces or stop at a NUL.
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\.\.?\s*(?:$|[/\\;\0])")
_PATH_MARKS = "/%:@!$&'()*+,;="


class Address:
    """A base URL, and the query that every request to it carries."""

    def __init__(self, base_url: str, params: Mapping[str, Any] | None) -> None:
        try:
            url = httpx.URL(base_url.strip())
        except httpx.InvalidURL:  # its text can quote a password
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(
                "base_url must be a valid http:// or https:// URL, with any password escaped."
            )
        self.username, self.password = url.username, url.password
        self.params = url.params.merge(form_fields(params))
        self.origin = f"{url.scheme}://{url.netloc.decode()}"
        self.prefix = self.origin + url.raw_path.decode().partition("?")[0].rstrip("/")

    def resolve(
        self,
        path: str,
        segments: tuple[str | int, ...],
        params: Mapping[str, Any] | None,
    ) -> httpx.URL:
        """The URL for a caller's path. The refusals are for the model, which may have chosen part of it."""
        path, _, query = path.partition("?")
        if _ABSOLUTE.match(path):
            if not f"{path}/".startswith(f"{self.prefix}/"):
                raise ToolError(
                    "The request was not sent: its address is outside the upstream API."
                )
            path = path.removeprefix(self.prefix)
        elif path and not path.startswith("/"):
            path = f"/{path}"
        path = quote(path, safe=_PATH_MARKS)
        for segment in segments:
            if isinstance(segment, Mapping):
                raise TypeError(
                    "A path segment cannot be a mapping. Pass it as params= or json=."
                )
            if (segment := _scalar(segment)) in ("", None):
                raise ToolError(
                    "The request was not sent: a name in its path is empty."
                )
            path = f"{path.removesuffix('/')}/{quote(str(segment), safe='')}"
        if len(path) > MAX_PATH_LENGTH:
            raise ToolError(
                f"The request was not sent: its path is over {MAX_PATH_LENGTH} characters."
            )
        if _DOT_SEGMENT.search(
            unquote(unquote(path))
        ):  # twice, as a proxy and then its server would
            raise ToolError(
                "The request was not sent: its path may not contain '.' or '..' as a name."
            )
        query = quote(query, safe=f"{_PATH_MARKS}?[]")
        if params or self.params:
            query = str(
                httpx.QueryParams(query).merge(self.params).merge(form_fields(params))
            )
        try:
            return httpx.URL(
                f"{self.prefix}{path}?{query}" if query else self.prefix + path
            )
        except httpx.InvalidURL:
            raise ToolError(
                "The request was not sent: its query is too long."
            ) from None

    def resolve_encoded(self, target: str) -> httpx.URL:
        """The URL for a path and query that are escaped already."""
        path, _, query = target.partition("?")
        url = self.resolve(path, (), None)
        pieces = [quote(query, safe=f"{_PATH_MARKS}?[]|"), url.query.decode()]
        query = "&".join(filter(None, pieces))
        return url.copy_with(query=query.encode() or None)

    def follow(self, current: httpx.URL, reference: str) -> httpx.URL | None:
        """The URL that a redirect or a link names, or `None` unless it has our origin."""
        try:
            url = current.join(reference)
        except (httpx.InvalidURL, ValueError):
            return None
        if (url.scheme, url.netloc) != (current.scheme, current.netloc):
            return None
        missing = [
            (name, value)
            for name, value in self.params.multi_items()
            if name not in url.params
        ]
        return (
            url.copy_merge_params(httpx.QueryParams(tuple(missing))) if missing else url
        )


def form_fields(values: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    """The values of a query or a form. `None` is left out, and a collection repeats its name."""
    fields = {}
    for name, value in (values or {}).items():
        if isinstance(value, Mapping):
            raise TypeError(
                f"The parameter {name!r} cannot be a mapping. Flatten it, or pass it as json=."
            )
        if value is not None:
            items = value if isinstance(value, list | tuple | Set) else [value]
            fields[name] = [_scalar(item) for item in items if item is not None]
    return fields


def _scalar(value: Any) -> Any:
    """A tool passes on its typed arguments, and the str() of these is not what an API reads."""
    if isinstance(value, Enum):
        return value.value
    return value.isoformat() if isinstance(value, datetime) else value
