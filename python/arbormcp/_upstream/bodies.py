"""Encodes the body of a request."""

from collections.abc import Sequence

import httpx
from msgspec import Struct

from .headers import checked


class Part(Struct, frozen=True):
    """One field of a multipart body. With a `filename` it is a file."""

    name: str
    content: bytes
    filename: str | None = None
    content_type: str | None = None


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
