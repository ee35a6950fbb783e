"""Reads an annotation into a shape. A type that cannot be read raises TypeError."""

import collections
import typing
from collections import abc
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from os import PathLike
from typing import Any, ForwardRef, Literal, get_args, get_origin
from uuid import UUID

import msgspec
from msgspec import NODEFAULT

from arbormcp._wire.messages import Schema

from .added_keywords import enforcing
from .annotations import Undefined, alias_value, class_hints, is_alias, is_union, peel
from .classes import is_pydantics, is_record, record_shape, row_shape
from .constraints import constrain
from .containers import Array, Map
from .encoding import plain
from .metadata import Metadata, described_field, is_field_info, validate_default
from .other_injectors import refuse_class, refuse_markers
from .records import Field
from .scalars import LOOSE_FORMATS, PRIMITIVES, Choice, DecimalNumber, Formatted
from .shapes import ANY, Builder, LoadContext, Shape, Unpublished, Wrapper, load_checked
from .signatures import Scope, declaring, scope_of
from .unions import Either

_BASE64 = ("base64 text", {"contentEncoding": "base64"})
_FORMATS: dict[type, tuple[str, Schema]] = {
    datetime: ("a date and time such as 2030-01-31T09:30:00Z", {"format": "date-time"}),
    date: ("a date such as 2030-01-31", {"format": "date"}),
    time: ("a time such as 09:30:00", {"format": "time"}),
    timedelta: ("an ISO 8601 duration such as PT1H30M", {"format": "duration"}),
    UUID: ("a UUID", {"format": "uuid"}),
    bytes: _BASE64,
    bytearray: _BASE64,
}
# What each annotation's values are built as.
ARRAYS: dict[Any, Any] = {
    list: list,
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Collection: list,
    abc.Iterable: list,
    set: set,
    abc.Set: set,
    abc.MutableSet: set,
    tuple: tuple,
    frozenset: frozenset,
    collections.deque: collections.deque,
}
_MAPS: dict[Any, Any] = {
    dict: dict,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
    collections.OrderedDict: collections.OrderedDict,
}


