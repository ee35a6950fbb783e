"""What an upstream answered, and the error that stands for a bad answer or none."""

import io
import math
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from typing import Any, TypeVar

import httpx
import msgspec

from arbormcp._support.failures import is_retryable_status, parse_retry_after
from arbormcp._wire.errors import ToolError

from .media_types import is_json

T = TypeVar("T")
RawHeaders = Sequence[tuple[bytes, bytes]]
Listener = Callable[[bytes], Awaitable[None]]  # sees each piece of a body

_PHRASES = {status.value: f" ({status.phrase})" for status in HTTPStatus}
_TEXT_TYPES = (str, str | None)
_NOT_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class UpstreamError(ToolError):
    """A request failed. A model may read the text: it holds no URL and no body.

    `status` is `None` when no answer came. `retry_after` is in seconds, when the
    upstream gave it.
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
        is_refused = status is not None and status >= 400 and status not in (502, 504)
        self._may_have_run = not is_refused
        if status is not None:
            self._audit_detail = f"The upstream API answered {status}."


class Stream(msgspec.Struct, frozen=True):
    """An answer that has to be read. `body` is bytes if all of it has arrived."""

    status: int
    raw_headers: RawHeaders
    content_type: str
    content_encoding: str
    body: bytes | AsyncIterator[bytes]

    @property
    def headers(self) -> httpx.Headers:
        """Built on demand, since most readers need no other."""
        return httpx.Headers(self.raw_headers)

    @property
    def chunks(self) -> AsyncIterator[bytes]:
        if isinstance(self.body, bytes):
            return _OneChunk(self.body)
        return self.body

    async def read(
        self, max_bytes: int, listener: Listener | None = None
    ) -> bytes | None:
        """The whole body, or `None` if it is over the limit."""
        if listener is None and isinstance(self.body, bytes):
            return self.body if len(self.body) <= max_bytes else None
        received = io.BytesIO()
        async for chunk in self.chunks:
            if received.tell() + len(chunk) > max_bytes:
                return None
            received.write(chunk)
            if listener is not None:
                await listener(chunk)
        return received.getvalue()


Reader = Callable[[Stream], Awaitable[T]]


class _OneChunk:
    """Not a generator, which a reader that stops early would have to close."""

    def __init__(self, chunk: bytes) -> None:
        self._chunk = chunk

    def __aiter__(self) -> "_OneChunk":
        return self

    async def __anext__(self) -> bytes:
        chunk, self._chunk = self._chunk, b""
        if not chunk:
            raise StopAsyncIteration
        return chunk


class Reply:
    """A whole answer. A backend gives `None` for a body that is over the size limit."""

    def __init__(
        self, url: str, status: int, raw_headers: RawHeaders, body: bytes | None
    ) -> None:
        self.url = url
        self.status = status
        self.body = body or b""
        self.is_too_large = body is None
        self.caution = ""
        """For any error about this answer to a write, which must not be repeated."""
        self._raw_headers = raw_headers

    @cached_property
    def headers(self) -> httpx.Headers:
        """Built on demand, since most callers want only the body."""
        return httpx.Headers(self._raw_headers)

    @property
    def content_type(self) -> str:
        return str(self.headers.get("content-type", ""))

    def error(self, problem: str, **details: Any) -> UpstreamError:
        """An error that carries this answer. `problem` ends "The upstream API …"."""
        return UpstreamError(
            f"The upstream API {problem}. {self.caution}".rstrip(),
            status=self.status,
            headers=self.headers,
            body=self.body,
            **details,
        )

    def status_error(self, *, repeatable: bool) -> UpstreamError:
        """The error for a status that is no success."""
        wait = parse_retry_after(self.headers.get("retry-after"))
        retryable = is_retryable_status(self.status, wait)
        # The standard phrase, because the upstream's own is its text to choose.
        problem = f"answered {self.status}{_PHRASES.get(self.status, '')}"
        # A model does as it is told, and only a 503 says that nothing was done.
        if self.caution:
            retryable = False
        elif not repeatable and self.status >= 500 and self.status != 503:
            problem += ". The request may still have been carried out"
        elif retryable and wait:
            problem += f". Try again in {math.ceil(wait)} s"
        elif retryable:
            problem += ". Try again later"
        return self.error(problem, retry_after=wait, retryable=retryable)

    def text(self, errors: str = "strict") -> str:
        """The body, in the charset that it declares or else in UTF-8.

        `errors` is as for `bytes.decode`, whose exceptions this raises.
        """
        labelled = httpx.Response(200, headers={"content-type": self.content_type})
        return self.body.decode(str(labelled.encoding), errors).removeprefix("\ufeff")

    def decode(self, kind: Any = Any) -> Any:
        """The body as a `kind`. Raises `UpstreamError` if it is not one."""
        if kind is bytes:
            return self.body
        if kind in _TEXT_TYPES and not is_json(self.content_type):
            # Many servers send JSON under another label, or none.
            with suppress(*_NOT_JSON):
                return self._json(kind)
            return self.text(errors="replace")
        try:
            return self._json(kind)
        except msgspec.ValidationError as error:
            raise self.error("sent data of an unexpected shape") from error
        except _NOT_JSON as error:
            raise self.error("sent something other than JSON") from error

    def _json(self, kind: Any) -> Any:
        text = self.body.removeprefix(BOM_UTF8).strip() or b"null"
        return msgspec.json.decode(text, type=kind, dec_hook=to_model)


def to_model(kind: Any, value: object) -> object:
    """Hands a pydantic model, which msgspec does not know, to pydantic."""
    if not hasattr(kind, "model_validate"):
        raise NotImplementedError(f"JSON cannot be decoded to {kind!r}.")
    return kind.model_validate(value)
