"""The `Mcp-*` headers must agree with the body, since gateways authorize on them."""

import binascii
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from .errors import HEADER_MISMATCH, RPCError

Headers = dict[bytes, bytes]

_OPEN, _CLOSE = b"=?base64?", b"?="


def check_request(
    headers: Headers, version: str, method: str, subject: str | None
) -> None:
    if headers.get(b"mcp-protocol-version", b"").strip() != version.encode():
        raise _mismatch("MCP-Protocol-Version", "the protocol version in _meta")
    if headers.get(b"mcp-method", b"").strip() != method.encode():
        raise _mismatch("Mcp-Method", "the method")
    if subject is not None and _unwrap_name(headers.get(b"mcp-name")) != subject:
        raise _mismatch("Mcp-Name", "the name, URI or task id in params")


def check_parameters(
    headers: Headers, mirrored: Iterable[tuple[str, tuple[str, ...]]], arguments: Any
) -> None:
    for name, path in mirrored:
        value = arguments
        for key in path:
            # Repair would unpack it into an argument that no header vouches for.
            if isinstance(value, str):
                raise _mismatch(
                    f"Mcp-Param-{name}",
                    "the arguments, which must be an object, not JSON text",
                )
            value = value.get(key) if isinstance(value, dict) else None
        header = headers.get(b"mcp-param-" + name.lower().encode())
        if not _agrees(header, value):
            raise _mismatch(f"Mcp-Param-{name}", f"the argument {'.'.join(path)}")


def wrap(text: str) -> str:
    """A header value that `_unwrap` reads back as `text`."""
    raw = text.encode()
    if _unwrap(raw) == text:
        return text
    encoded = binascii.b2a_base64(raw, newline=False).decode()
    return f"=?base64?{encoded}?="


def _unwrap(header: bytes | None) -> str | None:
    if header is None:
        return None
    header = header.strip(b" \t")
    try:
        if header.startswith(_OPEN) and header[len(_OPEN) :].endswith(_CLOSE):
            encoded = header[len(_OPEN) : -len(_CLOSE)]
            return binascii.a2b_base64(encoded, strict_mode=True).decode()
        text = header.decode("ascii")
    except ValueError:
        return None
    if text.replace("\t", " ").isprintable():
        return text
    return None


_unwrap_name = lru_cache(128)(_unwrap)  # The same few come again and again.


def _agrees(header: bytes | None, value: Any) -> bool:
    if value is None:
        return header is None
    text = _unwrap(header)
    if isinstance(value, bool):
        return text == str(value).lower()
    if text is not None and isinstance(value, int | float):
        try:
            return float(text) == value and "_" not in text
        except ValueError:
            return False
    return bool(text == value)


def _mismatch(header: str, counterpart: str) -> RPCError:
    return RPCError(
        HEADER_MISMATCH,
        f"The {header} header is absent, malformed or unlike {counterpart}.",
    )
