"""Reads and writes JSON without losing the digits that a float cannot hold."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

# A MessagePack float with every bit of its exponent set.
_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")

# On 17 digits, these take a tenth of the time of `float` and `repr`.
_decode_float = msgspec.json.Decoder(float).decode
_encode = msgspec.json.Encoder().encode


class Rounded(float):
    """A JSON number with more digits than a float holds, which `exact` keeps."""

    exact: Decimal


def exact(number: Any) -> Decimal:
    """The number with the digits that were sent."""
    if type(number) is Rounded:
        return number.exact
    return Decimal(str(number))


def read_float(text: str) -> float:
    """A JSON number that has a fraction or an exponent, `Rounded` if need be."""
    try:
        number = _decode_float(text)
    except msgspec.ValidationError:
        raise msgspec.DecodeError("a number is out of range") from None
    # Most long numbers were written from a float, and spelt as it would be here.
    if len(text) <= 15 or _encode(number) == text.encode():
        return number
    if number and Decimal(text) != Decimal(repr(number)):
        number = Rounded(number)
        number.exact = Decimal(text)
    return number


def all_digits(number: Any) -> msgspec.Raw:
    """A `Rounded` or another number as JSON, for an encoder's `enc_hook`."""
    return msgspec.Raw(str(exact(number)))


parse = msgspec.json.Decoder(float_hook=read_float).decode
"""JSON as plain data, with a `Rounded` for each number that needs one."""

to_json = msgspec.json.Encoder(enc_hook=all_digits).encode
"""The reverse of `parse`."""


def may_hold_non_finite(value: Any, to_msgpack: Callable[[Any], bytes]) -> bool:
    """False if `value` certainly has no NaN or infinity, which JSON writes as null.

    MessagePack keeps such floats, and encoding is far quicker than a walk.
    """
    try:
        packed = to_msgpack(value)
        if not _NON_FINITE.search(packed):
            return False
        # Among many thousand floats, those bytes also occur within a finite one.
        data = msgspec.msgpack.decode(packed)
        return bool(msgspec.json.decode(_encode(data)) != data)
    except (OverflowError, TypeError, ValueError, msgspec.MsgspecError):
        return True  # an integer past 64 bits, say


def _read_whole(text: str) -> float:
    number = read_float(text)
    if type(number) is float and number.is_integer() and abs(number) < 2**53:
        return int(number)
    return number


WHOLE_NUMBERS = msgspec.json.Decoder(float_hook=_read_whole)
"""As `parse`, but `5.0` is the integer 5, as it is to JSON Schema and to JavaScript."""
