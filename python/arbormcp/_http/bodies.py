"""Encodes the body of a request."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import httpx
from msgspec import Struct

from arbormcp._schema.encoding import BAD_RESULT, encode
from arbormcp._wire.errors import ResultError

from .address import encode_fields, form_fields
from .headers import checked


class Part(Struct, frozen=True):
    """One field of a multipart body. With a `filename` it is a file."""

    name: str
    content: bytes
    filename: str | None = None
    content_type: str | None = None


def encode_body(
    json: object,
    data: Mapping[str, Any] | None,
    content: bytes | str | Iterable[bytes] | None,
) -> tuple[bytes, str | None]:
    """Whichever body was given, and its content type if that is known."""
    if (json is not None) + (data is not None) + (content is not None) > 1:
        raise TypeError(
            "A request has one body. Give only one of json=, data= and content=."
        )
    if json is not None:
        return _json(json), "application/json"
    if data:
        form = encode_fields(form_fields(data))
        return form.encode(), "application/x-www-form-urlencoded"
    if content is None:
        return b"", None
    if isinstance(content, str):
        return content.encode(), None
    if isinstance(content, bytes):
        return content, None
    return b"".join(content), None  # a file, or other pieces


def multipart(parts: Sequence[Part]) -> tuple[bytes, str]:
    """The body, and its content type."""
    if not parts:
        return b"--empty--\r\n", "multipart/form-data; boundary=empty"
    files = []
    for part in parts:
        content_type = part.content_type
        if content_type is not None:
            content_type = checked({"content-type": content_type})["content-type"]
        files.append((part.name, (part.filename, part.content, content_type)))
    request = httpx.Request("POST", "/", files=files)
    return request.read(), request.headers["content-type"]


def _json(value: object) -> bytes:
    try:
        return encode(value)
    except ResultError as error:
        message = str(error).replace(BAD_RESULT, "json= cannot be sent")
        raise ValueError(message) from None
