"""Finds the values inside a value, as msgspec would write them."""

import dataclasses
import gc
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any
from uuid import UUID

import msgspec

# What msgspec writes by itself, and holds nothing else.
LEAVES = frozenset(
    {str, int, float, bool, type(None), bytes, bytearray, memoryview, msgspec.Raw}
    | {datetime, date, time, timedelta, Decimal, UUID}
)
# The collector sees nothing in these but their items.
_BUILTIN = {dict, list, tuple, str, int, float, bool, type(None), date, datetime}


def classes_within(value: Any) -> set[type]:
    """Those that are not builtin. The value must not hold itself.

    It goes level by level, so that C does the work on each item.
    """
    met: set[type] = set()
    level = [value]
    while level:
        classes = set(map(type, level))
        if classes <= _BUILTIN:
            level = gc.get_referents(*level)  # the items of all containers at once
            continue
        below: list[Any] = []
        for cls in classes - LEAVES:
            met.add(cls)
            parts = parts_of(cls)
            if parts is not None:
                instances = [one for one in level if type(one) is cls]
                below += chain.from_iterable(map(parts, instances))
        level = below
    return met


@lru_cache(maxsize=1024)
def parts_of(cls: Any) -> Callable[[Any], Iterable[Any]] | None:
    """What gives the values inside an instance, if msgspec would write them."""
    if issubclass(cls, Enum):
        return lambda member: [member.value]
    if issubclass(cls, Mapping):
        return cls.values  # type: ignore[no-any-return]
    if issubclass(cls, Sequence | Set | ValuesView):
        return None if issubclass(cls, str | bytes) else iter
    if issubclass(cls, msgspec.Struct):
        return msgspec.structs.astuple
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    else:
        names = [field.name for field in getattr(cls, "__attrs_attrs__", ())]
        names = [name for name in names if not name.startswith("_")]  # never written
    if len(names) > 1:
        return attrgetter(*names)
    return lambda instance: [getattr(instance, name) for name in names]
