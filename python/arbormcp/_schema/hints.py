"""Reads an annotation into a shape. A type that cannot be read raises TypeError."""

import collections
import dataclasses
import typing
from collections import abc
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from os import PathLike
from types import UnionType
from typing import (
    Annotated,
    Any,
    ForwardRef,
    Literal,
    TypeVar,
    Union,
    get_args,
    get_origin,
)
from uuid import UUID

import msgspec
from msgspec import NODEFAULT, UNSET

from .constraints import CONSTRAINTS, Constrained, constrain
from .encoding import Rounded, exact, plain
from .outlines import LOOSE_FORMATS, Builder
from .shapes import (
    ANY,
    DECIMAL_PATTERN,
    PRIMITIVES,
    Array,
    Choice,
    Either,
    Field,
    Formatted,
    Map,
    Record,
    Schema,
    Shape,
    Wrapper,
)
from .signatures import scope_of

_FORMATS: dict[type, tuple[str, Schema]] = {
    datetime: ("a date and time such as 2030-01-31T09:30:00Z", {"format": "date-time"}),
    date: ("a date such as 2030-01-31", {"format": "date"}),
    time: ("a time such as 09:30:00", {"format": "time"}),
    timedelta: ("an ISO 8601 duration such as PT1H30M", {"format": "duration"}),
    UUID: ("a UUID", {"format": "uuid"}),
    bytes: ("base64 text", {"contentEncoding": "base64"}),
    bytearray: ("base64 text", {"contentEncoding": "base64"}),
}
ARRAYS: dict[Any, Any] = {
    **dict.fromkeys(
        (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list
    ),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **{cls: cls for cls in (tuple, frozenset, collections.deque)},
}
_MAPS: dict[Any, Any] = {
    dict: dict,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
    collections.OrderedDict: collections.OrderedDict,
}
_QUALIFIERS = (
    "Required",
    "NotRequired",
    "ReadOnly",
    "Final",
)  # by name: typing_extensions has its own
MAX_DECIMAL_EXPONENT = 4300  # Python's own limit on the digits of an int


class _Decimal(Formatted):
    def __init__(self, output: bool) -> None:
        super().__init__(Decimal, "a decimal number", {}, self._convert)
        self.kinds = (str,) if output else (str, int, float, Rounded)

    @staticmethod
    def _convert(value: Any) -> Decimal:
        number = exact(value)
        if (
            not number.is_finite()
            or abs(int(number.as_tuple().exponent)) > MAX_DECIMAL_EXPONENT
        ):
            raise ValueError
        return number

    def schema(self, definitions: Schema) -> Schema:
        if float not in self.kinds:
            return {"type": "string"}
        return {
            "anyOf": [
                {"type": "number"},
                {"type": "string", "pattern": DECIMAL_PATTERN},
            ]
        }


class Hints(Builder):
    """Reads the annotations of one function or class. Shapes for `output` only check; they build nothing."""

    def __init__(self, owner: Any = None, *, output: bool = False) -> None:
        super().__init__(output)
        self.owner = owner
        self.has_headers = False

    @cached_property
    def _scope(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return scope_of(self.owner)

    def peel(self, hint: Any) -> tuple[Any, list[Any]]:
        """The type under any quotes, NewType and Annotated, and the metadata met on the way."""
        metadata: list[Any] = []
        while True:
            if isinstance(hint, str | ForwardRef):
                hint = eval(
                    hint if isinstance(hint, str) else hint.__forward_arg__,
                    *self._scope,
                )
            elif isinstance(hint, type):
                return hint, metadata
            elif (origin := get_origin(hint)) is Annotated:
                hint, *metadata[:0] = get_args(hint)
            elif getattr(origin, "_name", None) in _QUALIFIERS:
                hint = get_args(hint)[0]
            elif isinstance(hint, TypeVar):
                hint = hint.__bound__ or (
                    Union[hint.__constraints__] if hint.__constraints__ else Any
                )
            elif isinstance(hint, dataclasses.InitVar):
                hint = hint.type
            elif hasattr(hint, "__supertype__"):
                hint = hint.__supertype__
            else:
                return (
                    type(None)
                    if hint is None
                    else str
                    if hint is typing.LiteralString
                    else hint,
                    metadata,
                )

    def shape(self, hint: Any) -> Shape:
        if type(hint) is type and hint in PRIMITIVES:
            return PRIMITIVES[hint]
        if isinstance(hint, str | ForwardRef):  # how an alias refers to itself
            text = hint if isinstance(hint, str) else hint.__forward_arg__
            return self.named(text, text, lambda: self._annotated(*self.peel(hint)))
        return self._annotated(*self.peel(hint))

    def field(
        self, name: str, hint: Any, default: Any = NODEFAULT, factory: Any = None
    ) -> Field:
        hint, metadata = self.peel(hint)
        key = name
        if _is_field_info(default):
            metadata, default = [*metadata, default], NODEFAULT
        for info in filter(_is_field_info, metadata):
            if not self.output:
                key = (
                    info.validation_alias
                    if isinstance(info.validation_alias, str)
                    else info.alias or key
                )
            if default is NODEFAULT and not factory and not info.is_required():
                default, factory = (
                    (NODEFAULT, info.default_factory)
                    if info.default_factory
                    else (info.default, None)
                )
        required = default is NODEFAULT and not factory
        if default is UNSET:
            factory = lambda: UNSET  # noqa: E731
        elif type(default).__hash__ is None:  # mutable, so each call gets its own
            factory = partial(deepcopy, default)
        shape = self._annotated(hint, metadata) if metadata else self.shape(hint)
        return Field(
            name,
            key,
            shape,
            required,
            UNSET if default is NODEFAULT else default,
            factory,
        )

    def _annotated(self, hint: Any, metadata: list[Any]) -> Shape:
        limits: dict[str, Any] = {}
        notes: Schema = {}
        for_pydantic: list[Any] = []
        needs_pydantic = False
        for item in _flatten(metadata):
            if isinstance(item, str):
                notes["description"] = item
            elif isinstance(item, msgspec.Meta) or _is_field_info(item):
                notes |= {
                    k: v
                    for k in ("title", "description", "examples")
                    if (v := getattr(item, k)) is not None
                }
                extra = getattr(item, "extra_json_schema", None) or getattr(
                    item, "json_schema_extra", None
                )
                notes |= extra if isinstance(extra, dict) else {}
                limits |= {
                    k: v
                    for k in CONSTRAINTS
                    if (v := getattr(item, k, None)) is not None
                }
            elif hasattr(item, "documentation"):
                notes["description"] = item.documentation
            elif _package(item) == "annotated_types":
                for_pydantic.append(item)
                limits |= {
                    k: v
                    for k in CONSTRAINTS
                    if (v := getattr(item, k, None)) is not None
                }
                limits |= {"tz": item.tz is not None} if hasattr(item, "tz") else {}
                limits |= {"predicate": item.func} if hasattr(item, "func") else {}
            elif _package(item) == "pydantic" or hasattr(
                item, "__get_pydantic_core_schema__"
            ):
                for_pydantic.append(item)
                needs_pydantic = True
        if (
            needs_pydantic and not self.output
        ):  # validators and the like, which only pydantic can run
            shape = self._model(hint, for_pydantic, limits)
        else:
            shape = self._bare(hint)
            if limits and any(
                hasattr(member, "adapter")
                for member in getattr(shape, "members", [shape])
            ):
                shape = self._model(
                    hint, for_pydantic, limits
                )  # only pydantic knows the length of a URL
            elif limits:
                shape = constrain(shape, limits)
        self.has_headers |= "x-mcp-header" in notes
        return Wrapper(shape, plain(notes)) if notes else shape

    def _bare(self, hint: Any) -> Shape:
        cls, args = get_origin(hint) or hint, get_args(hint)
        if cls in (Any, object):
            return ANY
        if cls in (Union, UnionType):
            return Either(
                self.shape(arg) for arg in args if arg is not msgspec.UnsetType
            )
        if cls is Literal:
            return self._choice(args)
        if type(cls).__name__ == "TypeAliasType":
            if cls.__module__.startswith("pydantic"):
                return self._model(hint)
            value = _bind(
                cls.__value__, dict(zip(cls.__type_params__, args, strict=False))
            )
            return self.named(
                hint, cls.__name__, lambda: self._within(cls, lambda: self.shape(value))
            )
        if isinstance(cls, type):
            if shape := self._scalar(cls) or self._collection(cls, hint, args):
                return shape
            validated = hasattr(cls, "__pydantic_validator__") or hasattr(
                cls, "__get_pydantic_core_schema__"
            )
            if validated and not (
                self.output and dataclasses.is_dataclass(cls)
            ):  # msgspec encodes those
                return self._model(hint)
            is_record = (
                hasattr(cls, "__total__")
                or hasattr(cls, "_fields")
                or issubclass(cls, msgspec.Struct)
            )
            if is_record or dataclasses.is_dataclass(cls):
                args = tuple(
                    self.peel(a)[0] if isinstance(a, str | ForwardRef) else a
                    for a in args
                )
                return self.named(
                    hint,
                    cls.__name__,
                    lambda: self._within(cls, partial(self._record, cls, args)),
                )
        raise TypeError(
            f"{getattr(hint, '__name__', hint)} has no JSON form. Use a builtin, an enum, a dataclass, "
            "a TypedDict, a Struct or a pydantic model."
        )

    def _scalar(self, cls: type) -> Shape | None:
        if cls in PRIMITIVES:
            return PRIMITIVES[cls]
        if cls in _FORMATS:
            expected, keywords = _FORMATS[cls]
            loose = self.output and keywords.get("format") in LOOSE_FORMATS
            return Formatted(cls, expected, {} if loose else keywords)
        if cls is Decimal:
            return _Decimal(self.output)
        if issubclass(cls, Enum):
            return self._choice(list(cls))
        if cls.__module__ == "ipaddress" or (
            issubclass(cls, PathLike) and cls is not PathLike
        ):
            if self.output:
                return PRIMITIVES[str]
            return Formatted(
                cls,
                "a path" if issubclass(cls, PathLike) else f"an {cls.__name__}",
                {},
                cls,
            )
        return None

    def _choice(self, members: abc.Sequence[Any]) -> Shape:
        values = [
            member.value if isinstance(member, Enum) else member for member in members
        ]
        if not values or any(type(value) not in PRIMITIVES for value in values):
            raise TypeError(
                "an enum or a Literal needs values, each a string, a number, a boolean or None."
            )
        return Choice(zip(values, values if self.output else members, strict=True))

    def _collection(self, cls: type, hint: Any, args: tuple[Any, ...]) -> Shape | None:
        if cls is tuple and ... not in args and hint not in (tuple, typing.Tuple):  # noqa: UP006
            return self._row([self.shape(arg) for arg in args], len(args), tuple)
        if cls in ARRAYS:
            return Array(
                self.shape(args[0]) if args else ANY,
                list if self.output else ARRAYS[cls],
            )
        if cls in _MAPS or (
            self.output and issubclass(cls, dict) and cls.__module__ == "collections"
        ):
            key, item = [*map(self.shape, args), ANY, ANY][:2]
            if {list, dict, bool} & {*key.kinds}:
                raise TypeError("the keys of a dict must be strings, numbers or enums.")
            return Map(key, item, dict if self.output else _MAPS[cls])
        return None

    def _row(self, shapes: list[Shape], required: int, make: Any) -> Shape:
        array = Array(
            Either(shapes) if shapes else ANY, list if self.output else make, shapes
        )
        return Constrained(array, {"min_length": required, "max_length": len(shapes)})

    def _model(
        self, hint: Any, metadata: abc.Sequence[Any] = (), limits: Schema | None = None
    ) -> Shape:
        from .pydantic_codec import Model, annotated, model_of_class

        if not getattr(hint, "__pydantic_complete__", True) and hasattr(
            hint, "model_rebuild"
        ):
            hint.model_rebuild(raise_errors=False, _types_namespace=scope_of(hint)[1])
        if metadata or limits:
            hint = annotated(hint, metadata, limits or {})
        model = (model_of_class if isinstance(hint, type) else Model)(hint, self.output)
        self.has_headers |= model.has_headers
        return model

    def _within(self, owner: Any, build: abc.Callable[[], Shape]) -> Shape:
        """Builds among the names of the module and function that define `owner`."""
        outside = self._scope
        outer, names = scope_of(owner)
        self._scope = (
            outer,
            {k: v for k, v in outside[1].items() if k not in outer} | names,
        )
        shape = build()
        self._scope = outside
        return shape

    def _record(self, cls: Any, args: tuple[Any, ...]) -> Shape:
        hints = _class_hints(cls, args, self._scope[1])
        make: Any = lambda values: cls(**values)  # noqa: E731
        config = getattr(cls, "__struct_config__", None)
        if config:
            fields = self._struct_fields(cls, hints)
        elif dataclasses.is_dataclass(cls):
            fields = self._dataclass_fields(cls, hints)
        elif issubclass(cls, tuple):
            defaults = cls._field_defaults
            fields = [
                self.field(n, hints.get(n, Any), defaults.get(n, NODEFAULT))
                for n in cls._fields
            ]
        else:
            fields, make = (
                [self.field(name, hint) for name, hint in hints.items()],
                None,
            )
            for field in fields:
                field.required = _is_required(
                    hints[field.name], field.name in cls.__required_keys__
                )
        if config and config.tag is not None:
            tag = config.tag_field
            fields.insert(0, Field(tag, tag, Choice([(config.tag, config.tag)])))
            make = lambda values: cls(**{k: v for k, v in values.items() if k != tag})  # noqa: E731
        if issubclass(cls, tuple) or (config and config.array_like):
            names = [field.name for field in fields]
            shapes: list[Shape] = [
                Wrapper(field.shape, {"title": field.name}) for field in fields
            ]
            required = sum(field.required for field in fields)
            return self._row(
                shapes,
                required,
                lambda items: make(dict(zip(names, items, strict=False))),
            )
        # dataclasses writes the signature where there is no docstring.
        doc = (
            None if (cls.__doc__ or "").startswith(f"{cls.__name__}(") else cls.__doc__
        )
        if self.output:  # open, since an instance of a subclass has more fields
            return Record(fields, rest=ANY, cls=cls, doc=doc, output=True)
        return Record(fields, make=make, cls=cls, doc=doc)

    def _struct_fields(self, cls: Any, hints: dict[str, Any]) -> list[Field]:
        defaults = dict(
            zip(
                reversed(cls.__struct_fields__),
                reversed(cls.__struct_defaults__),
                strict=False,
            )
        )
        fields = []
        for name, key in zip(
            cls.__struct_fields__, cls.__struct_encode_fields__, strict=True
        ):
            default = defaults.get(name, NODEFAULT)
            factory = (
                default.factory
                if _package(default) == "msgspec" and hasattr(default, "factory")
                else None
            )
            fields.append(
                field := self.field(
                    name, hints[name], NODEFAULT if factory else default, factory
                )
            )
            field.key = key
        return fields

    def _dataclass_fields(self, cls: Any, hints: dict[str, Any]) -> list[Field]:
        stored = dataclasses.fields(cls)
        fields = []
        for name, field in cls.__dataclass_fields__.items():
            taken = field.init and (
                field in stored or isinstance(hints[name], dataclasses.InitVar)
            )
            if field in stored if self.output else taken:
                default = (
                    NODEFAULT if field.default is dataclasses.MISSING else field.default
                )
                factory = (
                    None
                    if field.default_factory is dataclasses.MISSING
                    else field.default_factory
                )
                fields.append(self.field(name, hints[name], default, factory))
        return fields


def _package(item: Any) -> str:
    return str(type(item).__module__).partition(".")[0]


def _is_field_info(item: Any) -> bool:
    return hasattr(type(item), "is_required") and hasattr(item, "json_schema_extra")


def _flatten(metadata: abc.Iterable[Any]) -> abc.Iterator[Any]:
    for item in metadata:
        if getattr(item, "__is_annotated_types_grouped_metadata__", False):
            yield from _flatten(item)
        else:
            yield item
            yield from _flatten(item.metadata if _is_field_info(item) else ())


def _is_required(hint: Any, otherwise: bool) -> bool:
    """`__required_keys__` misses Required and NotRequired in postponed annotations."""
    while getattr(origin := get_origin(hint), "_name", None) not in (
        "Required",
        "NotRequired",
    ):
        if origin is not Annotated and getattr(origin, "_name", None) != "ReadOnly":
            return otherwise
        hint = get_args(hint)[0]
    return origin is typing.Required


def _bind(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    free = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return (
        hint[tuple(variables.get(variable, variable) for variable in free)]
        if free and variables
        else hint
    )


def _class_hints(
    cls: Any, args: tuple[Any, ...], nearby: dict[str, Any]
) -> dict[str, Any]:
    """The annotations of a class, with the type variables of each base replaced by their arguments."""
    nested = {
        name: value for name, value in vars(cls).items() if isinstance(value, type)
    }
    names = nearby | nested | {cls.__name__: cls}
    hints = typing.get_type_hints(cls, localns=names, include_extras=True)
    variables = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))
    inherited: dict[str, Any] = {}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if (
            isinstance(origin, type)
            and issubclass(origin, typing.Generic)
            and origin is not typing.Generic
        ):
            unbound = _class_hints(origin, (), names)
            bound = _class_hints(
                origin, tuple(_bind(arg, variables) for arg in get_args(base)), names
            )
            inherited |= {
                name: hint
                for name, hint in bound.items()
                if hints.get(name) in (unbound[name], hint)
            }
    return {name: _bind(hint, variables) for name, hint in hints.items()} | inherited
