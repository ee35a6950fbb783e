"""JSON in and out, with nothing changed silently in either direction."""

import math
import os
import sys
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
    ValuesView,
)
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from operator import attrgetter, methodcaller
from typing import Any

import msgspec

from arbormcp._support.numbers import Rounded, may_hold_non_finite, to_json
from arbormcp._wire.errors import ResultError

from .faults import Faults, fault
from .iterators import items_of
from .pydantic_dump import dumper_of

BAD_RESULT = "The server produced an invalid result"
TOO_DEEP = f"{BAD_RESULT}: it contains itself, or is nested too deeply."

_SCALARS = (str, int, float, bytes, Decimal, date, time, timedelta)
_TEXT = frozenset({str})
_KEY_WORDS = {None: "null", True: "true", False: "false"}

Columns = Callable[[Any], Iterable[str]]


class Unwritable:
    """Takes the place of a part that cannot be written. `encode` reports it there."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def with_plain_floats(value: Any) -> Any:
    """Parsed JSON without `Rounded`, which other encoders refuse. Copied if need be."""
    if not _holds_rounded(value):
        return value
    return msgspec.json.decode(to_json(value))


def _holds_rounded(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_holds_rounded, value.values()))
    if type(value) is list:
        return any(map(_holds_rounded, value))
    return type(value) is Rounded


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """A mapping as it is, a database row by its columns, and None for the rest."""
    if type(value) is dict:
        return value
    columns = _columns_of(type(value))
    if columns is None:
        return value if isinstance(value, Mapping) else None
    names = tuple(columns(value))
    row = dict(zip(names, value, strict=True))
    # As an array, a row with two columns of one name loses neither.
    return row if len(row) == len(names) else None


def _find_columns(cls: Any) -> Columns | None:
    """What names the columns of an instance, if the class is a database's row."""
    if issubclass(cls, Mapping) or hasattr(cls, "__pydantic_serializer__"):
        return None
    if hasattr(cls, "_mapping") and hasattr(cls, "_fields"):  # SQLAlchemy
        return attrgetter("_fields")
    if cls.__name__.endswith(("Row", "Record")) and hasattr(cls, "keys"):
        return methodcaller("keys")  # sqlite3, asyncpg
    return None


_columns_of: Callable[[Any], Columns | None] = lru_cache(maxsize=1024)(_find_columns)


def is_row(cls: type) -> bool:
    """Whether it is the class of a database's rows."""
    return _columns_of(cls) is not None


def with_text_keys(items: dict[Any, Any], expected: int | None = None) -> Any:
    """Keys as `json.dumps` writes them. Unwritable if fewer than `expected` remain."""
    if expected is None:
        expected = len(items)
    if not _TEXT.issuperset(map(type, items)):
        items = {_text_key(key): item for key, item in items.items()}
    if len(items) < expected:
        return Unwritable("has two keys that are written alike")
    return items


def _text_key(key: Any) -> Any:
    if isinstance(key, Enum):
        key = key.value
    if key is None or type(key) is bool:
        return _KEY_WORDS[key]
    if type(key) is int:
        return str(key)
    return key


def simplify(value: Any) -> Any:
    """One step from what msgspec cannot encode towards what it can, or TypeError."""
    cls = type(value)
    if is_row(cls) and (row := as_mapping(value)) is not None:
        return row
    if cls in (bool, list, tuple, frozenset):
        raise TypeError  # msgspec asks about these only as the keys of a dict.
    if hasattr(cls, "__pydantic_serializer__"):
        return dumper_of(cls).dump(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if cls.__module__ == "ipaddress":
        return str(value)
    if isinstance(value, _SCALARS):
        return _as_base(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView):
        return list(value)
    if hasattr(cls, "tolist"):  # numpy's arrays and numbers
        return value.tolist()
    if cls.__module__.startswith("pydantic"):
        return sys.modules["pydantic_core"].to_jsonable_python(items_of(value))
    raise TypeError


def _as_base(value: Any) -> Any:
    """An instance of a subclass, such as pandas's Timestamp, as its builtin base."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, datetime):
        day = date(value.year, value.month, value.day)
        return datetime.combine(day, datetime.timetz(value))
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    if isinstance(value, time):
        return datetime.combine(date.min, value).timetz()
    if isinstance(value, timedelta):
        return timedelta.__add__(timedelta(), value)
    base = next(one for one in (int, float, bytes, Decimal) if isinstance(value, one))
    return base(value)


_to_json = msgspec.json.Encoder(enc_hook=simplify).encode
_to_msgpack = msgspec.msgpack.Encoder(enc_hook=simplify).encode


def encode(value: Any, write: Callable[[Any], bytes] = _to_json) -> bytes:
    """Raises ResultError, naming the path, for what JSON cannot carry.

    It writes every field of a dataclass. For a handler's value, use a `Writer`.
    """
    try:
        try:
            data = write(value)
        except (TypeError, ValueError, msgspec.EncodeError):
            _inspect(value)
            raise fault("cannot be written as JSON") from None
        # msgspec writes NaN and infinity as null.
        if b"null" in data and may_hold_non_finite(value, _to_msgpack):
            _inspect(value)
    except Faults as faults:
        raise ResultError(faults.text(BAD_RESULT)) from None
    except RecursionError:
        raise ResultError(TOO_DEEP) from None
    return data


def plain(value: Any) -> Any:
    """The value as wire builtins."""
    return msgspec.json.decode(encode(value))


def _inspect(value: Any) -> None:
    """Raises Faults at the first part that JSON cannot carry."""
    parts = _parts(value)
    if parts is None:
        _inspect_single(value)
        return
    for step, part in parts:
        try:
            _inspect(part)
        except Faults as faults:
            raise Faults(faults.under(step)) from None
    if isinstance(value, dict):
        try:
            _to_json(dict.fromkeys(value))
        except (TypeError, ValueError):
            raise fault("has a key that cannot be written as JSON") from None


def _parts(value: Any) -> Iterable[tuple[str | int, Any]] | None:
    if isinstance(value, dict):
        return ((str(key), item) for key, item in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return enumerate(value)
    if isinstance(value, msgspec.Struct):
        items = msgspec.structs.astuple(value)
        return zip(value.__struct_encode_fields__, items, strict=True)
    if is_dataclass(value) and not isinstance(value, type):
        return ((one.name, getattr(value, one.name, None)) for one in fields(value))
    return None


def _inspect_single(value: Any) -> None:
    if value is msgspec.UNSET or type(value) is msgspec.Raw:
        return
    if isinstance(value, Unwritable):
        raise fault(value.reason)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise fault("NaN and infinity cannot be written as JSON")
        return
    try:
        simpler = msgspec.to_builtins(value, enc_hook=simplify)
        if isinstance(simpler, str):
            simpler.encode()
    except UnicodeEncodeError:
        raise fault(
            "the text holds a lone surrogate, which UTF-8 cannot carry"
        ) from None
    except (TypeError, ValueError):
        kind = "generator" if isinstance(value, Iterator) else type(value).__name__
        raise fault(f"a {kind} cannot be written as JSON") from None
    if simpler is not value:
        _inspect(simpler)
