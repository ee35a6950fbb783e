"""JSON in and out, with nothing changed silently in either direction."""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence, Set, ValuesView
from dataclasses import fields, is_dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from arbormcp._wire.errors import ResultError

from .faults import Faults, fault

BAD_RESULT = "The server produced an invalid result"


class Rounded(float):
    """A JSON number with more digits than a float holds. `int` and `Decimal` want them all."""

    exact: Decimal


def _read_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise msgspec.DecodeError("a number is out of range")
    if len(text) > 15 and number and Decimal(text) != Decimal(repr(number)):
        number = Rounded(number)
        number.exact = Decimal(text)
    return number


def exact(number: Any) -> Decimal:
    return number.exact if type(number) is Rounded else Decimal(str(number))


def _simplify(value: Any) -> Any:
    """One step from what msgspec cannot encode towards what it can."""
    cls = type(value)
    if cls in (
        bool,
        list,
        tuple,
        frozenset,
    ):  # msgspec asks about these only as the keys of a dict
        raise TypeError
    if serializer := getattr(cls, "__pydantic_serializer__", None):
        dumped = serializer.to_python(value, mode="json", by_alias=True, warnings=False)
        if _has_untyped_fields(cls):  # type: ignore[arg-type]
            return _restore_floats(
                dumped, serializer.to_python(value, by_alias=True, warnings=False)
            )
        return dumped
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)
    if cls.__module__ == "ipaddress":
        return str(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping | Sequence | Set | ValuesView):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if hasattr(cls, "tolist"):  # numpy's arrays and numbers
        return value.tolist()
    if cls.__module__.startswith("pydantic"):
        return sys.modules["pydantic_core"].to_jsonable_python(value)
    raise TypeError


@lru_cache(maxsize=1024)
def _has_untyped_fields(model: Any) -> bool:
    return (
        re.search(
            "'(any|function-plain|allow)'",
            repr(getattr(model, "__pydantic_core_schema__", "")),
        )
        is not None
    )


def _restore_floats(dumped: Any, original: Any) -> Any:
    """In a field of type Any, pydantic turns NaN into None, which would hide it from `encode`."""
    if type(dumped) is dict and type(original) is dict and len(original) == len(dumped):
        return dict(
            zip(
                dumped,
                map(_restore_floats, dumped.values(), original.values()),
                strict=True,
            )
        )
    if (
        type(dumped) is list
        and isinstance(original, list | tuple | set)
        and len(original) == len(dumped)
    ):
        return list(map(_restore_floats, dumped, original))
    return (
        original
        if dumped is None
        and isinstance(original, float)
        and not math.isfinite(original)
        else dumped
    )


parse = msgspec.json.Decoder(float_hook=_read_float).decode
_to_json = msgspec.json.Encoder(enc_hook=_simplify).encode
_to_msgpack = msgspec.msgpack.Encoder(enc_hook=_simplify).encode
_NON_FINITE = re.compile(
    rb"\xcb[\x7f\xff][\xf0-\xff]"
)  # a MessagePack float with every exponent bit set


def encode(value: Any) -> bytes:
    """Raises ResultError, naming the path, for what JSON cannot carry."""
    try:
        try:
            data = _to_json(value)
        except (TypeError, ValueError, msgspec.EncodeError):
            _inspect(value)
            raise fault("cannot be written as JSON") from None
        # msgspec writes NaN and infinity as null. MessagePack keeps them, and is far quicker than a walk.
        if b"null" in data and _may_hold_non_finite(value):
            _inspect(value)
    except Faults as faults:
        raise ResultError(faults.text(BAD_RESULT)) from None
    except RecursionError:
        raise ResultError(
            f"{BAD_RESULT}: it contains itself, or is nested too deeply."
        ) from None
    return data


def plain(value: Any) -> Any:
    """The value as wire builtins."""
    return msgspec.json.decode(encode(value))


def _may_hold_non_finite(value: Any) -> bool:
    try:
        return _NON_FINITE.search(_to_msgpack(value)) is not None
    except OverflowError:  # an integer past 64 bits
        return True


def _inspect(value: Any) -> None:
    """Raises Faults at the first part that JSON cannot carry."""
    parts: Any
    if isinstance(value, float):
        if not math.isfinite(value):
            raise fault("NaN and infinity cannot be written as JSON")
        return
    if isinstance(value, dict):
        parts = ((str(key), item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        parts = enumerate(value)
    elif isinstance(value, msgspec.Struct):
        parts = zip(
            value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True
        )
    elif is_dataclass(value) and not isinstance(value, type):
        parts = (
            (field.name, getattr(value, field.name, None)) for field in fields(value)
        )
    else:
        try:
            simpler = msgspec.to_builtins(value, enc_hook=_simplify)
            if isinstance(simpler, str):
                simpler.encode()
        except UnicodeEncodeError:
            raise fault(
                "the text holds a lone surrogate, which UTF-8 cannot carry"
            ) from None
        except (TypeError, ValueError):
            raise fault(f"a {type(value).__name__} cannot be written as JSON") from None
        return None if simpler is value else _inspect(simpler)
    for step, part in parts:
        try:
            if part is not msgspec.UNSET:
                _inspect(part)
        except Faults as faults:
            raise Faults(faults.under(step)) from None
    if isinstance(value, dict):
        try:
            _to_json(dict.fromkeys(value))
        except (TypeError, ValueError):
            raise fault("has a key that cannot be written as JSON") from None
