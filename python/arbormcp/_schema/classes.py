"""The fields of dataclasses, Structs, attrs classes, NamedTuples and TypedDicts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec
from msgspec import NODEFAULT

from .annotations import is_required
from .constraints import Constrained
from .containers import Array
from .metadata import ABSENT, is_field_info, package_of
from .records import Field, Record
from .scalars import Choice
from .shapes import ANY, DumpContext, Finish, Shape, Wrapper
from .unions import Either


class Reader(Protocol):
    """What turns the annotations of a class into shapes."""

    output: bool

    def shape(self, hint: Any) -> Shape: ...

    def field(
        self, name: str, hint: Any, default: Any = NODEFAULT, factory: Any = None
    ) -> Field: ...


def is_record(cls: type) -> bool:
    """Whether `record_shape` knows the class."""
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields")
    if issubclass(cls, dict):
        return hasattr(cls, "__total__")
    if issubclass(cls, msgspec.Struct):
        return True
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")


def is_pydantics(cls: type) -> bool:
    """Whether the class has rules that only pydantic can follow."""
    marks = (
        "__pydantic_validator__",
        "__pydantic_config__",
        "__pydantic_decorators__",  # where 2.11 moves those of a class that it has met
        "__get_pydantic_core_schema__",
    )
    if any(hasattr(cls, mark) for mark in marks):
        return True
    # `@field_serializer` and the like leave an object whose class has a private name.
    return is_record(cls) and any(
        package_of(member) == "pydantic" and not is_field_info(member)
        for base in cls.__mro__
        for member in vars(base).values()
    )


def record_shape(cls: Any, hints: dict[str, Any], reader: Reader) -> Shape:
    """The shape of a record class, given its annotations."""
    output = reader.output
    if issubclass(cls, dict):
        fields = _typed_dict_fields(cls, hints, reader)
        rest = _extra_items(cls, reader)
        return _described(Record(fields, rest=rest, doc=cls.__doc__, output=output))

    is_row = issubclass(cls, tuple)
    if is_row:
        fields = _named_tuple_fields(cls, hints, reader)
    elif issubclass(cls, msgspec.Struct):
        fields = _struct_fields(cls, hints, reader)
        is_row = cls.__struct_config__.array_like
    elif dataclasses.is_dataclass(cls):
        fields = _dataclass_fields(cls, hints, reader)
    else:
        fields = _attrs_fields(cls, hints, reader)
    make = _constructor(cls, fields)
    if is_row:
        return _Row(cls, fields, make, output)

    doc = cls.__doc__
    if doc and doc.startswith(f"{cls.__name__}("):
        doc = None  # dataclasses writes the signature where there is no docstring.
    if output:
        return _described(Record(fields, cls=cls, doc=doc, output=True))
    return _described(Record(fields, make=make, cls=cls, doc=doc))


def row_shape(shapes: Sequence[Shape], required: int, make: Finish) -> Shape:
    """An array with one shape for each place."""
    item = Either(shapes) if shapes else ANY
    limits = {"min_length": required, "max_length": len(shapes)}
    return Constrained(Array(item, make, shapes), limits)


class _Row(Wrapper):
    """A record that travels as an array."""

    def __init__(
        self, cls: type, fields: list[Field], make: Finish, output: bool
    ) -> None:
        self._cls = cls
        self._make = make
        self._fields = [field for field in fields if not field.hidden]
        self._hidden = [field for field in fields if field.hidden]
        self._names = [field.name for field in fields]
        shapes = [Wrapper(one.shape, {"title": one.name}) for one in self._fields]
        required = sum(field.required for field in self._fields)
        super().__init__(row_shape(shapes, required, list if output else self._build))

    @property
    def cls(self) -> type:
        return self._cls

    def _build(self, items: list[Any]) -> Any:
        values: dict[str, Any] = {}
        for field in self._hidden:
            field.fill(values)
        for field, item in zip(self._fields, items, strict=False):
            values[field.name] = item
        return self._make(values)

    def dump(self, value: Any, context: DumpContext) -> Any:
        if isinstance(value, self._cls):
            value = [field.of(value) for field in self._fields]
        elif self._hidden and isinstance(value, list | tuple):
            hidden = {self._names.index(field.name) for field in self._hidden}
            value = [item for index, item in enumerate(value) if index not in hidden]
        return self.inner.dump(value, context)


def _described(record: Record) -> Shape:
    description = record.prose()
    if description is None:
        return record
    return Wrapper(record, {"description": description})


def _constructor(cls: Any, fields: list[Field]) -> Finish:
    tags = [field.name for field in fields if field.constant is not msgspec.UNSET]
    if not tags:
        return lambda values: cls(**values)
    return lambda values: cls(**{k: v for k, v in values.items() if k not in tags})


def _typed_dict_fields(cls: Any, hints: dict[str, Any], reader: Reader) -> list[Field]:
    fields = []
    for name, hint in hints.items():
        needed = is_required(hint, name in cls.__required_keys__)
        if needed:
            field = reader.field(name, hint)
        else:
            field = reader.field(name, hint, ABSENT)
        field.required = needed and not field.omit_if
        fields.append(field)
    return fields


def _extra_items(cls: Any, reader: Reader) -> Shape | None:
    """The shape of the keys that a TypedDict allows beyond its own (PEP 728)."""
    hint = getattr(cls, "__extra_items__", None)
    if hint is None or "NoExtraItems" in repr(hint) or "Never" in repr(hint):
        return None
    return reader.shape(hint)


def _named_tuple_fields(cls: Any, hints: dict[str, Any], reader: Reader) -> list[Field]:
    defaults = cls._field_defaults
    return [
        reader.field(name, hints.get(name, Any), defaults.get(name, NODEFAULT))
        for name in cls._fields
    ]


def _struct_fields(cls: Any, hints: dict[str, Any], reader: Reader) -> list[Field]:
    config = cls.__struct_config__
    names = cls.__struct_fields__
    defaults = dict(zip(names[::-1], cls.__struct_defaults__[::-1], strict=False))
    fields = []
    if config.tag is not None:
        tag = Choice([(config.tag, config.tag)])
        key = config.tag_field
        fields.append(Field(key, key, tag, constant=config.tag))
    for name, key in zip(names, cls.__struct_encode_fields__, strict=True):
        default = defaults.get(name, NODEFAULT)
        if package_of(default) == "msgspec" and hasattr(default, "factory"):
            field = reader.field(name, hints[name], factory=default.factory)
        else:
            field = reader.field(name, hints[name], default)
        if key != name:
            field.key = key
        if config.omit_defaults and not field.required and not field.omit_if:
            field.omit_if = _is_default(field)
        fields.append(field)
    return fields


def _is_default(field: Field) -> Callable[[Any], bool]:
    """msgspec's test for `omit_defaults`."""
    if field.factory in (list, set, dict):
        return lambda value: type(value) is field.factory and not value
    return lambda value: value is field.default


