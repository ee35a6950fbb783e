"""The shape of an object with named fields: a record, or a function's parameters."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
from msgspec import NODEFAULT, UNSET

from arbormcp._wire.errors import ResultError
from arbormcp._wire.messages import Schema

from . import docstrings
from .encoding import as_mapping, plain, with_text_keys
from .faults import MAX_FAULTS_PER_COLLECTION, Fault, Faults, UnknownKey
from .parts import LEAVES
from .scalars import Primitive
from .shapes import (
    ANY,
    UNCHECKED,
    DumpContext,
    Finish,
    LoadContext,
    Native,
    NoneType,
    ObjectKeys,
    Shape,
    construct,
    load_each,
    without_null,
)


class Field(msgspec.Struct):
    """An optional field with no default and no factory stays absent if not sent."""

    name: str
    key: str  # its name on the wire
    shape: Shape
    required: bool = True
    default: Any = UNSET
    factory: Callable[[], Any] | None = None
    other_keys: tuple[str, ...] = ()  # accepted too, but not published
    hidden: bool = False  # neither published, accepted nor written
    omit_if: Callable[[Any], Any] | None = None  # for values that are not written
    constant: Any = UNSET  # what is written for it, whatever the instance has

    def fill(self, values: dict[str, Any]) -> None:
        """Put in its default."""
        if self.factory:
            values[self.name] = self.factory()
        elif self.default is not UNSET:
            values[self.name] = self.default

    def of(self, instance: Any) -> Any:
        """Its value in an instance of the record's class, or UNSET."""
        if self.constant is not UNSET:
            return self.constant
        return getattr(instance, self.name, UNSET)

    def dump(self, item: Any, dumped: dict[str, Any], context: DumpContext) -> None:
        """Put in what is written for its value, if anything."""
        if item is UNSET or (self.omit_if and self.omit_if(item)):
            return
        item = self.shape.dump(item, context)
        if item is not None or self.writes_null:
            dumped[self.key] = item

    @property
    def writes_null(self) -> bool:
        """In `name: str = None`, None stands for absence."""
        return self.required or _takes_null(self.shape)

    @property
    def dumped_as_is(self) -> frozenset[type]:
        """The classes whose every instance is written, and as it is."""
        if self.omit_if:
            return frozenset()
        if self.writes_null:
            return self.shape.dumped_as_is
        return self.shape.dumped_as_is - {NoneType}


