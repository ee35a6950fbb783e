"""The shapes of arrays, and of objects whose keys are data."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set, ValuesView
from functools import cached_property
from typing import Any

import msgspec

from arbormcp._wire.messages import Schema

from .encoding import as_mapping, encode, with_text_keys
from .faults import fault
from .scalars import INTEGER_PATTERN, PRIMITIVES
from .shapes import (
    ANY,
    DumpContext,
    Finish,
    LoadContext,
    Native,
    Shape,
    any_of,
    construct,
    load_each,
)

# The distinct items of a set, or keys of a dict, that may share one hash.
MAX_HASH_COLLISIONS = 64

_is_short_integer = re.compile("-?[0-9]{1,40}").fullmatch
_TEXTS = (str, bytes, bytearray, memoryview)
_COLLECTIONS = (list, Sequence, Set, ValuesView)  # The first is the quick one.


class Array(Shape):
    """Items that all have the shape `item`, after any that have one shape each."""

    def __init__(
        self, item: Shape, make: Finish = list, leading: Iterable[Shape] = ()
    ) -> None:
        self.item = item
        self.make = make
        self.leading = dict(enumerate(leading))

    @property
    def kinds(self) -> tuple[type, ...]:
        return (list, tuple, set, frozenset)

    @property
    def expected(self) -> str:
        return "array"

    def load(self, value: Any, context: LoadContext) -> Any:
        items = list(self.coerce(value, context))
        unchanged = self._unchanged
        if unchanged.issuperset(map(type, items)):
            return self._build(items)
        changing = [at for at, one in enumerate(items) if type(one) not in unchanged]
        entries = ((at, self.leading.get(at, self.item), items[at]) for at in changing)
        for at, loaded in zip(changing, load_each(entries, context), strict=True):
            items[at] = loaded
        return self._build(items)

    @cached_property
    def _unchanged(self) -> frozenset[type]:
        if self.leading:
            return frozenset()
        return self.item.unchanged

    def _build(self, items: list[Any]) -> Any:
        if self.make is list:
            return items
        if self.make in (set, frozenset):
            return construct(lambda items: self.make(well_hashed(items)), items)
        return construct(self.make, items)

    def dump(self, value: Any, context: DumpContext) -> Any:
        if isinstance(value, _TEXTS) or not isinstance(value, _COLLECTIONS):
            value = context.untyped(value)
            if not isinstance(value, list):
                return value
        if not self.leading:
            dump, as_is = self.item.dump, self._items_dumped_as_is
            return [one if type(one) in as_is else dump(one, context) for one in value]
        return [
            self.leading.get(index, self.item).dump(item, context)
            for index, item in enumerate(value)
        ]

    @cached_property
    def _items_dumped_as_is(self) -> frozenset[type]:
        return self.item.dumped_as_is

    def schema(self, definitions: Schema) -> Schema:
        schema: Schema = {"type": "array", "items": self.item.schema(definitions)}
        if self.leading:
            shapes = self.leading.values()
            schema["prefixItems"] = [shape.schema(definitions) for shape in shapes]
        if self.make in (set, frozenset):
            schema["uniqueItems"] = True
        return schema

    def _native(self) -> Native | None:
        if self.leading:
            return None
        item, finish = self.item.native
        if item is msgspec.Raw:
            return None  # One pass over the array costs less than one for each item.
        native = list[item]  # type: ignore[valid-type]
        if finish:
            return native, lambda items: self._build(list(map(finish, items)))
        if self.make is list:
            return native, None
        return native, self._build

    def native_row(self) -> Native:
        """`native`, for an array that must have just its leading items."""
        natives, finishes = zip(
            *(one.native for one in self.leading.values()), strict=True
        )
        late = [(at, finish) for at, finish in enumerate(finishes) if finish]

        def finish_row(row: tuple[Any, ...]) -> Any:
            items = list(row)
            for at, finish in late:
                items[at] = finish(items[at])
            return self._build(items)

        return tuple[natives], finish_row  # type: ignore[valid-type]


class Map(Shape):
    """Keys of one shape, and values of another."""

    def __init__(
        self, key: Shape, item: Shape, make: Finish = dict, *, output: bool = False
    ) -> None:
        self.key = key
        self.item = item
        self.make = make
        self._output = output

    @property
    def kinds(self) -> tuple[type, ...]:
        return (dict,)

    @property
    def expected(self) -> str:
        return "object"

    def load(self, value: Any, context: LoadContext) -> Any:
        value = self.coerce(value, context)
        keys = self._load_keys(value)
        items = load_each(
            ((str(key), self.item, item) for key, item in value.items()), context
        )
        return self._build(keys, items)

    def _load_keys(self, sent: dict[Any, Any]) -> list[Any]:
        # JSON has only string keys, so reading a number from one is no repair.
        if self.key is PRIMITIVES[int] and all(map(_is_short_integer, map(str, sent))):
            return list(map(int, sent))
        entries = ((str(key), self.key, key) for key in sent)
        return load_each(entries, LoadContext(repair=True))

    def _build(self, keys: list[Any], items: Iterable[Any]) -> Any:
        loaded = dict(zip(well_hashed(keys), items, strict=True))
        if len(loaded) < len(keys):
            raise fault("has two spellings of one key")
        return self.make(loaded)

    def dump(self, value: Any, context: DumpContext) -> Any:
        mapping = as_mapping(value)
        if mapping is None:
            mapping = context.untyped(value)
            if not isinstance(mapping, dict):
                return mapping
        dumped = {
            self._dump_key(key, context): self.item.dump(item, context)
            for key, item in mapping.items()
        }
        return with_text_keys(dumped, expected=len(mapping))

    def _dump_key(self, key: Any, context: DumpContext) -> Any:
        dumped = self.key.dump(key, context)
        if type(dumped) in PRIMITIVES:
            return dumped
        return key

    def schema(self, definitions: Schema) -> Schema:
        schema: Schema = {"type": "object"}
        key = self._key_schema(self.key.schema(definitions))
        if key not in ({}, {"type": "string"}):
            schema["propertyNames"] = key
        item = self.item.schema(definitions)
        if item:
            schema["additionalProperties"] = item
        return schema

    def _key_schema(self, schema: Schema) -> Schema:
        """The schema of the strings that spell the values of `schema`."""
        kind = schema.get("type")
        if "anyOf" in schema:
            return any_of(map(self._key_schema, schema["anyOf"]))
        if "enum" in schema:
            return {"enum": [_key_text(value) for value in schema["enum"]]}
        if kind == "null":
            return {"enum": ["null"]}
        if kind == "boolean":
            return {"enum": ["true", "false"]}
        if kind == "integer":
            return {"pattern": f"^{INTEGER_PATTERN}$"}
        if kind == "number" and self._output:
            return {}  # A float has more spellings than a caller need be told of.
        if kind == "number":
            return {"pattern": rf"^{INTEGER_PATTERN}(\.[0-9]*[1-9])?$"}
        return schema

    def _native(self) -> Native | None:
        item, finish = self.item.native
        native = dict[str, item]  # type: ignore[valid-type]

        def finish_map(sent: dict[str, Any]) -> Any:
            items = map(finish, sent.values()) if finish else sent.values()
            return self._build(self._load_keys(sent), items)

        if self._output and self.key is PRIMITIVES[int] and finish is None:
            return dict[int, item], None  # type: ignore[valid-type]
        if self.key not in (ANY, PRIMITIVES[str]) or self.make is not dict:
            return native, finish_map
        if finish is None:
            return native, None
        return native, lambda items: {key: finish(one) for key, one in items.items()}


def well_hashed(items: list[Any]) -> list[Any]:
    """The items, if a set of them can be built in linear time. Raises Faults.

    Python hashes numbers with no secret, so a sender can make them all collide.
    """
    if len(items) <= MAX_HASH_COLLISIONS:
        return items
    hashes = list(map(hash, items))
    crowded: dict[int, set[Any]] = {
        code: set()
        for code, count in Counter(hashes).items()
        if count > MAX_HASH_COLLISIONS
    }
    if not crowded:
        return items
    for code, item in zip(hashes, items, strict=True):
        if code in crowded:
            crowded[code].add(item)  # Repeats of one item do no harm.
            if len(crowded[code]) > MAX_HASH_COLLISIONS:
                raise fault(f"has over {MAX_HASH_COLLISIONS} entries with one hash")
    return items


def _key_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return encode(value).decode()
