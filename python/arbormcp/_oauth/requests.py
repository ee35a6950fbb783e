"""One request for a small JSON document, and the two ways in which it fails."""

import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from arbormcp._wire.errors import Error, ToolError

if TYPE_CHECKING:
    from arbormcp._http.reply import UpstreamError

TIMEOUT = 5.0
MAX_DOCUMENT_BYTES = 1024 * 1024

T = TypeVar("T")


class Unavailable(Error):
    """There was no answer, or one that says to come back later, with its `status`."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Refused(Error):
    """The answer was an error, or was not the document that was asked for.

    `code` and `description` are those of an OAuth error response (RFC 6749, 5.2), and
    are otherwise empty. The message leaves the description out, since that can quote
    what was sent.
    """

    def __init__(
        self, message: str, status: int, code: str = "", description: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.description = description


class _ErrorResponse(msgspec.Struct):
    error: str
    error_description: str | None = None


async def fetch(
    url: str,
    shape: type[T],
    *,
    method: str = "GET",
    headers: Mapping[str, str] | None = None,
    form: Mapping[str, str] | None = None,
    json: object = None,
    timeout: float = TIMEOUT,
) -> T:
    """The answer as a `shape`, or undecoded for `bytes`.

    Redirects are followed within the origin only, and nothing is retried. Raises
    `Unavailable` or `Refused`.
    """
    # Here, so that importing `arbormcp.auth` loads no HTTP client.
    from arbormcp._http.reply import UpstreamError
    from arbormcp._http.session import HTTPSession, RequestOptions

    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    session = HTTPSession(
        f"{parts.scheme}://{parts.netloc}",
        retries=0,
        timeout=timeout,
        max_response_bytes=MAX_DOCUMENT_BYTES,
        verify=parts.scheme != "https" or tls_context(),
        context="auth",
    )
    options = RequestOptions(headers=headers, data=form, json=json)
    try:
        target = session.address.resolve_encoded(f"{parts.path}?{parts.query}")
        async with session:
            reply = await session.fetch(method, target, options)
    except UpstreamError as error:
        raise _failure(host, error) from None
    except ToolError:
        raise Refused(f"A URL at {host} has dots for a segment.", 400) from None
    if refused := _error_response(host, reply.status, reply.body):
        raise refused  # GitHub sends these with a 200.
    try:
        return msgspec.convert(reply.decode(bytes if shape is bytes else Any), shape)
    except UpstreamError:
        problem = "something other than JSON"
    except msgspec.ValidationError:
        problem = "data of an unexpected shape"
    raise Refused(f"{host} sent {problem}.", reply.status)


@cache
def tls_context() -> ssl.SSLContext:
    """Shared, since loading the certificates costs more than a request does.

    Raises `StartupError` if they cannot be loaded, so a server calls it at start.
    """
    from arbormcp._http.backend import tls_for

    return tls_for("https:", verify=True)


def _failure(host: str, error: "UpstreamError") -> Unavailable | Refused:
    from arbormcp._http.address import without_keys
    from arbormcp._http.backend import cause_of

    status = error.status
    if status is None:
        cause = without_keys(str(cause_of(error) or "it timed out"))
        return Unavailable(f"{host} gave no answer: {cause.removesuffix('.')}.")
    if status >= 500 or status in (408, 429):
        return Unavailable(f"{host} answered {status}.", status)
    if status < 300:
        return Refused(f"{host} sent more than {MAX_DOCUMENT_BYTES} bytes.", status)
    if status < 400:
        return Refused(f"{host} sent a redirect that is not safe to follow.", status)
    plain = Refused(f"{host} answered {status}.", status)
    return _error_response(host, status, error.body) or plain


def _error_response(host: str, status: int, body: bytes) -> Refused | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        answer = msgspec.json.decode(body, type=_ErrorResponse)
        if code := answer.error[:100]:
            description = answer.error_description or ""
            return Refused(f"{host} answered {code!r}.", status, code, description)
    return None