def _dataclass_fields(cls: Any, hints: dict[str, Any], reader: Reader) -> list[Field]:
    stored = dataclasses.fields(cls)
    fields = []
    for name, field in cls.__dataclass_fields__.items():
        if reader.output:
            is_wanted = field in stored
        else:
            is_init_only = isinstance(hints[name], dataclasses.InitVar)
            is_wanted = field.init and (field in stored or is_init_only)
        if not is_wanted:
            continue
        if field.default is not dataclasses.MISSING:
            fields.append(reader.field(name, hints[name], field.default))
        elif field.default_factory is not dataclasses.MISSING:
            factory = field.default_factory
            fields.append(reader.field(name, hints[name], factory=factory))
        else:
            fields.append(reader.field(name, hints[name]))
    return fields


def _attrs_fields(cls: Any, hints: dict[str, Any], reader: Reader) -> list[Field]:
    fields = []
    for attribute in cls.__attrs_attrs__:
        name = attribute.name
        hint = hints.get(name, attribute.type or Any)
        if reader.output and name.startswith("_"):
            continue  # private, to msgspec too
        if not reader.output:
            if not attribute.init:
                continue
            name = attribute.alias
        default = attribute.default
        if package_of(default) != "attr":
            fields.append(reader.field(name, hint, default))
        elif hasattr(default, "factory"):
            fields.append(reader.field(name, hint, ABSENT))  # attrs will call it.
        else:
            fields.append(reader.field(name, hint))
    return fields
