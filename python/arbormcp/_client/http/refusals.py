"""Reads the responses that carry no result: acknowledgements and errors."""

from contextlib import suppress

import anyio
import httpx
import msgspec

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.inbox import Frame
from arbormcp._http.address import without_keys
from arbormcp._http.reply import Stream
from arbormcp._native import ERROR, parse

from .endpoint import is_event_stream
from .events import Events
from .origin import MAX_DOCUMENT_BYTES

# How long a stream may stay open after its reply, before its connection is given up.
LINGER_SECONDS = 0.02

_MAX_QUOTED = 300


async def finish(stream: Stream) -> None:
    """A response that is read to its end leaves its connection fit for another."""
    if isinstance(stream.body, bytes):
        return
    with anyio.move_on_after(LINGER_SECONDS), suppress(Exception):
        await stream.read(MAX_DOCUMENT_BYTES)


async def acknowledged(stream: Stream) -> None:
    """For a POST that gets no reply of its own. Raises `ConnectionFailed`."""
    status = stream.status
    if status >= 300:
        error = error_reply(stream, await read_error(stream))
        raise ConnectionFailed(
            f"The server answered {status}.{_quoted(error[3])}",
            status=status,
            may_have_run=status >= 500,
        )
    await finish(stream)


async def read_error(stream: Stream) -> Frame:
    """The body of an error response, which need not be JSON-RPC."""
    body = await stream.read(MAX_DOCUMENT_BYTES) or b""
    if is_event_stream(stream):
        body = b"".join(Events().feed(body)[-1:])
    return parse(body, MAX_DOCUMENT_BYTES)


def error_reply(stream: Stream, frame: Frame, *, at_initialize: bool = False) -> Frame:
    """`frame`, if it is the server's JSON-RPC error. Else raises `ConnectionFailed`.

    A 401 is always raised: it is about our credentials, and not about the request.
    """
    status = stream.status
    text = f"The server answered {status} {httpx.codes.get_reason_phrase(status)}"
    text = text.rstrip() + "."
    # An error that names no request is about the URL, which may serve HTTP+SSE.
    is_wrong_address = frame[1] is None and (
        status in (404, 405) or (status == 400 and at_initialize)
    )
    if frame[0] == ERROR and status != 401 and not is_wrong_address:
        return frame
    if frame[0] == ERROR:
        text += _quoted(frame[3])
    elif 300 <= status < 400:
        # Not followed: the credentials are for this origin alone.
        location = without_keys(stream.headers.get("location", "nowhere"))[:_MAX_QUOTED]
        text += f" It points to {location}; use that URL if you trust it."
    elif status in (404, 405):
        text += " MCP is usually at the path /mcp."
    # A proxy's 499, 502 or 504 says nothing of what happened behind it. A 303 says
    # that the request was served, and that its outcome is elsewhere.
    may_have_run = status >= 499 or status == 303
    raise ConnectionFailed(text, status=status, may_have_run=may_have_run)


def _quoted(error: bytes) -> str:
    try:
        return " " + str(msgspec.json.decode(error)["message"])[:_MAX_QUOTED]
    except (msgspec.DecodeError, KeyError, TypeError):
        return ""
