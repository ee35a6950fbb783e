"""What an upstream answered, and the error that stands for a bad answer or none."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import Any

import httpx
import msgspec

from arbormcp._support.failures import parse_retry_after
from arbormcp._wire.errors import ToolError

_PHRASES = {status.value: f" ({status.phrase})" for status in HTTPStatus}
# httpx's own reader cuts a URL at a `;`, and loses `rel` after a parameter that holds a `=`.
_LINK = re.compile(r'<([^<>]*)>((?:"[^"]*"|[^",<])*+)')
_LINK_PARAMETER = re.compile(r';\s*+([\w*-]++)\s*+=\s*+("[^"]*"|[^;]*)')


class UpstreamError(ToolError):
    """A request failed. The text is fit for a model to read: it never holds the URL or the body.

    `status` is `None` when no answer came. `retry_after` is in seconds, when the upstream gave it.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        retry_after: float | None = None,
        retryable: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers or {}
        self.body = body
        self.retry_after = retry_after
        self.retryable = retryable


class Stream(msgspec.Struct, frozen=True):
    """An answer whose body is still arriving."""

    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]


class Reply(msgspec.Struct, frozen=True):
    url: httpx.URL
    response: httpx.Response
    body: bytes

    @property
    def status(self) -> int:
        return self.response.status_code

    @property
    def headers(self) -> Mapping[str, str]:
        return self.response.headers

    def error(self, problem: str, **details: Any) -> UpstreamError:
        status, headers = self.response.status_code, self.response.headers
        message = f"The upstream API {problem}."
        return UpstreamError(
            message, status=status, headers=headers, body=self.body, **details
        )

    def status_error(self) -> UpstreamError:
        status = self.response.status_code
        retryable = status in (408, 429) or status >= 500
        wait = parse_retry_after(self.response.headers.get("retry-after"))
        # The standard phrase, because the upstream's own is its text to choose.
        problem = f"answered {status}{_PHRASES.get(status, '')}"
        if wait is not None:
            problem += f". Try again in {math.ceil(wait)} s"
        elif retryable:
            problem += ". Try again later"
        return self.error(problem, retry_after=wait, retryable=retryable)

    def decode(self, kind: Any = Any) -> Any:
        if kind is bytes:
            return self.body
        text = self.body.removeprefix(BOM_UTF8).strip() or b"null"
        try:
            return msgspec.json.decode(text, type=kind, dec_hook=_to_model)
        except msgspec.ValidationError as error:
            raise self.error("sent data of an unexpected shape") from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.error("sent something other than JSON") from error

    def items(self, document: Any, field: str, kind: Any) -> list[Any]:
        """A page's items: the document itself if it is a list, else the list at `field`."""
        found = document if isinstance(document, list) else dig(document, field)
        if document is None:
            return []
        if not isinstance(found, list):
            raise self.error(f"sent a page with no list at {field!r}")
        try:
            return msgspec.convert(found, list[kind], str_keys=True, dec_hook=_to_model)
        except msgspec.ValidationError as error:
            raise self.error("sent data of an unexpected shape") from error

    def total_count(self) -> int | None:
        count = self.response.headers.get("x-total-count", "")
        return int(count) if count.isdecimal() and len(count) < 20 else None

    def links(self) -> dict[str, str]:
        """The `Link` header's URLs, by relation."""
        return {
            relation: url.strip()
            for url, parameters in _LINK.findall(self.response.headers.get("link", ""))
            for name, value in _LINK_PARAMETER.findall(parameters.lower())
            if name == "rel"
            for relation in value.strip("\"' ").split()
        }


def dig(document: Any, dotted_path: str) -> Any:
    for name in dotted_path.split("."):
        document = document.get(name) if isinstance(document, dict) else None
    return document


def _to_model(kind: Any, value: object) -> object:
    if not hasattr(kind, "model_validate"):
        raise NotImplementedError(f"JSON cannot be decoded to {kind!r}.")
    return kind.model_validate(value)
