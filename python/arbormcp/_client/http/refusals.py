"""What a response other than a success means to the caller."""

import httpx
import msgspec

from arbormcp._client.errors import ConnectionFailed, SessionExpired
from arbormcp._client.inbox import Frame
from arbormcp._http.address import without_keys
from arbormcp._http.reply import Stream
from arbormcp._native import ERROR, parse

from .endpoint import media_type
from .events import Events
from .origin import MAX_DOCUMENT_BYTES, read_body

_MAX_QUOTED = 300


async def read_refusal(stream: Stream, *, in_session: bool) -> Frame:
    """The server's JSON-RPC error. Raises `ConnectionFailed` if it has none.

    A 401 is always raised: it is about our credentials, and not about the request.
    """
    status = stream.status
    body = await read_body(stream, MAX_DOCUMENT_BYTES) or b""
    if media_type(stream) == "text/event-stream":
        body = b"".join(Events().feed(body)[-1:])
    frame = parse(body, MAX_DOCUMENT_BYTES)
    text = f"The server answered {status} {httpx.codes.get_reason_phrase(status)}"
    text = text.rstrip() + "."
    if status == 404 and in_session:
        raise SessionExpired(f"{text} It has ended the session.", status=status)
    is_wrong_address = status in (404, 405) and frame[1] is None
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
    # A proxy's 502 or 504 says nothing of what happened behind it.
    raise ConnectionFailed(text, status=status, may_have_run=status >= 500)


def _quoted(error: bytes) -> str:
    try:
        return " " + str(msgspec.json.decode(error)["message"])[:_MAX_QUOTED]
    except (msgspec.DecodeError, KeyError, TypeError):
        return ""