class Hints(Builder):
    """Reads the annotations of one function or class, and notes what it meets.

    Shapes for `output` check and dump; they build nothing.
    """

    published = True  # whether every type must have a schema

    def __init__(self, owner: Any = None, *, output: bool = False) -> None:
        super().__init__(output)
        self.owner = owner
        self.has_headers = False
        self.patterns: list[Any] = []  # Of all the texts that it has made shapes for.
        self.records: set[type] = set()
        self.unions: list[Either] = []
        self.has_own_rules = False  # msgspec would not write every value as declared
        self.is_open = False  # some part takes a value of any class
        self._in_record = False

    @cached_property
    def _scope(self) -> Scope:
        return scope_of(self.owner)

    def peel(self, hint: Any) -> tuple[Any, list[Any]]:
        """The type under any quotes, aliases and Annotated, and the metadata met."""
        return self._peel(hint, through_aliases=True)

    def peel_partly(self, hint: Any) -> tuple[Any, list[Any]]:
        """`peel`, with `Undefined` for each name that only a type checker has."""
        outer, names = self._scope
        while True:
            try:
                return peel(hint, (outer, names), through_aliases=True)
            except NameError as error:
                if error.name is None or error.name in names:
                    raise
                names = names | {error.name: Undefined}
            except TypeError:  # The name was no type, so let it be reported.
                return self.peel(hint)

    def _peel(self, hint: Any, *, through_aliases: bool) -> tuple[Any, list[Any]]:
        if isinstance(hint, type):
            return hint, []  # Finding the scope would take longer than all the rest.
        return peel(hint, self._scope, through_aliases=through_aliases)

    def members(self, hint: Any) -> list[Any]:
        """The peeled members of a union, or else the one peeled type."""
        hint = self.peel(hint)[0]
        if not is_union(hint):
            return [hint]
        return [member for arg in get_args(hint) for member in self.members(arg)]

    def shape(self, hint: Any) -> Shape:
        """The shape of a type."""
        if isinstance(hint, str | ForwardRef):  # how an alias refers to itself
            text = getattr(hint, "__forward_arg__", hint)
            return self.named(text, str(text), lambda: self._annotated(hint))
        return self._annotated(hint)

    def field(
        self, name: str, hint: Any, default: Any = NODEFAULT, factory: Any = None
    ) -> Field:
        """A parameter, or the field of a record."""
        if not self.output:
            refuse_markers([default], in_record=self._in_record)
        items = self.peel(hint)[1]
        infos = []
        if is_field_info(default):
            infos.append(default)
            default = NODEFAULT
        field = described_field(name, items + infos, default, factory, self.output)
        if not field.hidden:  # What is hidden need have no JSON form.
            field.shape = self._annotated(hint, *infos)
        if not self.output:
            validate_default(field, items + infos)
        self.has_own_rules |= field.hidden or field.key != name or bool(field.omit_if)
        return field

    def _annotated(self, hint: Any, *more: Any) -> Shape:
        if type(hint) is type and hint in PRIMITIVES and not more:
            return PRIMITIVES[hint]
        # An alias stays, since its name is what a recursive type is known by.
        hint, items = self._peel(hint, through_aliases=False)
        items += more
        if not items:
            return self._bare(hint)
        if not self.output:
            refuse_markers(items, in_record=self._in_record)
        metadata = Metadata(items)
        if metadata.omits_faults and not self.output:
            raise TypeError("OnErrorOmit works only in a pydantic model. Take a model.")
        shape = self._limited(hint, metadata)
        self.has_headers |= "x-mcp-header" in metadata.notes
        for stated in metadata.limits, metadata.notes:
            if "pattern" in stated:
                self.patterns.append(stated["pattern"])
        if metadata.notes:
            notes = plain(metadata.notes)
            shape = Wrapper(shape if self.output else enforcing(shape, notes), notes)
        if metadata.is_skipped and not self.output:
            return Unpublished(shape)
        return shape

    def _limited(self, hint: Any, metadata: Metadata) -> Shape:
        if metadata.changes_writing if self.output else metadata.changes_reading:
            return self._model(hint, metadata)
        shape = self._bare(hint)
        if not metadata.limits:
            return shape
        members = getattr(shape, "members", [shape])
        if any(hasattr(member, "adapter") for member in members):
            return self._model(hint, metadata)  # Only pydantic knows a URL's length.
        return constrain(shape, metadata.limits)

    def _bare(self, hint: Any) -> Shape:
        cls = get_origin(hint) or hint
        args = get_args(hint)
        if cls in (Any, object):
            return self._any()
        if is_union(hint):
            members = [arg for arg in args if arg is not msgspec.UnsetType]
            union = Either(map(self.shape, members))
            self.unions.append(union)
            return union
        if cls is Literal:
            return self._choice(args)
        if is_alias(hint):
            return self._alias(cls, hint)
        if isinstance(cls, type):
            shape = self._scalar(cls) or self._collection(cls, hint, args)
            if shape is not None:
                return shape
            if not self.output:
                refuse_class(cls)
            if is_pydantics(cls):
                return self._model(hint)
            if is_record(cls):
                return self._record(cls, hint)
        raise TypeError(
            f"{getattr(hint, '__name__', hint)} has no JSON form. Use a builtin, an "
            "enum, a dataclass, a TypedDict, a Struct or a pydantic model."
        )

    def _any(self) -> Shape:
        self.is_open = True
        return ANY

    def _alias(self, alias: Any, hint: Any) -> Shape:
        if alias.__module__.startswith("pydantic"):
            return self._model(hint)
        value = alias_value(hint)
        return self._within(alias, hint, lambda: self.shape(value))

    def _scalar(self, cls: type) -> Shape | None:
        if cls in PRIMITIVES:
            return PRIMITIVES[cls]
        if cls in _FORMATS:
            expected, keywords = _FORMATS[cls]
            if self.output and keywords.get("format") in LOOSE_FORMATS:
                keywords = {}
            return Formatted(cls, expected, keywords)
        if cls is Decimal:
            return DecimalNumber(self.output)
        if issubclass(cls, Enum):
            has_lookup = cls._missing_.__module__ != "enum"
            return self._choice(list(cls), cls if has_lookup else None)
        if cls.__module__ == "ipaddress":
            expected = f"an {cls.__name__}"
        elif issubclass(cls, PathLike) and cls is not PathLike:
            expected = "a path"
        else:
            return None
        if self.output:
            return PRIMITIVES[str]
        return Formatted(cls, expected, {}, cls)

    def _choice(self, members: abc.Sequence[Any], lookup: Any = None) -> Shape:
        values = [one.value if isinstance(one, Enum) else one for one in members]
        if not values or any(type(value) not in PRIMITIVES for value in values):
            raise TypeError(
                "an enum or a Literal needs values, each a string, a number, a boolean "
                "or None."
            )
        if self.output:
            return Choice(zip(values, values, strict=True))
        return Choice(zip(values, members, strict=True), lookup)

    def _collection(self, cls: type, hint: Any, args: tuple[Any, ...]) -> Shape | None:
        is_bare = hint in (tuple, typing.Tuple)  # noqa: UP006
        if cls is tuple and ... not in args and not is_bare:
            shapes = [self.shape(arg) for arg in args]
            return row_shape(shapes, len(shapes), list if self.output else tuple)
        if cls in ARRAYS:
            item = self.shape(args[0]) if args else self._any()
            return Array(item, list if self.output else ARRAYS[cls])
        is_counter = issubclass(cls, dict) and cls.__module__ == "collections"
        if cls not in _MAPS and not (self.output and is_counter):
            return None
        key, item = [*map(self.shape, args), ANY, ANY][:2]
        if list in key.kinds or dict in key.kinds:
            raise TypeError("the keys of a dict must be strings, numbers or enums.")
        self.is_open = True  # Any record passes for a dict, once it is JSON.
        if self.output:
            return Map(key, item, output=True)
        return Map(key, item, _MAPS[cls])

    def _model(self, hint: Any, metadata: Metadata | None = None) -> Shape:
        from .pydantic.model import model_for

        model = model_for(hint, metadata, output=self.output, published=self.published)
        self.has_headers |= model.has_headers
        self.has_own_rules = True
        return model

    def _record(self, cls: type, hint: Any) -> Shape:
        self.records.add(cls)
        # Quoted arguments name what is in scope here, and not where the class is.
        args = tuple(
            self._peel(arg, through_aliases=False)[0]
            if isinstance(arg, str | ForwardRef)
            else arg
            for arg in get_args(hint)
        )

        def build() -> Shape:
            was_in_record, self._in_record = self._in_record, True
            shape = record_shape(cls, self._class_hints(cls, args), self)
            self._in_record = was_in_record
            return shape

        return self._within(cls, hint, build)

    def _class_hints(self, cls: type, args: tuple[Any, ...]) -> dict[str, Any]:
        return class_hints(cls, args, self._scope[1])

    def _within(self, owner: Any, hint: Any, build: Callable[[], Shape]) -> Shape:
        """Builds a named type once, among the names of the place that defines it."""

        def build_there() -> Shape:
            outside = self._scope
            outer, names = scope_of(owner)
            nearby = {k: v for k, v in outside[1].items() if k not in outer}
            self._scope = outer, nearby | names
            try:
                return build()
            finally:
                self._scope = outside

        return self.named(hint, owner.__name__, build_there)


class Typed:
    """The type of a plugin's config, or of a form's answer. Raises DefinitionError."""

    def __init__(self, annotation: Any, where: str) -> None:
        with declaring(where):
            self._shape = Hints(annotation).shape(annotation)

    @cached_property
    def schema(self) -> Schema:
        """Its JSON Schema."""
        return self._shape.document()

    def convert(self, value: Any) -> Any:
        """Repairs what it can, and raises ArgumentError with every fault left."""
        return load_checked(
            self._shape.load,
            value,
            LoadContext(repair=True, typed=True),
            "Invalid values",
        )
