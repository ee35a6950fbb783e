"""A caller's arguments: unchecked, and sent on as they were written."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw

from arbormcp._declare.header_params import mirrored_arguments
from arbormcp._declare.injection import Provider
from arbormcp._schema.writer import encode_untyped
from arbormcp._wire.errors import ArgumentError


class _Written(float):
    """A number that a float would spell otherwise, such as a long decimal."""

    text: str


def _number(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    written = _Written(text)
    written.text = text
    return written


def _spelling(value: Any) -> Raw:
    if isinstance(value, _Written):
        return Raw(value.text)
    return Raw(encode_untyped(value))  # Middleware put it there.


_decode = msgspec.json.Decoder(float_hook=_number).decode
_encode = msgspec.json.Encoder(enc_hook=_spelling).encode


def encoded(arguments: dict[str, Any]) -> Raw:
    """Encoded afresh, so that the server reads just what middleware has seen."""
    return Raw(_encode(arguments))


class RemoteArguments:
    """Those of a remote tool. Raises `DefinitionError` for a bad `x-mcp-header`."""

    summary = None
    context_name = None
    providers: Mapping[str, Provider] = MappingProxyType({})

    def __init__(self, schema: dict[str, Any], tool: str) -> None:
        self.schema = schema
        self.headers = mirrored_arguments(schema, tool)

    def decode(self, raw: bytes | Raw, /) -> dict[str, Any]:
        try:
            arguments = _decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ArgumentError(f"Invalid arguments: {error}") from None
        if type(arguments) is not dict:
            raise ArgumentError("Invalid arguments: expected an object.")
        return arguments

    def recover(
        self, raw: bytes | Raw, *, repair: bool, ignore: frozenset[str]
    ) -> dict[str, Any]:
        """What to repair is for the remote server to say."""
        return self.decode(raw)