class Record(Shape):
    """Named fields. Other keys are refused, unless `rest` gives their shape.

    An `output` record is dumped without other keys. Its schema does not forbid them,
    so that a client's copy of it survives a new field.
    """

    def __init__(
        self,
        fields: Iterable[Field],
        *,
        make: Finish | None = None,
        rest: Shape | None = None,
        cls: type | None = None,
        doc: str | None = None,
        output: bool = False,
    ) -> None:
        every = list(fields)
        self.fields = {field.key: field for field in every if not field.hidden}
        self.hidden = [field for field in every if field.hidden]
        self.make = make
        self.rest = rest
        self.doc = doc
        self.output = output
        self._cls = cls
        self._other_keys = {
            other: key
            for key, field in self.fields.items()
            for other in field.other_keys
            if other not in self.fields
        }

    @property
    def kinds(self) -> tuple[type, ...]:
        return (dict,)

    @property
    def expected(self) -> str:
        return "object"

    @property
    def cls(self) -> type | None:
        return self._cls

    @property
    def object_keys(self) -> ObjectKeys:
        fields = self.fields.values()
        required = [one.key for one in fields if one.required and not one.other_keys]
        allowed = None
        if self.rest is None:
            allowed = frozenset([*self.fields, *self._other_keys])
        tags = {one.key: one.shape.words for one in fields if one.shape.words}
        return ObjectKeys(frozenset(required), allowed, tags)

    def load(self, value: Any, context: LoadContext) -> Any:
        if type(value) is self._cls:
            return value
        value = self.coerce(value, context)
        found: list[Fault] = []
        if self._other_keys:
            value = self._under_published_keys(value, found)
        loaded: dict[str, Any] = {}
        for key, field, unchanged in self._loaded_as_is:
            item = value.get(key, UNSET)
            if type(item) in unchanged:
                loaded[field.name] = item
                continue
            if key not in value and not field.required:
                field.fill(loaded)
                continue
            try:
                item = _load_field(field, value, context)
            except Faults as faults:
                found += faults.under(key)
                continue
            if item is UNSET:
                field.fill(loaded)
            else:
                loaded[field.name] = item
        if not value.keys() <= self.fields.keys():
            try:
                loaded = self._load_others(value, context) | loaded
            except Faults as faults:
                found += faults.found
        if found:
            raise Faults(found)
        return self._finished(loaded)

    @cached_property
    def _loaded_as_is(self) -> list[tuple[str, Field, frozenset[type]]]:
        return [(key, one, one.shape.unchanged) for key, one in self.fields.items()]

    def load_plain_text(self, texts: Mapping[str, Any]) -> dict[str, Any] | None:
        """What `load` makes of typed text, if that is all for plain `str` and `int`.

        None leaves it to `load`, as does an integer that is not just a few digits.
        """
        kinds = self._plain_kinds
        if kinds is None or len(texts) != len(kinds):
            return None
        loaded: dict[str, Any] = {}
        for name, kind in kinds.items():
            text = texts.get(name)
            if type(text) is not str:
                return None
            if kind is str:
                loaded[name] = text
            elif text.isascii() and text.isdigit() and len(text) < 19:
                loaded[name] = int(text)
            else:
                return None
        return loaded

    @cached_property
    def _plain_kinds(self) -> dict[str, type] | None:
        kinds: dict[str, type] = {
            key: field.shape.kind
            for key, field in self.fields.items()
            if type(field.shape) is Primitive
            and field.shape.kind in (str, int)
            and key == field.name
        }
        is_all = len(kinds) == len(self.fields) and not (self.hidden or self.make)
        return kinds if is_all else None

    def _under_published_keys(
        self, value: dict[str, Any], found: list[Fault]
    ) -> dict[str, Any]:
        renamed = {}
        for sent, item in value.items():
            key = self._other_keys.get(sent, sent)
            if key in renamed:
                found.append(((key,), "is given under two of its names"))
            renamed[key] = item
        return renamed

    def _load_others(
        self, value: dict[str, Any], context: LoadContext
    ) -> dict[str, Any]:
        others = [key for key in value if key not in self.fields]
        if self.rest is not None:
            entries = ((key, self.rest, value[key]) for key in others)
            return dict(zip(others, load_each(entries, context), strict=True))
        listed = map(str, others[:MAX_FAULTS_PER_COLLECTION])
        found: list[Fault] = [((key,), UnknownKey(key, self.fields)) for key in listed]
        if len(others) > MAX_FAULTS_PER_COLLECTION:
            found.append(UNCHECKED)
        raise Faults(found)

    def _finished(self, values: dict[str, Any]) -> Any:
        for field in self.hidden:
            field.fill(values)
        if self.make:
            return construct(self.make, values)
        return values

    def dump(self, value: Any, context: DumpContext) -> Any:
        if self._cls and isinstance(value, self._cls):
            context.lost += type(value) is not self._cls
            dumped: dict[str, Any] = {}
            for field, as_is in self._dumped_as_is:
                item = field.of(value)
                if type(item) in as_is:
                    dumped[field.key] = item
                else:
                    field.dump(item, dumped, context)
            return dumped
        mapping = as_mapping(value)
        if mapping is None:
            # A record of another class may have the same fields.
            mapping = context.untyped(value)
            if not isinstance(mapping, dict):
                return mapping
        return self._dump_mapping(mapping, context)

    def _dump_mapping(self, mapping: Mapping[Any, Any], context: DumpContext) -> Any:
        others = dict(mapping)
        for field in self.hidden:
            others.pop(field.name, None)
        dumped: dict[str, Any] = {}
        for field, as_is in self._dumped_as_is:
            item = others.pop(field.name, others.pop(field.key, UNSET))
            if type(item) in as_is:
                dumped[field.key] = item
            else:
                field.dump(item, dumped, context)
        if self.rest is None and self.output:
            context.lost += len(others)
            return dumped
        rest = self.rest or ANY
        for key, item in others.items():
            dumped[key] = rest.dump(item, context)
        return with_text_keys(dumped)

    @cached_property
    def _dumped_as_is(self) -> list[tuple[Field, frozenset[type]]]:
        return [(field, field.dumped_as_is) for field in self.fields.values()]

    def prose(self, unlisted: Collection[str] = ()) -> str | None:
        """The docstring, less what it says of the fields and of `unlisted` names."""
        names = {*self.fields, *unlisted}
        names.update(field.name for field in (*self.fields.values(), *self.hidden))
        return docstrings.summary(self.doc, names)

    def schema(self, definitions: Schema) -> Schema:
        described = docstrings.descriptions(self.doc)
        properties = {}
        for key, field in self.fields.items():
            text = described.get(field.name) or described.get(key)
            properties[key] = self._field_schema(field, text, definitions)
        schema: Schema = {"type": "object", "properties": properties}
        required = [key for key, field in self.fields.items() if field.required]
        if required:
            schema["required"] = required
        if self.rest is None:
            if not self.output:
                schema["additionalProperties"] = False
        elif self.rest is not ANY:
            schema["additionalProperties"] = self.rest.schema(definitions)
        elif self.output:
            schema["additionalProperties"] = True
        return schema

    def _field_schema(
        self, field: Field, text: str | None, definitions: Schema
    ) -> Schema:
        schema = field.shape.schema(definitions)
        if text:
            schema["description"] = docstrings.joined(schema.get("description"), text)
        if field.default is not UNSET:
            with suppress(ResultError):
                schema["default"] = plain(_declared_default(field))
        if schema.get("default") is None:
            schema.pop("default", None)
            if not field.required and not self.output:
                return without_null(schema)  # Leaving it out says the same as null.
        return schema

    def _native(self) -> Native | None:
        if self.rest and not (self.output and self.rest is ANY):
            return None
        specs: list[Any] = []
        late: list[tuple[Field, Finish | None]] = []  # what msgspec cannot finish
        for field in self.fields.values():
            native, finish = field.shape.native
            default = field.default
            if finish or field.factory:
                default = UNSET
            if field.required:
                default = NODEFAULT
            if finish or (default is UNSET and not self.output):
                late.append((field, finish))
            spec = msgspec.field(name=field.key, default=default)
            specs.append((field.name, native, spec))
        try:
            mirror = msgspec.defstruct(
                "Fields", specs, kw_only=True, forbid_unknown_fields=not self.rest
            )
        except (TypeError, ValueError):  # a name or a default that no Struct can have
            return None

        def finish_record(struct: msgspec.Struct) -> Any:
            values = msgspec.structs.asdict(struct)
            for field, finish in late:
                if values[field.name] is UNSET:
                    del values[field.name]
                    field.fill(values)
                elif finish:
                    values[field.name] = finish(values[field.name])
            return self._finished(values)

        if self.output and not late:
            return mirror, None
        if late or self.make or self.hidden:
            return mirror, finish_record
        return mirror, msgspec.structs.asdict


def _declared_default(field: Field) -> Any:
    """An instance of a subclass may hold secrets in the fields that it adds."""
    if type(field.default) in LEAVES:
        return field.default
    return field.shape.dump(field.default, DumpContext(lambda cls: None))


def _load_field(field: Field, sent: dict[str, Any], context: LoadContext) -> Any:
    """The field's value, or UNSET for a blank that stands for none. Raises Faults."""
    if field.key not in sent:
        raise Faults([((), f"is required ({field.shape.expected})")])
    value = sent[field.key]
    try:
        return field.shape.load(value, context)
    except Faults:
        if not context.repair:
            raise
        # Forms and some models send an empty text for what they have no value for.
        is_empty = type(value) is str and not value.strip()
        if is_empty and field.shape.is_text and not context.typed:
            raise
        if not field.required and (is_empty or context.unquote(value) is None):
            return UNSET
        if is_empty and _takes_null(field.shape):
            return field.shape.load(None, context)
        raise


def _takes_null(shape: Shape) -> bool:
    return NoneType in shape.kinds or not shape.kinds
